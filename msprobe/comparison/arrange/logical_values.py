"""Putting the two sides' logical values together, one pair at a time, in the order of the calls."""

import math
from collections.abc import Hashable
from itertools import product
from typing import NamedTuple

from msprobe.comparison.arrange.assembly import Assembly, LogicalValue
from msprobe.comparison.arrange.gradient_scale import GradientScale, expected_factor, find_gradient_scale, loss_factors
from msprobe.comparison.arrange.layout_faults import LayoutFaults, Observed
from msprobe.comparison.arrange.rank_runs import Record, SideRun, is_of_expert
from msprobe.comparison.arrange.shards.activations import ROUTED
from msprobe.comparison.arrange.shards.choice import CONFIRMED, LayoutChooser, Splits, most_likely
from msprobe.comparison.arrange.shards.fit import Assembled, Fit, gain_of, relative_error
from msprobe.comparison.arrange.shards.fused_order import PLAIN, Orders
from msprobe.comparison.arrange.shards.layout import Cut, Layout, Sections, Split
from msprobe.comparison.arrange.shards.logical_tensors import Logical, estimate_from_sums, logical_tensors
from msprobe.comparison.arrange.shards.parameters import Term, replicas, summed_over_batches, summed_over_ranks
from msprobe.comparison.arrange.shards.replicas import with_worst_replicas
from msprobe.comparison.arrange.tokens.assign import Tokens
from msprobe.comparison.arrange.tokens.shifted_positions import ShiftedPositions
from msprobe.comparison.arrange.value_pairs import Quantity, ValuePair
from msprobe.comparison.results import Row
from msprobe.core.statistics.difference import Deviation
from msprobe.dump.model import Call, Role, dtype_of

_FAR_MORE = 8.0  # an error that falls by this factor in the reduction was none
_NOISE_MARGIN = 2.0  # on the error of the tensors before it, for a value that counts only if it agrees


class _Joined(NamedTuple):
    target: Logical
    bench: Logical
    estimate: Deviation | None
    assembly: Assembly
    orders: Orders


