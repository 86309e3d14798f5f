"""Recognising the faults of parallel jobs in a logical tensor's error, and saying on which ranks they lie."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from msprobe.comparison.arrange.assembly import Assembly, LayoutFault
from msprobe.comparison.arrange.rank_runs import ModuleCall, Record, SideRun
from msprobe.comparison.arrange.shards.fit import LINEAR, Assembled, Fit, gain_of, relative_error
from msprobe.comparison.arrange.shards.layout import Cut, Held, Layout
from msprobe.comparison.arrange.shards.piece_sums import sums_of_rows
from msprobe.comparison.arrange.shards.replicas import wrong_ranks
from msprobe.comparison.results import Kind
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.row_sums import MOMENT, NORM
from msprobe.core.text import as_ranges
from msprobe.dump.model import Call, Role, dtype_of

_EXPLAINS = 0.25  # a cause accounts for an error if it leaves less than this share of it
_MIN_DRIFT = 1e-5  # ranks that each compute a replica's gradient may round it differently
_RECENT_SUMS = 8


class Observed(NamedTuple):
    """A logical tensor whose sides differ."""

    first: Fit  # with the first of each row's replicas
    worst: Fit
    call: Call  # the logical one
    row_groups: int = 1  # for the target's fused weight, the groups in which it has the rows of its parts

    @property
    def held(self) -> Held:
        return self.worst.target.layout.pieces[0].held

    @property
    def is_copied(self) -> bool:
        """Whether all replicas should hold the very same values."""
        return self.held.part.role is Role.PARAMETER or self.held.call.record is Record.REDUCED


class LayoutFaults:
    """Examines the logical tensors of one step, in the order of the calls."""

    def __init__(self, target: SideRun) -> None:
        self._ranks = sorted({stage.rank for stage in target.stages})
        self._partial_sums: deque[tuple[Call, Array]] = deque(maxlen=_RECENT_SUMS)
        self._origins: dict[int, Call] = {}  # where each partial sum began, since a linear call passes one on
        self._has_seen_gradient = False
        self._plainly_cut: Observed | None = None  # the latest weight whose ranks each hold one run of its rows

    def examine(self, observed: Observed) -> Assembly:
        fit, held = observed.worst, observed.held
        is_first_gradient = held.call.record is Record.BACKWARD and not self._has_seen_gradient
        self._has_seen_gradient |= is_first_gradient
        checks: list[Callable[[Observed], LayoutFault | None]] = [_loss_weights] if is_first_gradient else []
        checks += [
            self._unreduced_sum,
            self._gate_cut_plainly,
            _wrong_shard,
            _unreduced_gradient,
            _drift,
            _narrow_wire,
            _bias_on_each_rank,
        ]
        is_exact = fit.error < _MIN_DRIFT / 10 and not observed.first.disagreement and not _has_nonfinite(fit)
        with np.errstate(all="ignore"):
            last = [_other_loss] if is_first_gradient else []
            faults = (check(observed) for check in (*checks, self._scaled_by_ranks, *last))
            fault = None if is_exact else next(filter(None, faults), None)
            if fit.target.layout.split.cut is Cut.SUM and (spread := _spread(fit.target.layout)) is not None:
                given = (self._origins.get(part.content) for part in held.call.tensors(Role.INPUT))
                origin = self._origins.setdefault(held.part.content, next(filter(None, given), observed.call))
                self._partial_sums.append((origin, spread))
        layout = fit.target.layout
        if held.part.slot == "parameters.weight" and layout.split.cut is Cut.AXIS and layout.split.axis == 0:
            self._plainly_cut = observed if observed.row_groups % layout.split.count else None
        ranks = tuple(layout.ranks) if is_exact or len(layout.ranks) == 1 else wrong_ranks(observed.first)
        columns = {
            (range(piece.column, piece.column + piece.width), piece.held.call.rank): None
            for piece in (layout.pieces if layout.column_order is None else ())
            if piece.width < layout.width and piece.held.call.rank in ranks
        }
        sides = fit.target, fit.bench
        group = _group_of(layout, ranks) if len(self._ranks) > 1 else ""
        shares = max(layout.split.count, fit.bench.layout.split.count, *map(_placed_shares, sides))
        are_unequal = any(
            own.replicas and (len(own.layout.ranks) > 1 or fit.error != observed.first.error) for own in sides
        )
        return Assembly(ranks, group, fault, tuple(columns), shares, are_unequal)

    def _unreduced_sum(self, observed: Observed) -> LayoutFault | None:
        """The ranks' tensors differ from each other just as the partial sums of an earlier call do."""
        layout = observed.worst.target.layout
        spread = _spread(layout) if self._partial_sums and layout.split.cut in (Cut.NONE, Cut.SUM) else None
        for call, earlier in self._partial_sums if spread is not None else ():
            assert spread is not None
            if earlier.shape == spread.shape and np.linalg.norm(earlier - spread) < _EXPLAINS * np.linalg.norm(spread):
                reason = f"a reduction is missing: {call.name} leaves a partial sum on each rank, and nothing adds them"
                return LayoutFault(reason, Kind.REDUCTION, call)
        return None

    def _gate_cut_plainly(self, observed: Observed) -> LayoutFault | None:
        """Each rank has halved the result of a fused projection, although it does not hold a share of both halves."""
        weight, layout = self._plainly_cut, observed.worst.target.layout
        if weight is None or layout.split.cut is not Cut.FEATURES or observed.worst.error < 2 * _EXPLAINS:
            return None
        is_beside = observed.held.call.parent is weight.held.call.parent and observed.held.call.record is Record.FORWARD
        if not is_beside or 2 * layout.width != weight.worst.target.layout.row_count:
            return None
        reason = (
            f"each rank needs its share of both halves of the weight of {weight.call.name}, and holds one run of it"
        )
        return LayoutFault(reason, Kind.SHARD, weight.call)

    def _scaled_by_ranks(self, observed: Observed) -> LayoutFault | None:
        """The error is a factor that is the size of a group."""
        gain = gain_of(observed.worst)
        size = round(max(gain, 1 / gain)) if 1e-6 < gain < 1e6 else 1
        if size == 1 or len(self._ranks) % size or not _is_factor(observed.worst, size if gain > 1 else 1 / size):
            return None
        if gain > 1:
            return LayoutFault(
                f"it is {size} times the bench's: a reduction is doubled, or sums for a mean", Kind.REDUCTION
            )
        return LayoutFault(f"it is 1/{size} of the bench's: a reduction takes the mean for a sum", Kind.REDUCTION)


