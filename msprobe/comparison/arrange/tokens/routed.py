"""The tokens of a call that gets only some of them, as an expert does: its input's rows are copies of earlier rows."""

from collections import deque

import numpy as np

from msprobe.comparison.arrange.rank_runs import ModuleCall, Pass
from msprobe.comparison.arrange.shards.fit import Assembled
from msprobe.comparison.arrange.shards.layout import SharedArrays
from msprobe.comparison.arrange.shards.piece_sums import sums_of_rows
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.row_sums import ALTERNATING_SUM, NORM, SUM
from msprobe.dump.model import Role

_RECENT = 12  # a router and a shared expert may come between the experts and the norm before them
_SAME_ROW = 1e-5  # of its norm: a device may sum the same row in another order
_NEIGHBOURS = np.arange(-3, 3)


class RoutedTokens:
    """One side's latest activations, by which it recognises rows."""

    def __init__(self, shared: SharedArrays) -> None:
        self._shared = shared
        self._recent: deque[Assembled] = deque(maxlen=_RECENT)
        self._known: dict[ModuleCall, Array | None] = {}
        self._latest: dict[Pass, Array] = {}

    def note(self, activation: Assembled) -> None:
        if not (activation.is_coarse or activation.layout.is_sum):
            self._recent.append(activation)

    def __call__(self, call: ModuleCall) -> Array | None:
        """Return the token of each row of the call's input, or -1 where it is not certain."""
        call = call.forward or call
        if call not in self._known:
            tokens = self._known[call] = self._find(call)
            if tokens is not None:
                self._latest[call.within] = tokens
        return self._known[call]

    def _find(self, call: ModuleCall) -> Array | None:
        given = next((part for part in call.tensors(Role.INPUT) if part.is_float and len(part.shape) == 2), None)
        found = sums_of_rows(given, (0,)) if given else None
        if given is None or found is None or found.is_coarse:
            return None
        for earlier in reversed(self._recent):
            if earlier.layout.width == given.shape[1] and (tokens := _look_up(found.rows, earlier)) is not None:
                return self._shared(tokens)
        latest = self._latest.get(call.within)  # it goes on with what the module before it has made of these rows
        return latest if latest is not None and len(latest) == given.shape[0] else None


def _look_up(rows: Array, earlier: Assembled) -> Array | None:
    """Return None if no row is found. A row that several tokens have, or that is there twice, gets -1."""
    tokens = np.flatnonzero(earlier.is_covered)
    tokens = tokens[np.argsort(earlier.sums[tokens, ALTERNATING_SUM])]
    places = np.searchsorted(earlier.sums[tokens, ALTERNATING_SUM], rows[:, ALTERNATING_SUM])[:, None] + _NEIGHBOURS
    near = tokens[places.clip(0, len(tokens) - 1)]
    with np.errstate(all="ignore"):
        is_same = (
            np.abs(earlier.sums[near] - rows[:, None])[..., [SUM, ALTERNATING_SUM, NORM]].max(2)
            < _SAME_ROW * rows[:, NORM, None]
        )
    is_same &= (places >= 0) & (places < len(tokens))
    if not is_same.any():
        return None
    found = np.where(is_same.sum(1) == 1, near[np.arange(len(rows)), is_same.argmax(1)], -1)
    return np.where(np.bincount(found + 1)[found + 1] == 1, found, -1)
