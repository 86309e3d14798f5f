"""Choosing the two sides' layouts of one value: of those that the shapes allow, the pair that agrees best."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from functools import cache

from msprobe.comparison.arrange.shards.activations import PER_SEQUENCE, ActivationLayouts
from msprobe.comparison.arrange.shards.fit import Fit, Fitter
from msprobe.comparison.arrange.shards.fused_order import (
    PLAIN,
    Orders,
    find_orders,
    with_columns_in_order,
    with_rows_in_order,
)
from msprobe.comparison.arrange.shards.layout import Layout, Sections, SharedArrays, Split
from msprobe.comparison.arrange.shards.parameters import (
    Term,
    build_parameter,
    parameter_shape,
    parameter_splits,
    replicas,
)
from msprobe.comparison.arrange.tokens.routed import RoutedTokens

CONFIRMED = 0.1  # a wrong layout gives errors near 1, and rounding in bfloat16 a few hundredths
_CLEARLY_BETTER = 0.5  # a less likely layout must have less than this share of the error
_MAX_PADDED_ROWS = 2048  # that a vocabulary gets to divide evenly: 128 for each of 16 ranks
Both = tuple[Sections, Sections]  # the target's and the bench's
Splits = tuple[Split, Split]


class LayoutChooser:
    """Chooses the layouts of one step's values, in the order of the calls.

    After a fault no layout agrees well. So it prefers the one that tensors of the same shapes have had before.
    """

    def __init__(self, token_count: int) -> None:
        self.shared = SharedArrays()
        self.routed = RoutedTokens(self.shared), RoutedTokens(self.shared)
        self.noise = 0.0  # the error of the latest activation that was confirmed
        self._activations = [ActivationLayouts(token_count, self.shared, routed) for routed in self.routed]
        self._confirmed: dict[Hashable, Splits] = {}
        self._latest_orders = PLAIN

    def activation(
        self, both: Both, is_routed: bool, adds_sections: bool, orders: Orders, factor: float = 1.0
    ) -> Fit | None:
        """Fit an activation, or its gradient with `factor` on the target's. None if no shapes match."""
        sides = list(zip(self._activations, both, strict=True))

        def matching(splits: list[list[Split]]) -> list[Splits]:
            target, bench = (
                [(split, layouts.width(sections, split, adds_sections)) for split in own]
                for (layouts, sections), own in zip(sides, splits, strict=True)
            )
            return [(own, other) for own, width in target for other, other_width in bench if width == other_width]

        @cache
        def build(side: int, split: Split) -> Layout | None:
            layout = self._activations[side].build(both[side], split, adds_sections, 1.0 if side else factor)
            return layout and with_columns_in_order(layout, orders[side])

        splits = [layouts.splits(sections, is_routed) for layouts, sections in sides]
        candidates = matching(splits)
        if all(splits) and not candidates:
            candidates = matching([layouts.splits_in(sections, [PER_SEQUENCE]) for layouts, sections in sides])
        fit = self._best(candidates, build, (_signature(both), both[0][0][0].call.record), 2 * self.noise)
        if fit and fit.score < CONFIRMED and both[0][0][0].part.is_float:
            self.noise = max(fit.score, self.noise / 2)
        return fit

    def weight(self, both: Both, known: Orders | None) -> tuple[Fit | None, Orders]:
        """Fit a parameter or a buffer. Without `known` orders, find those of a fused projection."""
        shapes = [[(split, parameter_shape(own, split)) for split in parameter_splits(own)] for own in both]
        candidates = [
            (own, other) for own, shape in shapes[0] for other, same in shapes[1] if shape == same is not None
        ]
        candidates = candidates or [
            (own, other) for own, shape in shapes[0] for other, like in shapes[1] if _differ_by_padding(shape, like)
        ]

        def fit_with(orders: Orders) -> Fit | None:
            build = cache(lambda side, split: self._parameter(both[side], split, orders, side))
            return self._best(candidates, build, (_signature(both), "weight"), 1e-6)

        fit = fit_with(known or PLAIN)
        if known or fit is None or fit.score < CONFIRMED / 4:
            return fit, known or PLAIN
        # A split in which replicas disagree may have come out best only because the order was wrong.
        fits = [self.parameter(both, splits, PLAIN, (replicas, replicas)) for splits in candidates]
        best, found = fit, PLAIN
        for other in (each for each in fits if each and each.disagreement < CONFIRMED):
            splits = other.target.layout.split, other.bench.layout.split
            sizes = [
                tuple((parameter_shape([each], split) or (0,))[0] for each in own)
                for own, split in zip(both, splits, strict=True)
            ]
            orders = find_orders(other, (sizes[0], sizes[1]), self._latest_orders)
            ordered = self.parameter(both, splits, orders, (replicas, replicas))
            if ordered and ordered.score < (best.score if found != PLAIN else 0.8 * best.score):
                best, found = ordered, orders
        self._latest_orders = found if found != PLAIN else self._latest_orders
        return best, found

    def parameter(
        self,
        both: Both,
        splits: Splits,
        orders: Orders,
        terms: tuple[Term, Term],
        factors: tuple[float, float] = (1, 1),
    ) -> Fit | None:
        """Fit a parameter's gradient, or a loss, in a given layout."""
        target, bench = (self._parameter(both[s], splits[s], orders, s, terms[s], factors[s]) for s in (0, 1))
        return _fit(Fitter(), target, bench)

    def _parameter(
        self, sections: Sections, split: Split, orders: Orders, side: int, term: Term = replicas, factor: float = 1.0
    ) -> Layout | None:
        layout = build_parameter(sections, split, self.shared, term, factor)
        return layout and with_rows_in_order(layout, orders[side], self.shared)

    def _best(
        self, candidates: list[Splits], build: Callable[[int, Split], Layout | None], signature: Hashable, good: float
    ) -> Fit | None:
        fitter, usual = Fitter(), self._confirmed.get(signature)
        ordered = sorted(candidates, key=lambda splits: splits != usual)
        fits = (_fit(fitter, build(0, own), build(1, other)) for own, other in ordered)
        best = most_likely(fits, good if usual else 0.0)
        if best and best.score < CONFIRMED:
            self._confirmed[signature] = best.target.layout.split, best.bench.layout.split
        return best


