"""Following the loss scale through the forward calls that read a scaled loss or a scaled gradient.

Each tensor carries a power of the scale: 1 in a gradient, 2 in its square, and 0 once the scale is divided out.
"""

import math
from collections.abc import Hashable, Iterable, Sequence

from msprobe.comparison.measure.rescaled import Rescaler
from msprobe.comparison.results import CallPair, Row
from msprobe.core.dtypes import FLOAT32
from msprobe.dump.model import Constant, Dump, Phase, Role, Tensor, Value, dtype_of
from msprobe.operators.entry import Family
from msprobe.operators.table import common_name, family_of

# The exponent with which each operand enters the result.
_EXPONENTS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("mul", "matmul", "mm", "bmm", "linear", "dot", "outer"), (1, 1)),
    "div": (1, -1),
    "rdiv": (-1, 1),
    "reciprocal": (-1,),
    "square": (2,),
    "sqrt": (0.5,),
    "rsqrt": (-0.5,),
}
_MAX_POWER = 8  # a higher power of a scale may not be a float


class ScaledReaders:
    """Rescales such calls, each as a whole. `factors` bring the target's and the bench's gradients to one scale."""

    def __init__(self, dumps: tuple[Dump, Dump], factors: tuple[float, float], pairs: list[CallPair]) -> None:
        self._dumps, self._factors = dumps, factors
        self._ratio = factors[1] / factors[0]  # of the target's scale to the bench's
        self._rescalers: dict[float, list[Rescaler]] = {}  # by the power
        self._by_source: dict[str | None, float] = {}  # the powers of results, for views of their parts
        self._forward_powers: dict[tuple[str, int], list[tuple[bool, float]]] = {}  # with whether each is a result's
        self._inexact: set[tuple[str, int]] = set()  # the calls whose results' powers only their sizes show
        # What an optimizer gets must not carry the scale. Where it does, its readers inherit that fault.
        given = (row for pair in pairs if pair.target.is_for_optimizer for row in _float_rows(pair))
        self._powers: dict[Hashable, float] = dict.fromkeys(map(_extremes, given), 0)

    def follow(self, pair: CallPair, is_after_scaling: bool) -> None:
        """Rescale a pair if it reads a scaled tensor. Pairs must come in the order in which they ran."""
        if pair.target.phase is Phase.BACKWARD:
            self._follow_backward(pair)
        elif pair.target.is_forward and is_after_scaling:
            self._follow_forward(pair)
        elif pair.target.is_forward:
            self._powers.update(dict.fromkeys(map(_extremes, _float_rows(pair)), 0))

    def _follow_forward(self, pair: CallPair) -> None:
        key, rows = (pair.target.operator, pair.target.number), _float_rows(pair)
        results = [row for row in rows if row.target.is_output]
        powers = {id(row): self._power_of_input(row) for row in rows if not row.target.is_output}
        given = list(powers.values())
        if not any(given):
            powers.update((id(row), self._power_from_inside(pair, row) or 0) for row in results)
        elif (power := self._settle_exactly(pair, powers)) is not None and abs(power) <= _MAX_POWER:
            powers.update((id(row), power) for row in results)
        else:
            _mark_as_inexact(pair)
            self._inexact.add(key)
            powers.update((id(row), self._power_shown_by_result(pair, row, given)) for row in results)
        for row in results:
            self._powers[_extremes(row)] = self._by_source[row.target.source] = powers[id(row)]
        if any(powers.values()):
            self._forward_powers[key] = [(row.target.is_output, powers[id(row)]) for row in rows]
            for row in pair.rows:
                self._rescale(pair, row, powers.get(id(row), 0))

    def _follow_backward(self, pair: CallPair) -> None:
        """Correct the gradients, which were all rescaled alike: that of a tensor lacks the power that it carries."""
        key = pair.target.operator, pair.target.number
        if (forward := self._forward_powers.get(key)) is None:
            return
        if key in self._inexact:
            _mark_as_inexact(pair)
        for row in _float_rows(pair):
            candidates = [-power for is_result, power in forward if is_result is not row.target.is_output]
            self._rescale(pair, row, self._nearest_power(row, candidates or [0]))

    def _power_of_input(self, row: Row) -> float:
        """Return the power of the result that it is. Gradients and scaled losses have no such row, so sizes decide."""
        source = row.target.source
        if row.target.role is Role.PARAMETER or (source or "").startswith(("parameter:", "buffer:")):
            return 0
        known = self._powers.get(_extremes(row))
        return self._nearest_power(row, (0, 1, self._by_source.get(source, 0))) if known is None else known

    def _power_from_inside(self, pair: CallPair, row: Row) -> float | None:
        """Return the power of a module's result, if a call inside the module gave it."""
        return self._powers.get(_extremes(row)) if pair.target.is_module else None

    def _power_shown_by_result(self, pair: CallPair, row: Row, given: list[float]) -> float:
        if (known := self._power_from_inside(pair, row)) is not None:
            return known
        candidates = [0, *given, sum(given), 2 * given[0]]  # the last is that of a variance
        if family_of(pair.target.operator) is Family.KINK:
            # Clipping puts a bound on the reciprocal of a norm, and that factor must not depend on the scale.
            candidates = [power for power in candidates if power >= 0]
        return self._nearest_power(row, candidates)

    def _settle_exactly(self, pair: CallPair, powers: dict[int, float]) -> float | None:
        """Return the power that the operator gives its results, if any. Add its numbers' powers to `powers`."""
        name = common_name(pair.target.operator)
        inputs = [row for row in pair.rows if not row.target.is_output and row.target.content is not None]
        is_same_call = pair.bench and common_name(pair.bench.operator) == name and not pair.bench_only
        if pair.target.is_module or not is_same_call or not all(row.bench for row in inputs):
            return None
        if exponents := _exponents(name, inputs):
            for row in inputs[: len(exponents)]:
                powers.setdefault(id(row), self._power_of_number(row))
            return sum(exponent * powers[id(row)] for exponent, row in zip(exponents, inputs, strict=False))
        family, given = family_of(pair.target.operator), set(powers.values())
        has_only_tensors = all(type(row.target.content) is Tensor for row in inputs)
        is_linear = family in (Family.ADD, Family.MOVE) and has_only_tensors
        return given.pop() if (is_linear or name in ("sum", "mean")) and len(given) == 1 else None

    def _power_of_number(self, row: Row) -> float:
        """Return 1 for a number such as `scaler.get_scale()`, -1 for its reciprocal, and 0 for any other."""
        target, bench = _number(row.target), _number(row.bench)
        for power in (1, -1):
            if target and bench and math.isclose(target / bench, self._ratio**power, rel_tol=FLOAT32.epsilon):
                return power
        return 0

    def _nearest_power(self, row: Row, candidates: Sequence[float]) -> float:
        """Return the candidate that best fits the ratio of the two norms, or the first if they have none."""
        target, bench = (tensor.norm or 0 for tensor in _tensors(row))
        if not (0 < target < math.inf and 0 < bench < math.inf):
            return candidates[0]
        shown = (math.log(target) - math.log(bench)) / math.log(self._ratio)
        return min(candidates, key=lambda power: abs(power - shown))

    def _rescale(self, pair: CallPair, row: Row, power: float) -> None:
        if not (power and pair.bench and row.bench):
            return
        if power not in self._rescalers:
            sides = zip(self._dumps, self._factors, strict=True)
            self._rescalers[power] = [Rescaler(dump, factor**power) for dump, factor in sides]
        of_target, of_bench = self._rescalers[power]
        target, bench = of_target(row.target), of_bench(row.bench)
        for call, old, new in ((pair.target, row.target, target), (pair.bench, row.bench, bench)):
            call.values = [new if value is old else value for value in call.values]
        row.target, row.bench = target, bench


