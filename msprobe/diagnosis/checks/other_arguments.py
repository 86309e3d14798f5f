"""Judging the values that are no tensors: numbers, flags and strings."""

import math
import re
from collections.abc import Sequence

from msprobe.comparison.results import CallPair, Evidence, Kind, Row
from msprobe.core.dtypes import FLOAT32
from msprobe.core.statistics.sums import MASK_CEILING
from msprobe.diagnosis.case import Judgement, Outcome
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.dataflow.traces import Trace
from msprobe.diagnosis.tolerances import MARGIN
from msprobe.dump.model import Constant, Content, Phase, Role, Tensor, Value
from msprobe.operators.arguments import argument_of
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of

_DEVICE = re.compile(r"(cpu|cuda|npu|xpu|mps|meta|ascend|gpu)(:\w+)?", re.IGNORECASE)
# Arguments that say where or how a result is stored, and are expected to differ between two devices.
_PLACEMENT_TYPES = ("torch.device", "torch.dtype", "mindspore.dtype", "torch.memory_format", "torch.layout")
_PLACEMENT_KEYWORDS = ("device", "inplace", "non_blocking", "pin_memory", "async_op", "copy", "foreach", "fused")
# `finfo.max` and `finfo.tiny` of float16, bfloat16, float32 and float64: code passes those of its own dtype.
_LARGEST = {65504.0, 3.3895313892515355e38, 3.4028234663852886e38, 1.7976931348623157e308}
_TINIEST = {6.103515625e-05, 1.1754943508222875e-38, 2.2250738585072014e-308}


def judge_argument(pair: CallPair, row: Row, sides: Sides) -> Judgement | None:
    """Judge a row that does not hold two tensors. Return None if its two values mean the same."""
    assert row.bench
    target, bench = row.target.content, row.bench.content
    is_result = row.target.role is Role.OUTPUT and family_of(pair.target.operator) is not Family.COLLECTIVE
    difference = describe_contrast(pair, row)
    if isinstance(target, Tensor) or isinstance(bench, Tensor):
        # Attention returns its weights in one form only. If the bench uses them, later rows differ.
        is_optional = pair.target.phase is Phase.FORWARD and sides.is_intermediate_module(pair.target)
        if is_result and bench is not None and not is_optional:
            return Judgement(Outcome.SUSPECT if pair.target.parent else Outcome.FAULT, difference)
        # An absent mask may equal an empty one, and MindSpore gives gradients that PyTorch leaves out.
        return Judgement(Outcome.UNDECIDED, f"not checked: {difference}")
    if _mean_the_same(row.target.slot, target, bench):
        return None
    if not is_result and (sides.table.across_frameworks or _may_be_spelling(pair, row)):
        return Judgement(Outcome.UNDECIDED, f"{difference}, which may be two ways to say the same")
    return Judgement(Outcome.FAULT, difference, None if is_result else Kind.ARGUMENT, Evidence.RECORDS)


def find_source_of_number(row: Row, scalars: Sequence[Trace]) -> tuple[Trace, float] | None:
    """Return the one-element tensor that a differing number may have been taken from, and the number's error.

    A loss or a clipping factor carries the error of its tensor. Any other number was typed, however many digits it has.
    """
    sides = row.target.content, row.bench and row.bench.content
    numbers = [side.value for side in sides if isinstance(side, Constant) and isinstance(side.value, float)]
    if len(numbers) < 2 or not numbers[1] or all(float(f"{number:.3g}") == number for number in numbers):
        return None
    error = abs(numbers[0] / numbers[1] - 1)
    fitting = (trace for trace in reversed(scalars) if trace.operand and error <= MARGIN * trace.operand.error)
    source = next(fitting, None)
    return (source, error) if source else None


def is_size(content: Content) -> bool:
    return isinstance(content, Constant) and type(content.value) in (int, tuple)


def describe_contrast(pair: CallPair, row: Row) -> str:
    """Return a text such as `eps is 1e-06 against 1e-05`."""
    name = argument_of(pair.target, row.target)
    lead = f"{name} is " if name and not row.target.slot.endswith(name) else ""
    return f"{lead}{_describe(row.target.content)} against {_describe(row.bench.content if row.bench else None)}"


def describe_value(value: Value) -> str:
    return f"{value.slot} ({_describe(value.content)})"


def _describe(content: Content) -> str:
    if isinstance(content, Tensor):
        return f"a {content.dtype} tensor of shape {list(content.shape)}"
    text = repr(content.value if isinstance(content, Constant) else content)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _mean_the_same(slot: str, target: Content, bench: Content) -> bool:
    if slot.rpartition(".")[2] in _PLACEMENT_KEYWORDS or all(map(_is_placement, (target, bench))):
        return True
    return isinstance(target, Constant) and isinstance(bench, Constant) and _same_value(target.value, bench.value)


def _may_be_spelling(pair: CallPair, row: Row) -> bool:
    """Say whether a differing argument could be another way to ask for the same. Then the results decide."""
    target, bench = row.target.content, row.bench.content if row.bench else None
    if pair.bench is None or pair.bench.operator != pair.target.operator:
        return True
    if not (isinstance(target, Constant) and isinstance(bench, Constant)):
        return True  # None may stand for the default
    family = family_of(pair.target.operator)
    if isinstance(target.value, float) and isinstance(bench.value, float):
        return max(target.value, bench.value) <= MASK_CEILING
    if family is Family.MOVE or (type(target.value) is bool and (pair.target.is_module or family is Family.ATTENTION)):
        return True  # such as `is_causal` in place of a mask
    first = pair.rows[0].target.content
    if type(target.value) is int and type(bench.value) is int and isinstance(first, Tensor):
        low, high = sorted((target.value, bench.value))
        return low < 0 <= high == low + len(first.shape)  # one axis, counted from either end
    return False


def _is_placement(content: Content) -> bool:
    if not isinstance(content, Constant):
        return content is None
    is_device = isinstance(content.value, str) and _DEVICE.fullmatch(content.value) is not None
    return is_device or content.type in _PLACEMENT_TYPES


def _same_value(target: object, bench: object) -> bool:
    if not (isinstance(target, float) and isinstance(bench, float)):
        return target == bench  # 2 and 2.0 too
    if math.isnan(target) or math.isnan(bench):
        return math.isnan(target) and math.isnan(bench)
    magnitudes = {abs(target), abs(bench)}
    are_limits = (target > 0) == (bench > 0) and (magnitudes <= _LARGEST or magnitudes <= _TINIEST)
    return are_limits or math.isclose(target, bench, rel_tol=FLOAT32.epsilon)  # one side may hold it as a float32
