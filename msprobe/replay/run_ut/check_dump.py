"""`run_ut`: every API call of a dump, on a device and on the CPU in float64."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from msprobe.replay.outcomes import CallCheck, Status, not_checked, worst_status
from msprobe.replay.recorded_calls import RecordedCall
from msprobe.replay.run_ut.result_files import CheckTables
from msprobe.replay.workers import Replayer

_SAME_BUT_FOR_VALUES = ("type", "dtype", "shape", "requires_grad")


@dataclass(slots=True)
class Score:
    statuses: Counter[Status] = field(default_factory=Counter)  # of calls
    skips: Counter[str] = field(default_factory=Counter)  # by reason, also where only the backward was skipped
    failures: list[tuple[str, str]] = field(default_factory=list)  # the name with its phase, and the reason
    incomplete: list[str] = field(default_factory=list)

    def add(self, name: str, check: CallCheck) -> None:
        self.count([outcome.status for outcome in check.values()])
        self.skips.update({outcome.reason for outcome in check.values() if outcome.status is Status.SKIP})
        self.failures += [(f"{name}.{p.value}", own.reason) for p, own in check.items() if own.status is Status.ERROR]

    def count(self, statuses: list[Status]) -> None:
        self.statuses[worst_status([status for status in statuses if status is not Status.SKIP] or [Status.SKIP])] += 1

    @property
    def has_checked(self) -> bool:
        return self.statuses.total() > self.statuses[Status.SKIP]


@dataclass(frozen=True, slots=True)
class Choice:
    white_list: Collection[str] = ()
    black_list: Collection[str] = ()

    def refusal(self, call: RecordedCall) -> str | None:
        if call.api in self.black_list:
            return "it is on the black_list"
        return "it is not on the white_list" if self.white_list and call.api not in self.white_list else None


def without_repeats(calls: Iterable[RecordedCall]) -> list[RecordedCall]:
    """Without those that equal an earlier one of their API in all but the values of their tensors."""
    firsts: dict[str, RecordedCall] = {}
    for call in calls:
        arguments = call.forward.get("input_args"), call.forward.get("input_kwargs"), call.backward is None
        firsts.setdefault(json.dumps([call.operator, *map(_outline, arguments)]), call)
    return list(firsts.values())


def check_calls(
    calls: Sequence[RecordedCall],
    choice: Choice,
    replayer: Replayer,
    tables: CheckTables,
    score: Score,
    progress: Callable[[int], None] = lambda done: None,
    lead: str = "",
) -> None:
    """`lead` goes ahead of each message."""
    checks = replayer.check([call for call in calls if not choice.refusal(call)])
    for done, call in enumerate(calls, 1):
        refusal = choice.refusal(call)
        check = not_checked(call.backward is not None, Status.SKIP, refusal) if refusal else next(checks)
        tables.add(call.name, check, lead)
        score.add(call.name, check)
        progress(done)


def _outline(node: Any) -> Any:
    if isinstance(node, dict):
        return {
            key: _outline(value) for key, value in node.items() if "shape" not in node or key in _SAME_BUT_FOR_VALUES
        }
    return list(map(_outline, node)) if isinstance(node, list) else node
