"""The token ids, positions and padding of one pass, as its records show them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from msprobe.comparison.arrange.rank_runs import ROOT, ModuleCall, Part, Pass, SideRun, Stream, looks_up_ids
from msprobe.comparison.arrange.shards.piece_sums import integers_of
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.dump.model import Role

# The arguments that mark padding, and the value that they have there.
_PADDING_MARKS = {"attention_mask": 0, "src_key_padding_mask": 1, "key_padding_mask": 1}


class Batch(NamedTuple):
    """Arrays of sequences x tokens."""

    ids: Array
    is_real: Array  # False for padding
    positions: Array | None = None
    has_past: bool = False  # its mask covers earlier tokens too
    histories: list[Array] | None = None  # for a step of decoding, each row's whole sequence, if that is known


class BatchInput(NamedTuple):
    """The tensor that tells a pass's batch, with the call that is given it."""

    call: ModuleCall
    part: Part

    @property
    def has_ids(self) -> bool:
        return not self.part.is_float and len(self.part.shape) <= 2


def has_decoder(side: SideRun) -> bool:
    """Say whether the model has an encoder and a decoder, each with sequences of its own."""
    calls = [call for within in side.stages[0].passes[:2] for call in within.forward]
    has_encoder = any(_is_within(call, "encoder") for call in calls)
    return has_encoder and first_lookup(call for call in calls if _is_within(call, "decoder")) is not None


def find_input(within: Pass, stream: Stream, has_two_streams: bool) -> BatchInput | None:
    """Return the token ids, or else the first tensor that the model or one of its modules is given."""
    calls = [*filter(None, [within.root]), *within.forward]
    if has_two_streams:
        calls = [call for call in calls if _is_within(call, "decoder" if stream is Stream.DECODER else "encoder")]
    inputs = (BatchInput(call, part) for call in calls for part in call.tensors(Role.INPUT))
    return first_lookup(calls) or next((each for each in inputs if each.part.shape and not each.part.is_mask), None)


def first_lookup(calls: Iterable[ModuleCall]) -> BatchInput | None:
    """Return the first integers that are looked up in an embedding, unless they are positions."""
    lookups = (BatchInput(call, call.parts[0]) for call in calls if looks_up_ids(call.parts))
    return next((each for each in lookups if not _counts_from_start(each.part)), None)


def read_batch(given: BatchInput) -> Batch | None:
    """Return None if the dump does not have the ids."""
    if (ids := integers_of(given.part)) is None:
        return None
    ids, within = np.atleast_2d(ids), given.call.within
    around = list(_enclosing(given.call))
    if within.root and Stream.MAIN not in within.grids:  # beside a decoder, the model's mask is the encoder's
        around.append(within.root)
    outer = [part for call in around for part in call.tensors(Role.INPUT)]
    is_real, has_past = np.ones(ids.shape, bool), False
    for part in outer[::-1]:
        fits = len(part.shape) == 2 and part.shape[0] == len(ids) and part.shape[1] >= ids.shape[1]
        if fits and part.name in _PADDING_MARKS and (mask := integers_of(part)) is not None:
            is_real, has_past = (mask[:, -ids.shape[1] :] != 0) != _PADDING_MARKS[part.name], mask.shape != ids.shape
    inner = (part for call in within.forward for part in call.tensors(Role.INPUT))
    others = {part.content: part for part in (*outer, *inner) if part.is_index and part.content != given.part.content}
    positions = (_as_positions(part, is_real) for part in others.values())
    return Batch(ids, is_real, next((found for found in positions if found is not None), None), has_past)


def _enclosing(call: ModuleCall) -> Iterator[ModuleCall]:
    """Yield the modules around a call, from the innermost, without the model itself."""
    seen = {call}  # a damaged dump may hold a cycle
    while call.parent and call.parent not in seen and call.parent.path != ROOT:
        seen.add(call := call.parent)
        yield call


def _is_within(call: ModuleCall, name: str) -> bool:
    """Say whether it runs in a module of this name. A shared embedding has its path elsewhere."""
    return any(name in each.path.split(".") for each in list(_enclosing(call))[-2:] or [call])


def _counts_from_start(part: Part) -> bool:
    """Say whether these are positions, with which a vision tower looks up its own embedding."""
    values = integers_of(part) if part.shape[-1] > 2 else None
    return values is not None and bool((values == np.arange(part.shape[-1])).all()) and values.size == part.shape[-1]


def _as_positions(part: Part, is_real: Array) -> Array | None:
    """Return the tensor for each place of the batch, if its name or its values say that it holds positions."""
    if part.shape not in (is_real.shape, is_real.shape[1:], (1, is_real.shape[1])):
        return None
    if (values := integers_of(part)) is None:
        return None
    values = np.broadcast_to(values, is_real.shape)
    steps = np.diff(values)[is_real[:, 1:] & is_real[:, :-1]]
    return values if "position" in part.name or (len(steps) > 1 and (steps == 1).mean() > 0.5) else None
