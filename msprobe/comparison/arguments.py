"""Arguments that are no tensors: which differences between the two sides are harmless."""

import math
import re

from msprobe.comparison.results import CallPair, Row
from msprobe.core.dtypes import FLOAT32
from msprobe.dump.model import Constant, Content, Tensor
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of

_DEVICE = re.compile(r"(cpu|cuda|npu|xpu|mps|meta|ascend|gpu)(:\w+)?", re.IGNORECASE)
# Arguments that say where or how a result is stored, and are expected to differ between two devices.
_PLACEMENT_TYPES = ("torch.device", "torch.dtype", "mindspore.dtype", "torch.memory_format", "torch.layout")
_PLACEMENT_KEYWORDS = ("device", "inplace", "non_blocking", "pin_memory", "async_op", "copy", "foreach", "fused")
# `finfo.max` and `finfo.tiny` of float16, bfloat16, float32 and float64: code passes those of its own dtype.
_LARGEST = {65504.0, 3.3895313892515355e38, 3.4028234663852886e38, 1.7976931348623157e308}
_TINIEST = {6.103515625e-05, 1.1754943508222875e-38, 2.2250738585072014e-308}


def mean_the_same(slot: str, target: Content, bench: Content) -> bool:
    if slot.rpartition(".")[2] in _PLACEMENT_KEYWORDS or all(map(_is_placement, (target, bench))):
        return True
    return isinstance(target, Constant) and isinstance(bench, Constant) and _same_value(target.value, bench.value)


def computed_error(target: Content, bench: Content) -> float | None:
    """The relative error of a number that was taken out of a tensor, such as a loss or a clipping factor.

    Such a number carries the run's rounding error. Its many digits tell it from one that a person typed.
    """
    numbers = [side.value for side in (target, bench) if isinstance(side, Constant) and isinstance(side.value, float)]
    if len(numbers) < 2 or not numbers[1] or any(float(f"{number:.5g}") == number for number in numbers):
        return None
    error = abs(numbers[0] / numbers[1] - 1)
    return error if math.isfinite(error) else None


def may_be_spelling(pair: CallPair, row: Row) -> bool:
    """Whether a differing argument could be another way to ask for the same: then the outputs decide."""
    target, bench = row.target.content, row.bench.content if row.bench else None
    if pair.bench is None or pair.bench.operator != pair.target.operator:
        return True
    if not (isinstance(target, Constant) and isinstance(bench, Constant)):
        return True  # None may stand for the default
    if family_of(pair.target.operator) is Family.MOVE and not isinstance(target.value, float):
        return True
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
