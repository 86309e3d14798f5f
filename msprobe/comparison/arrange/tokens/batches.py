"""The token ids, positions and padding of one pass, as its records show them."""

from typing import NamedTuple

import numpy as np

from msprobe.comparison.arrange.rank_runs import ROOT, Part, Pass
from msprobe.comparison.arrange.shards.piece_sums import integers_of
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.dump.model import Role, dtype_of

# The arguments that mark padding, and the value that they have there.
_PADDING_MARKS = {"attention_mask": 0, "src_key_padding_mask": 1, "key_padding_mask": 1}


class Batch(NamedTuple):
    """Arrays of sequences x tokens."""

    ids: Array
    is_real: Array  # False for padding
    positions: Array | None = None
    has_past: bool = False  # its mask covers earlier tokens too


def token_ids_of(within: Pass) -> Part | None:
    """Return the integers that the pass looks up in its first embedding, unless they are positions."""
    for call in within.forward:
        has_table = any(len(part.shape) == 2 for part in call.tensors(Role.PARAMETER))
        inputs = call.tensors(Role.INPUT)[:1]
        if has_table and inputs and _is_index(inputs[0]) and not _counts_from_start(inputs[0]):
            return inputs[0]
    return None


def model_input_of(within: Pass) -> Part | None:
    """Return the first tensor that the model, or else one of its modules, is given."""
    calls = [*filter(None, [within.root]), *within.forward]
    inputs = (part for call in calls for part in call.tensors(Role.INPUT) if part.shape and not part.is_mask)
    return next(inputs, None)


def read_batch(within: Pass, ids_part: Part) -> Batch | None:
    """Return None if the dump does not have the ids."""
    if (ids := integers_of(ids_part)) is None:
        return None
    ids = np.atleast_2d(ids)
    is_real, has_past = np.ones(ids.shape, bool), False
    given = [part for call in within.forward if call.path == ROOT for part in call.tensors(Role.INPUT)]
    for part in given:
        fits = len(part.shape) == 2 and part.shape[0] == len(ids) and part.shape[1] >= ids.shape[1]
        if fits and part.name in _PADDING_MARKS and (mask := integers_of(part)) is not None:
            is_real, has_past = (mask[:, -ids.shape[1] :] != 0) != _PADDING_MARKS[part.name], mask.shape != ids.shape
    inner = (part for call in within.forward for part in call.tensors(Role.INPUT))
    others = {part.content: part for part in (*given, *inner) if _is_index(part) and part.content != ids_part.content}
    positions = (_as_positions(part, is_real) for part in others.values())
    return Batch(ids, is_real, next((found for found in positions if found is not None), None), has_past)


def _is_index(part: Part) -> bool:
    return dtype_of(part.tensor).kind == "int" and len(part.shape) in (1, 2) and not part.is_mask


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
