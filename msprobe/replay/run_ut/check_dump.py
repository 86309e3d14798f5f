"""`run_ut`: every API call of a dump, on a device and on the CPU in float64."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from msprobe.config.config_json.schema import OnlineReplay
from msprobe.replay.outcomes import CallCheck, Status, check_without_outputs, worst_checked
from msprobe.replay.recorded_calls import RecordedCall
from msprobe.replay.run_ut.result_files import CheckTables
from msprobe.replay.workers import Replayer


@dataclass(slots=True)
class CheckTotals:
    statuses: Counter[Status] = field(default_factory=Counter)  # of calls
    skips: Counter[str] = field(default_factory=Counter)  # by reason, also where only the backward was skipped
    failures: list[tuple[str, str]] = field(default_factory=list)  # the name with its phase, and the reason
    incomplete: list[str] = field(default_factory=list)

    def add(self, name: str, check: CallCheck) -> None:
        self.statuses[worst_checked(outcome.status for outcome in check.values())] += 1
        self.skips.update({outcome.reason for outcome in check.values() if outcome.status is Status.SKIP})
        self.failures += [(f"{name}.{p.value}", own.reason) for p, own in check.items() if own.status is Status.ERROR]


def _skip_reason(call: RecordedCall, settings: OnlineReplay) -> str | None:
    if call.api in settings.black_list:
        return "it is on the black_list"
    return "it is not on the white_list" if settings.white_list and call.api not in settings.white_list else None


def without_repeats(calls: Iterable[RecordedCall]) -> list[RecordedCall]:
    """Leave out each call that differs from an earlier one only in the values of its tensors."""
    firsts: dict[str, RecordedCall] = {}
    for call in calls:
        arguments = call.forward.get("input_args"), call.forward.get("input_kwargs"), call.backward is None
        firsts.setdefault(json.dumps([call.operator, *map(_without_values, arguments)]), call)
    return list(firsts.values())


def check_calls(
    calls: Sequence[RecordedCall],
    settings: OnlineReplay,
    replayer: Replayer,
    tables: CheckTables,
    totals: CheckTotals,
    progress: Callable[[int], None] = lambda done: None,
    prefix: str = "",
) -> None:
    """Replay the calls that `settings` select, and add all to `tables` and `totals`. `prefix` starts each message."""
    checks = replayer.check([call for call in calls if not _skip_reason(call, settings)])
    for done, call in enumerate(calls, 1):
        reason = _skip_reason(call, settings)
        check = check_without_outputs(call.backward is not None, Status.SKIP, reason) if reason else next(checks)
        tables.add(call.name, check, prefix)
        totals.add(call.name, check)
        progress(done)


def _without_values(node: Any) -> Any:
    if isinstance(node, dict):
        keys = [key for key in node if "shape" not in node or key in ("type", "dtype", "shape", "requires_grad")]
        return {key: _without_values(node[key]) for key in keys}
    return list(map(_without_values, node)) if isinstance(node, list) else node
