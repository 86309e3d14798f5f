"""The layouts that an activation, or its gradient, may have. The logical tensor has one row for each token."""

import math
from collections.abc import Callable, Hashable, Iterator
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np

from msprobe.comparison.arrange.rank_runs import ModuleCall, Stream
from msprobe.comparison.arrange.shards.layout import (
    Cut,
    Held,
    Layout,
    Piece,
    Sections,
    SharedArrays,
    Split,
    ways_to_share,
    width_of,
)
from msprobe.core.statistics.numpy_kernel import Array


class _Form(NamedTuple):
    """Where a tensor has its tokens."""

    lead: tuple[int, ...]
    sizes: Callable[[int, int], tuple[int, ...]]  # of those axes, for a batch of so many sequences and tokens
    is_sequence_first: bool = False


_FORMS = {
    "batch first": _Form((0, 1), lambda sequences, tokens: (sequences, tokens)),
    "sequence first": _Form((0, 1), lambda sequences, tokens: (tokens, sequences), is_sequence_first=True),
    "flat": _Form((0,), lambda sequences, tokens: (sequences * tokens,)),
    "flat, sequence first": _Form((0,), lambda sequences, tokens: (sequences * tokens,), is_sequence_first=True),
    "heads first": _Form((0, 2), lambda sequences, tokens: (sequences, tokens)),
    # Positions, and what is computed from them, are the same for all sequences.
    "one for all sequences": _Form((0, 1), lambda sequences, tokens: (1, tokens)),
    "one for all sequences, flat": _Form((0,), lambda sequences, tokens: (tokens,)),
}
LAST_TOKENS, ROUTED, PER_SEQUENCE = "the last tokens", "routed tokens", "one row for each sequence"
_LEADS = {name: form.lead for name, form in _FORMS.items()} | {LAST_TOKENS: (0, 1), ROUTED: (0,), PER_SEQUENCE: (0,)}
_TOKEN_CUTS = (Cut.TOKENS, Cut.ZIGZAG, Cut.SEQUENCES)


