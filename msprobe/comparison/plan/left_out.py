"""Taking out of each dump what the other side's recorder or settings leave out, so that it is not called unmatched."""

from collections import Counter
from collections.abc import Callable

from msprobe.comparison.plan.unrecorded_calls import RECORDER, UnrecordedCalls, filters_of, leaves_out
from msprobe.comparison.results import CallPair
from msprobe.core.text import counted
from msprobe.dump.model import Call, Constant, Dump, Format, Phase, Role, Tensor, Value
from msprobe.dump.read.dump_json import attach_parents

_SIDES = ("target", "bench")
_EXAMPLES = 3


class LeftOut:
    def __init__(self, target: Dump, bench: Dump) -> None:
        self._dumps = target, bench
        self._is_needed = target.format is Format.RECORDS and bool(target.calls and bench.calls)
        # By the side that lacks them and the reason: how many of each operator, or of each kind of value.
        self._calls: dict[tuple[str, str], Counter[str]] = {}
        self._values: dict[tuple[str, str], Counter[str]] = {}

    def remove_calls(self) -> None:
        """Remove calls from both dumps, unless one would be left empty: then nothing can be compared."""
        target, bench = self._dumps
        if not self._is_needed or [call.name for call in target.calls] == [call.name for call in bench.calls]:
            return
        if filters_of(target) != filters_of(bench) or "L0" in (target.level, bench.level):
            attach_parents(bench)
        explainers = UnrecordedCalls(bench, target), UnrecordedCalls(target, bench)
        reasons = [
            list(map(other.why_missing, dump.calls)) for dump, other in zip(self._dumps, explainers, strict=True)
        ]
        sides = zip(self._dumps, reasons, strict=True)
        if any(all(why or c.is_for_optimizer for c, why in zip(dump.calls, whys, strict=True)) for dump, whys in sides):
            if any(map(any, reasons)):  # the optimizer's gradients, which every level has, must not make it a pass
                for dump in self._dumps:
                    dump.calls = [call for call in dump.calls if not call.is_for_optimizer]
            return
        for dump, lacking_side, whys in zip(self._dumps, reversed(_SIDES), reasons, strict=True):
            for call, why in zip(dump.calls, whys, strict=True):
                if why:
                    kind = "modules" if call.is_module else call.operator
                    kind = "the optimizer's gradients" if call.is_for_optimizer else kind
                    self._calls.setdefault((lacking_side, why), Counter())[kind] += 1
                    dump.has_edges &= call.is_module  # no edge ends at a module
            dump.calls = [call for call, why in zip(dump.calls, whys, strict=True) if not why]

    def remove_values(self, pairs: list[CallPair]) -> None:
        """Remove from paired calls the values that only one side could have recorded."""
        target, bench = self._dumps
        if not self._is_needed or _value_settings(target) == _value_settings(bench):
            return
        why_bench_lacks, why_target_lacks = _make_explainer(bench, target), _make_explainer(target, bench)
        for pair in pairs:
            if pair.bench is None:
                continue
            lacking = [("target", why_target_lacks(pair.bench, value, None), value) for value in pair.bench_only]
            for row in pair.rows:
                why = why_bench_lacks(pair.target, row.target, row.bench)
                lacking.append(("bench", why, row.target))
                if row.bench and not why:
                    lacking.append(("target", why_target_lacks(pair.bench, row.bench, row.target), row.target))
            removed = set()
            for side, why, value in lacking:
                if why:
                    self._values.setdefault((side, why), Counter())[_kind_of(value)] += 1
                    removed.add(id(value))
            if removed:
                pair.rows = [row for row in pair.rows if id(row.target) not in removed]
                pair.bench_only = [value for value in pair.bench_only if id(value) not in removed]
                pair.target.values = [row.target for row in pair.rows]
                target.has_edges = bench.has_edges = False

    def describe(self) -> list[str]:
        """Return one note of all that was removed, or none."""
        parts = [
            f"the {side}'s {why} leaves out {_describe_counts(kinds, noun)}"
            for noun, counts in (("call", self._calls), ("value", self._values))
            for (side, why), kinds in counts.items()
        ]
        return [f"only what both sides record was compared: {'; '.join(parts)}"] if parts else []


def _value_settings(dump: Dump) -> tuple[object, ...]:
    data_mode = filters_of(dump).get("data_mode", ["all"])
    return dump.is_format_2, dump.is_original, dump.is_original_v1, data_mode


def _make_explainer(dump: Dump, other: Dump) -> Callable[[Call, Value, Value | None], str | None]:
    """Return a function that says why `dump` has nothing, or only `partner`, for a value of a call of `other`."""
    data_mode = filters_of(dump).get("data_mode", [])
    is_older = other.is_format_2 and not dump.is_format_2

    def why_missing(call: Call, value: Value, partner: Value | None) -> str | None:
        if call.phase not in (Phase.FORWARD, Phase.BACKWARD):
            return None
        is_older_forward = is_older and call.phase is Phase.FORWARD
        if partner is None:
            if leaves_out(data_mode, "output" if value.role is Role.OUTPUT else "input"):
                return '"data_mode"'
            if value.role is Role.PARAMETER and dump.is_original_v1:
                return RECORDER
            is_placement = type(value.content) is Constant and value.content.type in ("torch.dtype", "torch.device")
            if is_placement and dump.is_original:  # mindstudio-probe has them only as keywords
                return RECORDER
            if is_older_forward and value.slot.startswith(("buffers.", "output.buffers.")):
                return RECORDER
        is_empty = partner is None or partner.content is None
        return RECORDER if is_older_forward and is_empty and _is_written_argument(call, value) else None

    return why_missing


def _is_written_argument(call: Call, value: Value) -> bool:
    if call.is_module or value.role is not Role.OUTPUT or type(value.content) is not Tensor:
        return False
    given = (other.content for other in call.values if other.role is Role.INPUT)
    return any(tensor is None or (type(tensor) is Tensor and tensor.shape == value.content.shape) for tensor in given)


def _kind_of(value: Value) -> str:
    return "buffers" if "buffers." in value.slot else f"{value.role.value}s"


def _describe_counts(kinds: Counter[str], noun: str) -> str:
    names = ", ".join(name for name, _ in kinds.most_common(_EXAMPLES))
    if len(kinds) > _EXAMPLES:
        names += " and others"
    return f"{counted(kinds.total(), noun)} ({names})"
