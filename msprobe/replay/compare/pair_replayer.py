"""Replaying calls of a table on both of its sides, each call at most once."""

from collections.abc import Sequence
from pathlib import Path

from msprobe.comparison.plan.dump_pairs import Place
from msprobe.comparison.results import Table
from msprobe.core.errors import UserError
from msprobe.dump.model import Call, Format, Mode, Phase
from msprobe.replay.outcomes import CallCheck, PhaseCheck, Status
from msprobe.replay.recorded_calls import read_calls
from msprobe.replay.workers import Replayer

_Key = tuple[str, int]  # a forward call and its backward are replayed together
_NO_API_CALL = "only API calls can be replayed; record at level mix"


class PairReplayer:
    """Caches a table's checks until `forget`, as a rank may wait for others between its replay and its findings."""

    def __init__(self, replayer: Replayer) -> None:
        self._replayer = replayer
        self._checks: dict[Place, tuple[dict[_Key, CallCheck], dict[_Key, CallCheck]]] = {}

    def check(self, table: Table, pairs: Sequence[tuple[Call, Call | None]]) -> list[tuple[CallCheck, CallCheck]]:
        """Return the checks of each call of the target and its partner. Each has an entry for every phase."""
        caches, checks = self._checks.setdefault(table.place, ({}, {})), []
        for side, (known, path) in enumerate(zip(caches, (table.target, table.bench), strict=True)):
            keys = [(call.operator, call.number) if (call := pair[side]) else ("", 0) for pair in pairs]
            if new := [key for key in dict.fromkeys(keys) if key not in known]:
                known.update(self._replay(table, path, new))
            checks.append([known[key] for key in keys])
        return list(zip(*checks, strict=True))

    def forget(self, table: Table) -> None:
        self._checks.pop(table.place, None)

    def _replay(self, table: Table, path: Path | None, keys: list[_Key]) -> dict[_Key, CallCheck]:
        if path is None or table.place.format is not Format.RECORDS or table.mode is not Mode.TENSOR:
            return dict.fromkeys(keys, _skipped('it needs dumps of the task "tensor"'))
        try:
            recorded = {(call.operator, call.number): call for call in read_calls(path)[1]}
        except UserError as error:
            return dict.fromkeys(keys, _skipped(error.cause))
        found = [key for key in keys if key in recorded]
        checks = dict(zip(found, self._replayer.check([recorded[key] for key in found]), strict=True))
        return {key: _skipped(_NO_API_CALL) | checks.get(key, {}) for key in keys}


def _skipped(reason: str) -> CallCheck:
    return dict.fromkeys(Phase, PhaseCheck(remark=(Status.SKIP, reason)))