class ActivationLayouts:
    """Lists and builds one side's layouts. `routed_tokens` gives the tokens of a call that gets some of a batch's."""

    def __init__(
        self, token_count: int, shared: SharedArrays, routed_tokens: Callable[[ModuleCall], Array | None]
    ) -> None:
        self._token_count, self._shared, self._routed_tokens = token_count, shared, routed_tokens
        self._rows: dict[Hashable, Array] = {}
        self._splits: dict[Hashable, list[Split]] = {}

    def splits(self, sections: Sections, is_routed: bool) -> list[Split]:
        """Return the splits that the shapes allow."""
        first, placement = sections[0], sections[0][0].part.placement
        if is_routed:
            return self._find_splits(sections, is_routed)
        contents: dict[int, int] = {}
        tensors = (
            (held.call.within, held.part.shape, contents.setdefault(held.part.content, len(contents))) for held in first
        )
        if (key := (*tensors, placement, first[0].part.is_float)) not in self._splits:
            found = self._find_splits(sections, is_routed)
            if not (found and found[0].form in _FORMS):  # the others depend on the call
                return found
            self._splits[key] = found
        return self._splits[key]

    def _find_splits(self, sections: Sections, is_routed: bool) -> list[Split]:
        """Forms that cover fewer tokens count only where no other fits, so that no choice can leave a fault out."""
        placement = sections[0][0].part.placement
        if placement and placement.start is None:  # such as a sum whose terms are masked first
            return []
        forms = [[ROUTED]] if is_routed else []
        for names in (*forms, list(_FORMS), [LAST_TOKENS, ROUTED], [PER_SEQUENCE]):
            if found := self.splits_in(sections, names):
                is_sum = placement and placement.factor is not None
                return [split for split in found if not placement or (split.cut is Cut.SUM) == is_sum] or found
        return []

    def splits_in(self, sections: Sections, forms: list[str]) -> list[Split]:
        """Return the splits in these forms, the likeliest first."""
        streams = reversed(sections[0][0].call.within.grids or [Stream.MAIN])
        wholes = (Split(form=form, stream=stream) for stream in streams for form in forms)
        splits = (split for whole in wholes for split in self._splits_of(sections[0], whole))
        return sorted(splits, key=lambda split: split.cut is not Cut.NONE)

    def width(self, sections: Sections, split: Split, adds_sections: bool) -> int:
        widths = [sum(self._share_widths(self._batches(section, split.form)[0], split)) for section in sections]
        return widths[0] if adds_sections else sum(widths)

    def build(self, sections: Sections, split: Split, adds_sections: bool, factor: float) -> Layout | None:
        """Return None if a tensor of some rank or pass does not have the shape for it."""
        pieces, lead, first_column = [], _LEADS[split.form], 0
        for number, section in enumerate(sections):
            batches = self._batches(section, split.form)
            widths = self._share_widths(batches[0], split)
            columns = list(accumulate(widths, initial=first_column))
            for holders in batches:
                if len(holders) % (split.count * split.stride):
                    return None
                for position, held in enumerate(holders):
                    share = split.share_of(position)
                    place = share if split.cut is Cut.FEATURES else 0
                    rows = self._rows_of(held, split, share)
                    if rows is None or width_of(held.part, lead) != widths[place]:
                        return None
                    term = number, share if split.cut is Cut.SUM else 0
                    pieces.append(Piece(held, lead, rows, columns[place], term, factor))
            first_column = 0 if adds_sections else columns[-1]
        row_shape = tuple(size for axis, size in enumerate(pieces[0].held.part.shape) if axis not in lead)
        if math.prod(row_shape) != columns[-1]:
            row_shape = (columns[-1],)
        is_sum = split.cut is Cut.SUM or (adds_sections and len(sections) > 1)
        return Layout(pieces, (self._token_count,), row_shape, split, is_sum)

    def _splits_of(self, section: list[Held], whole: Split) -> Iterator[Split]:
        """Yield the splits with the form and the stream of `whole`."""
        if whole.form == ROUTED and not all(self._fits(held, whole, 0) for held in section):
            return
        batches = self._batches(section, whole.form)
        first = [holders[0] for holders in batches]
        is_whole = all(self._fits(held, whole, 0) for held in first)
        differ = any(held.part.content != holders[0].part.content for holders in batches for held in holders)
        if is_whole:
            yield whole
            cuts = [Cut.FEATURES, Cut.SUM] if differ and first[0].part.is_float else [Cut.FEATURES]
        else:
            cuts = list(_TOKEN_CUTS) if whole.form in _FORMS else []
        for cut, (count, stride) in product(cuts, ways_to_share(math.gcd(*map(len, batches)))):
            split = whole._replace(cut=cut, count=count, stride=stride)
            if is_whole or all(self._fits(held, split, 0) for held in first):
                yield split

    def _batches(self, section: list[Held], form: str) -> list[list[Held]]:
        """Group the tensors by the tokens that their ranks work on."""
        batches: dict[int, list[Held]] = {}
        for held in section:
            key = id(self._routed_tokens(held.call)) if form == ROUTED else held.call.within.batch
            batches.setdefault(key, []).append(held)
        return list(batches.values())

    @staticmethod
    def _share_widths(holders: list[Held], split: Split) -> list[int]:
        firsts = holders[:: split.stride][: split.count] if split.cut is Cut.FEATURES else holders[:1]
        return [width_of(held.part, _LEADS[split.form]) for held in firsts]

    def _fits(self, held: Held, split: Split, share: int) -> bool:
        shape, grid, lead = held.part.shape, held.call.within.grids.get(split.stream), _LEADS[split.form]
        if len(shape) <= lead[-1] or grid is None:
            return False
        sequences, tokens = map(int, grid.tokens.shape)
        if split.form == ROUTED:
            routed = self._routed_tokens(held.call)
            return routed is not None and len(routed) == shape[0]
        if split.form == PER_SEQUENCE:
            return shape[0] == sequences
        if not grid.has_token_axis:
            return False
        if split.form == LAST_TOKENS:
            return len(shape) == 3 and shape[0] == sequences and shape[1] <= tokens
        # A bias on the attention scores has an axis for the keys too, which follows the layout.
        if split.form == "heads first" and (len(shape) != 4 or shape[3] == tokens):
            return False
        if split.form == "one for all sequences, flat" and len(shape) == 3 and shape[1] >= tokens > 1:
            return False
        if split.cut is Cut.SEQUENCES:
            sequences = len(_taken(sequences, split, share))
        elif split.cut in _TOKEN_CUTS:
            tokens = len(_taken(tokens, split, share))
        return tuple(shape[axis] for axis in lead) == _FORMS[split.form].sizes(sequences, tokens)

    def _rows_of(self, held: Held, split: Split, share: int) -> Array | None:
        if not self._fits(held, split, share):
            return None
        if split.form == ROUTED:
            return self._routed_tokens(held.call)
        tokens = held.call.within.grids[split.stream].tokens
        if split.cut not in _TOKEN_CUTS:
            split, share = Split(form=split.form), 0
        kept = held.part.shape[1] if split.form == LAST_TOKENS else 0
        if (key := (id(tokens), split, share, kept)) not in self._rows:
            self._rows[key] = self._shared(_tokens_in_form(tokens, split, share, kept))
        return self._rows[key]


def _tokens_in_form(tokens: Array, split: Split, share: int, kept: int) -> Array:
    if split.form == LAST_TOKENS:
        return tokens[:, -kept:]
    if split.form == PER_SEQUENCE:  # the row stands for its last token
        last = tokens.shape[1] - 1 - np.argmax(tokens[:, ::-1] >= 0, 1)
        return np.take_along_axis(tokens, last[:, None], 1)
    if split.cut in _TOKEN_CUTS:
        axis = int(split.cut is not Cut.SEQUENCES)
        tokens = tokens.take(list(_taken(tokens.shape[axis], split, share)), axis)
    return tokens.T if _FORMS[split.form].is_sequence_first else tokens


def _taken(length: int, split: Split, share: int) -> range | list[int]:
    """Return the indices of one share of an axis, as `torch.chunk` cuts it."""
    if split.cut is not Cut.ZIGZAG:
        size = -(-length // split.count)
        return range(length)[share * size : (share + 1) * size]
    size, last = length // (2 * split.count), 2 * split.count - 1
    pieces = (share, last - share) if length % (2 * split.count) == 0 else ()
    return [index for piece in pieces for index in range(piece * size, (piece + 1) * size)]
