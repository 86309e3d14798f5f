"""Lining up the two sides' forward calls where their names cannot be trusted."""

from collections.abc import Hashable, Iterator

from msprobe.comparison.alignment import likeness
from msprobe.comparison.alignment.likeness import ALIKE, Profile, inputs_gap, outputs_gap
from msprobe.comparison.alignment.one_sided_copies import pair_copies
from msprobe.comparison.alignment.renaming import module_path
from msprobe.comparison.alignment.sequences import Clue, Match, equally_frequent, gaps, line_up
from msprobe.comparison.alignment.shared_names import Naming
from msprobe.comparison.alignment.wiring import without_other_parts
from msprobe.dump.model import Call
from msprobe.dump.names import parse_call_name
from msprobe.operators.copies import is_copy

_CLUES = (
    Clue(likeness.place_in_model),
    Clue(likeness.form),
    Clue(likeness.rounded_values, min_share=0.05),
    Clue(lambda call: (call.operator, call.scope)),
)
_MAX_DETOUR = 32  # calls
_REJOINED = 3


def pair_forwards(
    target: list[Call], bench: list[Call], namings: tuple[Naming, Naming], fuzzy: bool, has_edges: bool
) -> list[tuple[Call, Call]]:
    """Pair the calls that compute, and then the copies and casts between them, which so cannot mislead."""
    paths = _module_paths(target, namings[0]) & _module_paths(bench, namings[1])
    left, right = _profiles(target, namings[0], paths), _profiles(bench, namings[1], paths)
    own = [i for i, call in enumerate(target) if not is_copy(call.operator)]
    others = [j for j, call in enumerate(bench) if not is_copy(call.operator)]
    matches = [
        (own[a], others[b]) for a, b in _pair_computing([left[i] for i in own], [right[j] for j in others], fuzzy)
    ]
    if has_edges and len(matches) < max(len(own), len(others)):
        matches = without_other_parts(left, right, matches)
    matches += pair_copies(left, right, matches)
    matches += _mapped(left, right, matches, namings[0])
    return [(target[i], bench[j]) for i, j in matches]


def _pair_computing(left: list[Profile], right: list[Profile], fuzzy: bool) -> list[Match]:
    matches = line_up(left, right, likeness.form, _CLUES, likeness.scorer(by_name=not fuzzy))
    matches = sorted([*matches, *_same_but_for_shapes(left, right, matches)])
    matches = _without_detours(left, right, matches)
    return sorted([*matches, *_moved(left, right, matches)])


def _module_paths(calls: list[Call], naming: Naming) -> set[str | None]:
    return {module_path(naming.renamed(operator)) for operator in {call.operator for call in calls}} - {None}


def _profiles(calls: list[Call], naming: Naming, shared_paths: set[str | None]) -> list[Profile]:
    def identity(operator: str) -> Hashable:
        path = module_path(naming.renamed(operator))
        return (path,) if path in shared_paths else (path is not None, naming.meaning(operator))

    def scope(parent: str | None) -> Hashable:
        path = module_path(naming.renamed(parse_call_name(parent)[0])) if parent else None
        return path if path in shared_paths else None

    identities = {operator: identity(operator) for operator in {call.operator for call in calls}}
    scopes = {parent: scope(parent) for parent in {call.parent for call in calls}}
    # A module's own path says where it is. Its caller may differ: a wrapper that only one side has.
    return [likeness.profile(c, identities[c.operator], None if c.is_module else scopes[c.parent]) for c in calls]


def _same_but_for_shapes(left: list[Profile], right: list[Profile], matches: list[Match]) -> Iterator[Match]:
    """The same operators between the same neighbours are the same calls, whatever their shapes."""
    for own, others in gaps(matches, len(left), len(right)):
        if own and [left[i].operator for i in own] == [right[j].operator for j in others]:
            yield from zip(own, others, strict=True)


def _without_detours(left: list[Profile], right: list[Profile], matches: list[Match]) -> list[Match]:
    """Two ways to compute one thing may share an operator but not its values: a scale before or after a matmul.

    Such pairs are dropped, if the two sides do part there and then agree again. A fault's error would have stayed.
    """
    parts_before = [bool(own or others) for own, others in gaps(matches, len(left), len(right))]

    def differs(index: int) -> bool:
        target, bench = left[matches[index][0]], right[matches[index][1]]
        return max(inputs_gap(target, bench), outputs_gap(target, bench)) > ALIKE

    dropped: set[int] = set()
    for start, (i, j) in enumerate(matches):
        is_near_a_gap = any(parts_before[max(start - 1, 0) : start + 2])
        if not is_near_a_gap or start in dropped or inputs_gap(left[i], right[j]) <= ALIKE:
            continue
        if outputs_gap(left[i], right[j]) <= ALIKE:  # the input that differs is a small one, such as a bias near zero
            continue
        if any(differs(index) and index not in dropped for index in range(max(start - 2, 0), start)):
            continue
        limit = min(start + _MAX_DETOUR, len(matches))
        end = next((index for index in range(start, limit) if not differs(index)), None)
        if end is not None and not any(map(differs, range(end, min(end + _REJOINED, len(matches))))):
            dropped.update(index for index in range(start, end) if not left[matches[index][0]].call.is_module)
    return [match for index, match in enumerate(matches) if index not in dropped]


def _moved(left: list[Profile], right: list[Profile], matches: list[Match]) -> list[Match]:
    """Calls that both sides make, in another order: the key before the query."""
    found: list[Match] = []
    for key in (likeness.place_in_model, likeness.rounded_values, lambda call: (call.call.name, call.shapes)):
        own = sorted(set(range(len(left))) - {i for i, _ in (*matches, *found)})
        others = sorted(set(range(len(right))) - {j for _, j in (*matches, *found)})
        for a, b in equally_frequent([left[i] for i in own], [right[j] for j in others], key):
            target, bench = left[own[a]], right[others[b]]
            if target.call.is_module or max(inputs_gap(target, bench), outputs_gap(target, bench)) <= ALIKE:
                found.append((own[a], others[b]))
    return found


def _mapped(left: list[Profile], right: list[Profile], matches: list[Match], naming: Naming) -> list[Match]:
    """The user says that these are the same, however unlike they look: a fault must not leave them unpaired."""
    if not naming.renamings:
        return []
    own = sorted(set(range(len(left))) - {i for i, _ in matches})
    others = sorted(set(range(len(right))) - {j for _, j in matches})
    operators = [naming.renamings.get(left[i].call.operator) for i in own], [right[j].call.operator for j in others]
    return [(own[a], others[b]) for a, b in equally_frequent(*operators, lambda operator: operator)]