def _loss_weights(observed: Observed) -> LayoutFault | None:
    """The first gradient is right but for a factor on each batch."""
    fit, gains = observed.worst, []
    if fit.is_coarse:
        return None
    own, other = (_batch_of_each_row(side.layout)[fit.rows] for side in (fit.target, fit.bench))
    groups = own * (other.max() + 1) + other
    target, bench = fit.sums()
    for group in np.unique(groups):
        own, other = target[groups == group, LINEAR], bench[groups == group, LINEAR]
        if np.vdot(other, other) and np.vdot(own, other):
            gains.append(float(np.vdot(own, other) / np.vdot(other, other)))
            target[groups == group] /= gains[-1]
    if not gains or not relative_error(target, bench) < _EXPLAINS * fit.error:
        return None
    loss = next((piece.held.call.within.loss for piece in fit.target.layout.pieces), None)
    culprit = loss if observed.held.part.role is Role.INPUT else None
    if max(gains) - min(gains) < _EXPLAINS * fit.error:
        return LayoutFault(
            f"the loss weighs each token {gains[0]:.4g} times as much as the bench's", Kind.SCALE, culprit
        )
    reason = (
        f"the loss weighs the tokens of its batches {min(gains):.4g} to {max(gains):.4g} times as much as the bench's, "
        "as a mean of means does where batches have unequal counts of tokens"
    )
    return LayoutFault(reason, Kind.REDUCTION, culprit)


