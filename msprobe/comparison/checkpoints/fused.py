"""Cutting a fused weight into the parts that the other side stores apart: projections, and stacked experts."""

import math
import re
from contextlib import suppress
from itertools import accumulate

import numpy as np

from msprobe.comparison.checkpoints.names import Spelling, by_unique_spelling
from msprobe.comparison.checkpoints.pairs import SIDES, Named, WeightPairs
from msprobe.core.errors import TensorFileError
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.formats.checkpoints.contents import Heads, Weight
from msprobe.formats.checkpoints.pieces import JoinedTensor, concatenated

# This has a group of rows for each key head: its queries, then its keys, then its values.
_GROUPED_BY_HEAD = re.compile(r"\blinear_qkv\.\w+$")
_GROUPED_IN_SOME_MODELS = re.compile(r"\bquery_key_value\.\w+$")  # as in GPT-NeoX, and not in ChatGLM
_STACKED_EXPERTS = re.compile(r"(.*\bexperts)\.(gate_up_proj|down_proj)")
_MAX_GROUPS = 256
_MAX_EXPERTS = 4096


def unstack_experts(pairs: WeightPairs) -> None:
    """Give each expert its own weight, where only one side keeps all of them in one, as Transformers 5 does."""
    for side, names in enumerate(pairs.alone):
        if any(map(_STACKED_EXPERTS.fullmatch, pairs.checkpoints[1 - side].weights)):
            continue
        for name, stack in list(names.items()):
            match, shape = _STACKED_EXPERTS.fullmatch(name), stack.tensor.shape
            if match and len(shape) == 3 and shape[0] <= _MAX_EXPERTS:
                del names[name]
                for number, tensor in enumerate(stack.tensor.unstacked()):
                    own = f"{match[1]}.{number}.{match[2]}.weight"
                    names[own] = Named(own, Weight(tensor))


def pair_fused_with_parts(pairs: WeightPairs, spelling: Spelling) -> None:
    for side in (0, 1):
        others = by_unique_spelling(pairs.alone[1 - side], 1 - side, spelling.usual)
        for usual, name in by_unique_spelling(pairs.alone[side], side, spelling.usual).items():
            around, module, parameter = _split_name(usual)
            labels = spelling.names.fused.get(module, ())
            names = [others.get(f"{around}{label}.{parameter}", "") for label in labels]
            parts = [pairs.alone[1 - side].get(each) for each in names]
            if any(parts):
                _pair_with_parts(pairs, side, pairs.alone[side][name], dict(zip(labels, parts, strict=True)))


def split_if_ordered_differently(pairs: WeightPairs, spelling: Spelling) -> None:
    """Cut both sides' fused attention projections if only one of them is grouped by head, as Megatron's is."""
    heads, labels = _known_heads(pairs, 0), spelling.names.fused["qkv_proj"]
    pending, pairs.paired = pairs.paired, []
    for pair in pending:
        are_grouped = [bool(_GROUPED_BY_HEAD.search(each.name)) and not each.fused_name for each in pair]
        is_fused = all(_split_name(spelling.usual(side, pair[side].name))[1] == "qkv_proj" for side in (0, 1))
        shape = pair[0].tensor.shape
        fits = heads and shape and shape == pair[1].tensor.shape and shape[0] % (heads.queries + 2 * heads.keys) == 0
        if not (heads and fits and is_fused and len(labels) == 3) or are_grouped[0] == are_grouped[1]:
            pairs.paired.append(pair)
            continue
        head = shape[0] // (heads.queries + 2 * heads.keys)
        sizes = dict(zip(labels, (heads.queries * head, heads.keys * head, heads.keys * head), strict=True))
        parts = (_cut(pair[side], sizes, heads.keys if are_grouped[side] else 1) for side in (0, 1))
        pairs.paired += map(list, zip(*parts, strict=True))