def _exponents(name: str, inputs: list[Row]) -> tuple[float, ...] | None:
    """Return the exponents of a product, a quotient or a power. Another argument, such as a bias, makes it none."""
    if name == "pow" and len(inputs) == 2:
        exponent = _number(inputs[1].target)
        return (exponent,) if exponent and exponent == _number(inputs[1].bench) else None
    exponents = _EXPONENTS.get(name)
    return exponents if exponents and len(exponents) == len(inputs) else None


def _mark_as_inexact(pair: CallPair) -> None:
    assert pair.bench
    pair.target.may_depend_on_scale = pair.bench.may_depend_on_scale = True


def _number(value: Value | None) -> float | None:
    content = value and value.content
    return content.value if type(content) is Constant and isinstance(content.value, int | float) else None


def _float_rows(pair: CallPair) -> list[Row]:
    return [row for row in pair.rows if sum(dtype_of(tensor).kind == "float" for tensor in _tensors(row)) == 2]


def _tensors(row: Row) -> Iterable[Tensor]:
    return (value.content for value in (row.target, row.bench) if value and type(value.content) is Tensor)


def _extremes(row: Row) -> Hashable:
    """Return what recognises a row's two tensors in a later row, even in a dump without edges."""
    return tuple((tensor.max, tensor.min) for tensor in _tensors(row))