def _other_loss(observed: Observed) -> LayoutFault | None:
    """The first gradient arrives from calls that are no modules."""
    if observed.held.part.role is not Role.INPUT:
        return None
    reason = "this gradient comes from the loss, so the labels, the loss's mask or its formula differ"
    return LayoutFault(reason, Kind.DATA, observed.held.call.within.loss)


def _wrong_shard(observed: Observed) -> LayoutFault | None:
    """A rank holds the rows of a weight, or the very shard, that belong to another."""
    fit = observed.worst
    if observed.held.part.role is not Role.PARAMETER:
        return None
    shards = [piece for piece, _ in fit.target.used]
    wrong = wrong_ranks(observed.first)
    for piece, other in ((piece, other) for piece in shards[::-1] for other in shards if piece is not other):
        rank, owner = piece.held.call.rank, other.held.call.rank
        if rank == owner or rank not in wrong or len(piece.rows) != len(other.rows) or piece.flat:
            continue
        is_copy = piece.held.part.content == other.held.part.content and piece.column != other.column
        own, others = fit.target.sums[piece.rows], fit.bench.sums[other.rows]
        if is_copy or (piece.rows is not other.rows and relative_error(own, others) < _EXPLAINS**2 * fit.error):
            return LayoutFault(f"rank {rank} holds the shard that belongs on rank {owner}", Kind.SHARD)
    return None


def _unreduced_gradient(observed: Observed) -> LayoutFault | None:
    """The replicas of a tensor differ, and their sum or mean is right."""
    fit = observed.first
    side = fit.target
    if not side.replicas or observed.held.part.role is Role.PARAMETER or fit.is_coarse:
        return None
    total, counts = side.sums.copy(), np.ones(len(side.sums))
    for piece, places, gap in side.replicas:
        total[piece.rows[places], LINEAR] += (side.sums[piece.rows[places]] + gap)[:, LINEAR]
        counts[piece.rows[places]] += 1
    bench = fit.bench.sums[fit.rows]
    for what, divisor in (("sum", 1), ("mean", counts[fit.rows, None])):
        reduced = np.concatenate([(total[fit.rows] / divisor)[:, LINEAR], bench[:, NORM:]], 1)
        if relative_error(reduced, bench) < _EXPLAINS**2 * observed.worst.error:
            reason = f"a reduction is missing: each rank has its own tensor, and their {what} is the bench's"
            return LayoutFault(reason, Kind.REDUCTION)
    return None


def _drift(observed: Observed) -> LayoutFault | None:
    """Ranks that should hold the same tensor do not."""
    first, epsilon = observed.first, dtype_of(observed.held.part.tensor).epsilon
    allowed = max(epsilon / 4 if observed.held.part.role is Role.PARAMETER else 4 * epsilon, _MIN_DRIFT)
    is_proven = observed.is_copied and first.disagreement > allowed
    if not is_proven and first.disagreement <= _EXPLAINS * observed.worst.error:
        return None
    for name, side in (("target", first.target), ("bench", first.bench)):
        if ranks := sorted(set(_differing_ranks(side))):
            reason = f"the {name}'s replicas on {as_ranges('rank', ranks)} are {first.disagreement:.1e} apart"
            return LayoutFault(reason, Kind.REPLICA, is_proven=is_proven) if len(ranks) > 1 else None
    return None