class LogicalValues:
    def __init__(self, target: SideRun, bench: SideRun, tokens: Tokens) -> None:
        self._sides = target, bench
        self._chooser, self._faults = LayoutChooser(len(tokens.ids)), LayoutFaults(target)
        self.shifted = ShiftedPositions(tokens.sequences)
        self.scale: GradientScale | None = None  # known from the first gradient on
        self.cuts: tuple[set[Cut], set[Cut]] = set(), set()
        self._joined: dict[Hashable, _Joined] = {}
        self._weights: dict[tuple[str, str], Splits] = {}  # by the target's module and the parameter's name
        self._orders: dict[str, Orders] = {}  # of the features of a fused projection, and of modules that it feeds
        self._reduced: dict[tuple[str, str], ValuePair] = {}
        # The shapes of each side's tensors that serve all sequences. Their gradients are sums over a batch.
        self._broadcast: set[tuple[int, tuple[int, ...]]] = set()

    def row(self, pair: ValuePair, target: Call, bench: Call) -> Row | None:
        """Return the row of a value of two logical calls, or None if its pieces cannot be put together."""
        key = pair.quantity, pair.adds_sections, _identity(pair)
        if (joined := self._joined.get(key) or self._join(pair, target)) is None:
            return None
        self._joined[key] = joined
        if joined.orders != PLAIN and pair.quantity is Quantity.ACTIVATION:
            self._orders.setdefault(pair.first.call.path, joined.orders)
        own, other = _value(target, pair.first.part.slot, pair.first.part.role, joined.target), pair.bench[0][0].part
        own.assembly = joined.assembly
        return Row(own, _value(bench, other.slot, other.role, joined.bench), deviation=joined.estimate)

    def note_reduced_gradient(self, pair: ValuePair) -> None:
        """Keep a gradient as the optimizers get it, which settles doubts about the backward pass."""
        self._reduced[pair.first.call.path, pair.first.part.slot] = pair

    def _join(self, pair: ValuePair, call: Call) -> _Joined | None:
        fit = {
            Quantity.WEIGHT: self._fit_weight,
            Quantity.ACTIVATION: self._fit_activation,
            Quantity.TOTAL: self._fit_total,
            Quantity.GRADIENT: self._fit_gradient,
        }[pair.quantity](pair)
        if fit is None or (fit.is_coarse and _is_sum(fit) and pair.quantity is not Quantity.TOTAL):
            return None
        are_copies = pair.quantity is Quantity.WEIGHT or pair.first.call.record is Record.REDUCED
        worst = with_worst_replicas(fit, are_copies)
        if fit.score < CONFIRMED and pair.quantity is not Quantity.GRADIENT and not fit.is_coarse:
            for cuts, side in zip(self.cuts, (fit.target, fit.bench), strict=True):
                cuts.add(side.layout.split.cut)
        target, bench = logical_tensors(worst, self._chooser.shared)
        is_ordered = any(_is_in_order(side.layout) for side in (fit.target, fit.bench))
        orders = self._orders.get(pair.first.call.path, PLAIN) if is_ordered else PLAIN
        assembly = self._faults.examine(Observed(fit, worst, call, self._orders_of(pair)[0].groups))
        return _Joined(target, bench, estimate_from_sums(worst, bench.tensor), assembly, orders)

    def _fit_weight(self, pair: ValuePair) -> Fit | None:
        call, part = pair.first
        is_matrix = part.slot == "parameters.weight" and len(part.shape) == 2
        fit, orders = self._chooser.weight((pair.target, pair.bench), None if is_matrix else self._orders_of(pair))
        if is_matrix and orders != PLAIN:
            self._orders[call.path] = orders
        if fit and part.slot.startswith("buffers.") and (fit.disagreement or part.is_mask):
            return None  # each rank may keep its own counts and caches
        if fit:
            self._weights[call.path, part.slot.partition(".")[2]] = fit.target.layout.split, fit.bench.layout.split
        return fit

    def _fit_activation(self, pair: ValuePair) -> Fit | None:
        call, part = pair.first
        # Only the features that a fused projection gives are in its order, and not those that it is given.
        is_given = (part.role is Role.INPUT) == (call.record is Record.FORWARD)
        has_weight = (call.path, "weight") in self._weights
        orders = PLAIN if is_given and has_weight else self._orders_of(pair)
        is_routed = is_of_expert(call.path)

        def fit_with(factor: float) -> Fit | None:
            return self._chooser.activation((pair.target, pair.bench), is_routed, pair.adds_sections, orders, factor)

        if call.record is Record.FORWARD:
            if self.shifted.follows(pair.first) or ((fit := fit_with(1.0)) and self.shifted.begins(pair.first, fit)):
                return None
            for number, side in enumerate(fit[:2] if fit and part.is_float else ()):
                self._note_activation(number, side)
            return fit
        if any(
            (number, own[0][0].part.shape) in self._broadcast for number, own in enumerate((pair.target, pair.bench))
        ):
            return None
        if self.scale is None and (first := fit_with(expected_factor(*self._sides))):
            gain, (target, bench) = gain_of(first), first.sums()
            error = max(relative_error(target / gain, bench) if gain else 1.0, dtype_of(part.tensor).epsilon)
            reduced = (gain_of(fit) for fit in map(self._fit_gradient, self._reduced.values()) if fit)
            self.scale = find_gradient_scale(*self._sides, gain, error, reduced)
        return fit_with(self._factor)

    def _note_activation(self, side: int, activation: Assembled) -> None:
        piece = activation.layout.pieces[0]
        if len(piece.rows) > math.prod(piece.held.part.shape[axis] for axis in piece.lead):
            self._broadcast.add((side, piece.held.part.shape))
        elif activation.layout.split.form != ROUTED:
            self._chooser.routed[side].note(activation)

    def _fit_gradient(self, pair: ValuePair) -> Fit | None:
        """Before its reduction a gradient has other forms too: tied weights and hooks move parts of it around."""
        (call, part), both = pair.first, (pair.target, pair.bench)
        if (splits := self._weights.get((call.path, part.slot))) is None:
            found, _ = self._chooser.weight(both, PLAIN)
            splits = (found.target.layout.split, found.bench.layout.split) if found else (Split(), Split())
        if call.record is Record.REDUCED:
            return self._chooser.parameter(both, splits, self._orders_of(pair), (replicas, replicas))
        fits = (
            self._chooser.parameter((own, other), splits, self._orders_of(pair), (term, other_term), (self._factor, 1))
            for (own, term), (other, other_term) in product(*map(_ways_to_sum, self._sides, both))
        )
        fit = most_likely(fits, _NOISE_MARGIN * self._chooser.noise)
        if fit and fit.score > CONFIRMED / 4 and (later := self._reduced.get((call.path, part.slot))):
            reduced = self._fit_gradient(later)
            return None if reduced and _FAR_MORE * reduced.score < fit.score else fit
        return fit

    def _fit_total(self, pair: ValuePair) -> Fit | None:
        """A batch's loss may be weighed later, so among several it counts only if it fits, or nothing else decides."""
        both = pair.target, pair.bench
        counts = [len({held.call.within.batch for held in own[0]}) for own in both]
        terms = summed_over_batches, summed_over_batches
        factors = product(*map(loss_factors, self._sides, counts))
        fit = most_likely(self._chooser.parameter(both, (Split(), Split()), PLAIN, terms, (a, b)) for a, b in factors)
        allowed = _NOISE_MARGIN * self._chooser.noise + 4 * dtype_of(pair.first.part.tensor).epsilon
        if fit is None or counts == [1, 1] or fit.score <= allowed:
            return fit
        ends = [[held.part.tensor.max or 0 for held in own[0]] for own in both]
        may_be_weighed = min(ends[0]) <= max(ends[1]) and min(ends[1]) <= max(ends[0])
        return None if may_be_weighed or all(side.has_backward for side in self._sides) else fit

    @property
    def _factor(self) -> float:
        return self.scale.factor if self.scale else expected_factor(*self._sides)

    def _orders_of(self, pair: ValuePair) -> Orders:
        return self._orders.get(pair.first.call.path, PLAIN)