def _pair_with_parts(pairs: WeightPairs, side: int, fused: Named, parts: dict[str, Named | None]) -> None:
    """Pair each part. If the other side lacks one, that part of the fused weight stays alone."""
    present = [part for part in parts.values() if part]
    if not (fused.tensor.shape and all(part.tensor.shape for part in present)):
        return
    rest, absent = fused.tensor.shape[0] - sum(_rows(part, fused) for part in present), len(parts) - len(present)
    if len(present) == 1 and not rest:  # an MLP without a gate
        pairs.add(side, pairs.alone[side].pop(fused.name), pairs.alone[1 - side].pop(present[0].name))
        return
    del pairs.alone[side][fused.name]
    for part in present:
        del pairs.alone[1 - side][part.name]
    if (rest <= 0 or rest % absent) if absent else rest:
        # The sizes do not add up, so the parts together are the partner, and their shape is the finding.
        with suppress(TensorFileError):
            joined = concatenated([part.tensor for part in present])
            present = [Named(" + ".join(part.name for part in present), Weight(joined))]
        pairs.add(side, fused, present[0])
        return
    sizes = {label: _rows(part, fused) if part else rest // absent for label, part in parts.items()}
    groups = _count_groups(pairs, side, fused, sizes, parts)
    for own, other in zip(_cut(fused, sizes, groups), parts.values(), strict=True):
        if other:
            pairs.add(side, own, other._replace(fused_name=fused.name))
        else:
            pairs.alone[side][own.name] = own


def _rows(part: Named, fused: Named) -> int:
    """Return the rows that a part has in the fused weight, also if the part was transposed by mistake."""
    shape, width = part.tensor.shape, fused.tensor.shape[1:]
    return shape[-1] if shape[1:] != width and shape[:-1] == width else shape[0]


def _count_groups(
    pairs: WeightPairs, side: int, fused: Named, sizes: dict[str, int], parts: dict[str, Named | None]
) -> int:
    """Return the number of groups of rows. Where nothing states it, it is that with which the values agree best."""
    common, heads = math.gcd(*sizes.values()), _known_heads(pairs, side)
    is_grouped = _GROUPED_BY_HEAD.search(fused.name)
    if is_grouped and heads and common % heads.keys == 0:
        return heads.keys
    if not (is_grouped or _GROUPED_IN_SOME_MODELS.search(fused.name)):
        return 1

    def distance(groups: int) -> float:
        cuts = zip(_cut(fused, sizes, groups), parts.values(), strict=True)
        rows = [(_first_row(own.tensor), _first_row(other.tensor)) for own, other in cuts if other]
        return sum(float(np.sum((own - other) ** 2)) for own, other in rows if own.shape == other.shape)

    pairs.notes.append(f"nothing states how the {SIDES[side]} orders queries, keys and values, so its rows showed it")
    candidates = [groups for groups in range(1, min(common, _MAX_GROUPS) + 1) if common % groups == 0]
    try:
        with np.errstate(all="ignore"):
            return min(candidates, key=distance, default=1)
    except (TensorFileError, OSError):  # it is reported when the weight is measured
        return 1


def _cut(fused: Named, sizes: dict[str, int], groups: int) -> list[Named]:
    """Return the parts of a weight whose rows come in groups, each of which has its share of every part in turn."""
    stride = sum(sizes.values()) // groups
    starts = accumulate((size // groups for size in sizes.values()), initial=0)
    parts = []
    for (label, size), start in zip(sizes.items(), starts, strict=False):
        firsts = (start + group * stride for group in range(groups))
        shares = [fused.tensor.rows(first, first + size // groups) for first in firsts]
        parts.append(Named(f"{fused.name}[{label}]", fused.weight._replace(tensor=concatenated(shares)), fused.name))
    return parts


def _known_heads(pairs: WeightPairs, side: int) -> Heads | None:
    return pairs.checkpoints[side].heads or pairs.checkpoints[1 - side].heads


def _first_row(tensor: JoinedTensor) -> Array:
    return tensor.rows(0, 1)().read().astype(np.float64)


def _split_name(name: str) -> tuple[str, str, str]:
    """Split `layers.0.qkv_proj.weight` into `layers.0.`, `qkv_proj` and `weight`."""
    path, _, parameter = name.rpartition(".")
    around, dot, module = path.rpartition(".")
    return around + dot, module, parameter