def most_likely(fits: Iterable[Fit | None], good: float = 0.0) -> Fit | None:
    """Return the first fit, unless a later one is clearly better. Stop at one whose score is at most `good`."""
    best = None
    for fit in fits:
        if fit and (best is None or fit.score < _CLEARLY_BETTER * best.score):
            best = fit
            if best.score <= good:
                break
    return best


def _fit(fitter: Fitter, target: Layout | None, bench: Layout | None) -> Fit | None:
    if target is None or bench is None:
        return None
    if target.lead_shape != bench.lead_shape:  # a padded vocabulary, whose further rows are then left out
        rows = max(target.lead_shape, bench.lead_shape)
        target, bench = replace(target, lead_shape=rows), replace(bench, lead_shape=rows)
    return fitter.fit(target, bench)


def _differ_by_padding(target: tuple[int, ...] | None, bench: tuple[int, ...] | None) -> bool:
    if not (target and bench and len(target) == 2 and target[1:] == bench[1:]):
        return False
    fewer, more = sorted((target[0], bench[0]))
    return (
        more % 64 == 0 and more - fewer < min(_MAX_PADDED_ROWS, fewer) and more != 2 * fewer and fewer > 2 * target[1]
    )


def _signature(both: Both) -> Hashable:
    """Return what tensors with one layout have in common: their shapes, and whether the first ranks' are equal."""
    firsts = (sections[0] for sections in both)
    return tuple((own[0].part.shape, len({held.part.content for held in own}), len(own)) for own in firsts)