def _ways_to_sum(side: SideRun, sections: Sections) -> list[tuple[Sections, Term]]:
    """Return the ways in which the records of a parameter's gradient may add up to that of the whole batch."""
    choices = [sections]
    if side.dumps[0].is_original:  # it records `grad`, in which the micro-batches have added up already
        choices.insert(0, [list({held.call.rank: held for held in own}.values()) for own in sections])
    terms = [summed_over_batches, summed_over_ranks] if len(side.dumps) > 1 else [summed_over_batches]
    return list(product(choices, terms))


def _identity(pair: ValuePair) -> Hashable:
    """Return what is equal for two records of the same tensors, such as one module's result and the next's input."""
    record = pair.first.call.record
    sections = (*pair.target, [], *pair.bench)
    contents = tuple((held.part.content, held.call.rank, held.call.within.batch) for own in sections for held in own)
    return hash(contents), pair.first.call.path if pair.quantity is not Quantity.ACTIVATION else "", record


def _is_sum(fit: Fit) -> bool:
    return fit.target.layout.is_sum or fit.bench.layout.is_sum


def _is_in_order(layout: Layout) -> bool:
    return layout.column_order is not None


def _value(call: Call, slot: str, role: Role, logical: Logical) -> LogicalValue:
    name, opener = f"{call.name}.{slot}", logical.opener
    return LogicalValue(
        name, slot, role, logical.tensor, name if opener else None, opener=opener, remark=logical.remark
    )
