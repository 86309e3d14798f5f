"""Pairing where copies and casts come on one side only, as when bfloat16 is compared with float32."""

from collections.abc import Hashable

from msprobe.comparison.alignment.sequences import AnchorKey, Match, line_up, longest_chain, unmatched_ranges
from msprobe.comparison.alignment.similarity import ALIKE, CallFeatures, statistics_gap
from msprobe.dump.model import Call, Phase, Tensor, dtype_of
from msprobe.operators.copies import is_copy


def differ_only_in_copies(target: list[Call], bench: list[Call]) -> bool:
    """Say whether calls of one name are the same call, and each of the others is a copy or a cast.

    A cast that copies nothing has no record and still uses up its number, so the later numbers agree.
    """
    forwards = [[call for call in calls if call.phase is Phase.FORWARD] for calls in (target, bench)]
    shared = {call.name for call in forwards[0]} & {call.name for call in forwards[1]}
    own, others = ([c for c in calls if c.name in shared or not is_copy(c.operator)] for calls in forwards)
    return bool(own) and len(own) == len(others) and all(map(_are_same_call, own, others))


def pair_copies(left: list[CallFeatures], right: list[CallFeatures], matches: list[Match]) -> list[Match]:
    """Pair the copies and casts that stand between the same two pairs of other calls, and do the same there."""
    found: list[Match] = []
    for stretches in unmatched_ranges(longest_chain(matches), len(left), len(right)):
        own = [i for i in stretches[0] if is_copy(left[i].call.operator)]
        others = [j for j in stretches[1] if is_copy(right[j].call.operator)]
        if not (own and others):
            continue
        target_copies, bench_copies = [left[i] for i in own], [right[j] for j in others]
        has_only_copies = (len(own), len(others)) == tuple(map(len, stretches))
        if has_only_copies and list(map(_copy_kind, target_copies)) == list(map(_copy_kind, bench_copies)):
            found += zip(own, others, strict=True)  # whatever their values and shapes are
        else:
            pairs = line_up(target_copies, bench_copies, _copy_key, [AnchorKey(_copy_key)], _score_copies)
            found += [(own[a], others[b]) for a, b in pairs if _score_copies(target_copies[a], bench_copies[b])]
    return found


def _are_same_call(target: Call, bench: Call) -> bool:
    if target.name != bench.name or target.parent != bench.parent:
        return False
    if is_copy(target.operator) and _cast_direction(_tensors(target)) * _cast_direction(_tensors(bench)) < 0:
        return False
    # A module is known by its path. Its arguments may differ in form, as masks do.
    return target.is_module or [t.shape for t in _tensors(target)] == [t.shape for t in _tensors(bench)]


def _tensors(call: Call) -> list[Tensor]:
    return [value.content for value in call.values if type(value.content) is Tensor]


def _cast_direction(tensors: list[Tensor]) -> int:
    """Return 1 for a cast to a finer dtype, -1 for one to a coarser, and 0 for a plain copy."""
    if not tensors:
        return 0
    given, result = dtype_of(tensors[0]).epsilon, dtype_of(tensors[-1]).epsilon
    return (result < given) - (result > given)


def _copy_kind(copy: CallFeatures) -> Hashable:
    return copy.operator, _cast_direction([*copy.inputs[:1], *copy.outputs[:1]])


def _copy_key(copy: CallFeatures) -> Hashable:
    return _copy_kind(copy), copy.scope, copy.shapes


def _score_copies(target: CallFeatures, bench: CallFeatures) -> float:
    """Score two copies by their inputs alone, so that a cast with a wrong result keeps its partner."""
    if _copy_key(target) != _copy_key(bench):
        return 0.0
    distance = statistics_gap(target.inputs[0], bench.inputs[0]) if target.inputs and bench.inputs else 0.0
    return 2 - distance if distance <= ALIKE else 0.0
