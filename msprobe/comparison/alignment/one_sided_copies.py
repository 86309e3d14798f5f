"""Pairing where copies and casts come on one side only, as when bfloat16 is compared with float32."""

from collections.abc import Hashable

from msprobe.comparison.alignment.likeness import ALIKE, Profile, gap
from msprobe.comparison.alignment.sequences import Clue, Match, gaps, line_up, longest_chain
from msprobe.dump.model import Call, Phase, Tensor, dtype_of
from msprobe.operators.copies import is_copy


def differ_only_in_copies(target: list[Call], bench: list[Call]) -> bool:
    """Say whether calls of one name are the same call, and each of the others is a copy or a cast.

    A cast that copies nothing has no record and still uses up its number, so the later numbers agree.
    """
    forwards = [[call for call in calls if call.phase is Phase.FORWARD] for calls in (target, bench)]
    shared = {call.name for call in forwards[0]} & {call.name for call in forwards[1]}
    own, others = ([c for c in calls if c.name in shared or not is_copy(c.operator)] for calls in forwards)
    return bool(own) and len(own) == len(others) and all(map(_are_one_call, own, others))


def pair_copies(left: list[Profile], right: list[Profile], matches: list[Match]) -> list[Match]:
    """Pair the copies and casts that stand between the same two pairs of other calls, and do the same there."""
    found: list[Match] = []
    for stretches in gaps(longest_chain(matches), len(left), len(right)):
        own = [i for i in stretches[0] if is_copy(left[i].call.operator)]
        others = [j for j in stretches[1] if is_copy(right[j].call.operator)]
        if not (own and others):
            continue
        ours, theirs = [left[i] for i in own], [right[j] for j in others]
        is_undisturbed = (len(own), len(others)) == tuple(map(len, stretches))
        if is_undisturbed and list(map(_effect, ours)) == list(map(_effect, theirs)):
            found += zip(own, others, strict=True)  # whatever their values and shapes are
        else:
            pairs = line_up(ours, theirs, _form, [Clue(_form)], _score)
            found += [(own[a], others[b]) for a, b in pairs if _score(ours[a], theirs[b])]
    return found


def _are_one_call(target: Call, bench: Call) -> bool:
    if target.name != bench.name or target.parent != bench.parent:
        return False
    if is_copy(target.operator) and _direction(_tensors(target)) * _direction(_tensors(bench)) < 0:
        return False
    # A module is known by its path. Its arguments may differ in form, as masks do.
    return target.is_module or [t.shape for t in _tensors(target)] == [t.shape for t in _tensors(bench)]


def _tensors(call: Call) -> list[Tensor]:
    return [value.content for value in call.values if type(value.content) is Tensor]


def _direction(tensors: list[Tensor]) -> int:
    """Return 1 for a cast to a finer dtype, -1 for one to a coarser, and 0 for a plain copy."""
    if not tensors:
        return 0
    given, result = dtype_of(tensors[0]).epsilon, dtype_of(tensors[-1]).epsilon
    return (result < given) - (result > given)


def _effect(copy: Profile) -> Hashable:
    return copy.operator, _direction([*copy.inputs[:1], *copy.outputs[:1]])


def _form(copy: Profile) -> Hashable:
    return _effect(copy), copy.scope, copy.shapes


def _score(target: Profile, bench: Profile) -> float:
    """Only the inputs count, so that a cast with a wrong result keeps its partner."""
    if _form(target) != _form(bench):
        return 0.0
    distance = gap(target.inputs[0], bench.inputs[0]) if target.inputs and bench.inputs else 0.0
    return 2 - distance if distance <= ALIKE else 0.0