def _narrow_wire(observed: Observed) -> LayoutFault | None:
    """The error is that of one rounding to a dtype that a collective nearby carries."""
    call, dtype = observed.held.call, dtype_of(observed.held.part.tensor)
    around: Iterator[ModuleCall] = filter(None, (call, call.parent))
    for wire in (*(each.wire for each in around), call.within.stage.wire):
        if wire and dtype.epsilon < wire.epsilon and wire.epsilon / 64 < observed.worst.error < 2 * wire.epsilon:
            return LayoutFault(f"this {dtype.name} tensor crosses between ranks as {wire.name}", Kind.DTYPE)
    return None


def _bias_on_each_rank(observed: Observed) -> LayoutFault | None:
    """A module's result is off by a whole multiple of its bias."""
    fit, (call, part) = observed.worst, observed.held
    bias = next((each for each in call.parts if each.slot == "parameters.bias"), None)
    if bias is None or part.role is not Role.OUTPUT or bias.shape != (fit.target.layout.width,) or fit.is_coarse:
        return None
    if (found := sums_of_rows(bias, ())) is None or not (sums := found.rows[0, :MOMENT]).any():
        return None
    target, bench = fit.sums()
    gaps = (target - bench)[:, :MOMENT]
    extra = np.nan_to_num(gaps.mean(0) @ sums / (sums @ sums)).round()
    if not 0 < extra < len(fit.target.layout.ranks) or np.linalg.norm(gaps - extra * sums) > _EXPLAINS * np.linalg.norm(
        gaps
    ):
        return None
    return LayoutFault(
        f"the bias is added {extra + 1:.0f} times, as it is where ranks add it before their sum", Kind.REDUCTION
    )


def _batch_of_each_row(layout: Layout) -> Array:
    batches = np.zeros(layout.row_count, np.int64)
    for piece in layout.pieces:
        batches[piece.rows[piece.rows >= 0]] = piece.held.call.within.batch
    return batches


def _placed_shares(side: Assembled) -> int:
    return len({piece.cell for piece in side.layout.pieces})


def _is_factor(fit: Fit, factor: float) -> bool:
    target, bench = fit.sums()
    return relative_error(target / factor, bench) < _EXPLAINS**2 * fit.error


def _has_nonfinite(fit: Fit) -> bool:
    return not math.isfinite(sum(float(sums.sum()) for sums in fit.sums()))


def _spread(layout: Layout) -> Array | None:
    """Return by how much the row sums of the first two ranks differ that hold the same rows and other values."""
    first = layout.pieces[0]
    others = (piece for piece in layout.pieces if piece.rows is first.rows and piece.column == first.column)
    second = next((piece for piece in others if piece.held.part.content != first.held.part.content), None)
    found = [sums_of_rows(piece.held.part, piece.lead) for piece in (first, second) if piece and not piece.flat]
    if len(found) < 2 or found[0] is None or found[1] is None:
        return None
    spread: Array = (found[0].rows - found[1].rows)[:, LINEAR]
    return spread


def _differing_ranks(side: Assembled) -> Iterator[int]:
    for replica in side.replicas:
        alike = (piece for piece in side.layout.pieces if piece.cell == replica.piece.cell)
        yield from (piece.held.call.rank for piece in alike if piece.rows is replica.piece.rows)


def _group_of(layout: Layout, wrong: tuple[int, ...]) -> str:
    """Name the smallest recorded group that has the wrong ranks and shares this tensor, if there is one."""
    stage = next(piece.held.call.within.stage for piece in layout.pieces if piece.held.call.rank == wrong[0])
    fitting = [
        (name, ranks)
        for name, ranks in stage.layout.groups.items()
        if len(ranks) > 1 and set(wrong) <= set(ranks) <= set(layout.ranks)
    ]
    is_shared_within_batch = layout.split.cut is not Cut.NONE
    fitting.sort(key=lambda group: ((group[0] == "dp") == is_shared_within_batch, len(group[1])))
    if fitting:
        return f"the {fitting[0][0]} group of {as_ranges('rank', sorted(fitting[0][1]))}"
    return as_ranges("rank", layout.ranks)
