"""Lining up the two sides' forward calls where their names cannot be trusted."""

from collections.abc import Hashable, Iterator, Mapping

from msprobe.comparison.alignment import similarity
from msprobe.comparison.alignment.one_sided_copies import pair_copies
from msprobe.comparison.alignment.renaming import module_path
from msprobe.comparison.alignment.sequences import AnchorKey, Match, line_up, pair_by_key, unmatched_ranges
from msprobe.comparison.alignment.similarity import ALIKE, CallFeatures, inputs_gap, largest_gap, outputs_gap
from msprobe.comparison.alignment.wiring import drop_pairs_with_other_inputs
from msprobe.dump.model import Call
from msprobe.dump.names import parse_call_name
from msprobe.operators.copies import is_copy
from msprobe.operators.table import common_name

_ANCHOR_KEYS = (
    AnchorKey(similarity.place_key),
    AnchorKey(similarity.form_key),
    AnchorKey(similarity.values_key, min_share=0.05),
    AnchorKey(lambda call: (call.operator, call.scope)),
)
_MAX_FORMULA_CALLS = 32
_AGREEING_CALLS = 3  # so many pairs in a row must agree after two different formulas


def pair_forwards(
    target: list[Call], bench: list[Call], renamings: Mapping[str, str], fuzzy: bool, has_edges: bool
) -> list[tuple[Call, Call]]:
    """Pair the calls that compute first, and then the copies and casts between them, which could mislead."""
    paths = _module_paths(target, renamings) & _module_paths(bench, {})
    left, right = _features(target, renamings, paths), _features(bench, {}, paths)
    own = [i for i, call in enumerate(target) if not is_copy(call.operator)]
    others = [j for j, call in enumerate(bench) if not is_copy(call.operator)]
    matches = [
        (own[a], others[b]) for a, b in _pair_non_copies([left[i] for i in own], [right[j] for j in others], fuzzy)
    ]
    if has_edges and len(matches) < max(len(own), len(others)):
        matches = drop_pairs_with_other_inputs(left, right, matches)
    matches += pair_copies(left, right, matches)
    if renamings:  # the rest of the calls that the user's mappings name pair too, however unlike a fault has made them
        operators = [renamings.get(call.operator) for call in target], [call.operator for call in bench]
        matches += pair_by_key(*operators, lambda operator: operator, matches)
    return [(target[i], bench[j]) for i, j in matches]


def _pair_non_copies(left: list[CallFeatures], right: list[CallFeatures], fuzzy: bool) -> list[Match]:
    matches = line_up(left, right, similarity.form_key, _ANCHOR_KEYS, similarity.make_scorer(by_name=not fuzzy))
    matches = sorted([*matches, *_pair_despite_shapes(left, right, matches)])
    matches = _drop_pairs_in_other_formulas(left, right, matches)
    return sorted([*matches, *_pair_reordered(left, right, matches)])


def _module_paths(calls: list[Call], renamings: Mapping[str, str]) -> set[str | None]:
    return {module_path(renamings.get(operator, operator)) for operator in {call.operator for call in calls}} - {None}


def _features(calls: list[Call], renamings: Mapping[str, str], shared_paths: set[str | None]) -> list[CallFeatures]:
    def identity(operator: str) -> Hashable:
        renamed = renamings.get(operator, operator)
        path = module_path(renamed)
        return (path,) if path in shared_paths else (path is not None, common_name(renamed))

    def scope(parent: str | None) -> Hashable:
        operator = parse_call_name(parent)[0] if parent else ""
        path = module_path(renamings.get(operator, operator))
        return path if path in shared_paths else None

    identities = {operator: identity(operator) for operator in {call.operator for call in calls}}
    scopes = {parent: scope(parent) for parent in {call.parent for call in calls}}
    # A module's own path says where it is. Its caller may differ: a wrapper that only one side has.
    return [
        similarity.extract_features(c, identities[c.operator], None if c.is_module else scopes[c.parent]) for c in calls
    ]


def _pair_despite_shapes(left: list[CallFeatures], right: list[CallFeatures], matches: list[Match]) -> Iterator[Match]:
    """Pair the same operators between the same neighbours, whatever their shapes."""
    for own, others in unmatched_ranges(matches, len(left), len(right)):
        if own and [left[i].operator for i in own] == [right[j].operator for j in others]:
            yield from zip(own, others, strict=True)


def _drop_pairs_in_other_formulas(
    left: list[CallFeatures], right: list[CallFeatures], matches: list[Match]
) -> list[Match]:
    """Drop pairs where two formulas share an operator but not its values, as with a scale before or after a matmul.

    They are dropped only if the two sides differ there and then agree again. A fault's error would have stayed.
    """
    has_gap_before = [bool(own or others) for own, others in unmatched_ranges(matches, len(left), len(right))]

    def differs(index: int) -> bool:
        return largest_gap(left[matches[index][0]], right[matches[index][1]]) > ALIKE

    dropped: set[int] = set()
    for start, (i, j) in enumerate(matches):
        is_near_a_gap = any(has_gap_before[max(start - 1, 0) : start + 2])
        if not is_near_a_gap or start in dropped or inputs_gap(left[i], right[j]) <= ALIKE:
            continue
        if outputs_gap(left[i], right[j]) <= ALIKE:  # the input that differs is a small one, such as a bias near zero
            continue
        if any(differs(index) and index not in dropped for index in range(max(start - 2, 0), start)):
            continue
        limit = min(start + _MAX_FORMULA_CALLS, len(matches))
        end = next((index for index in range(start, limit) if not differs(index)), None)
        if end is not None and not any(map(differs, range(end, min(end + _AGREEING_CALLS, len(matches))))):
            dropped.update(index for index in range(start, end) if not left[matches[index][0]].call.is_module)
    return [match for index, match in enumerate(matches) if index not in dropped]


def _pair_reordered(left: list[CallFeatures], right: list[CallFeatures], matches: list[Match]) -> list[Match]:
    """Pair the calls that both sides make in a different order, such as the key before the query."""
    found: list[Match] = []
    for key in (similarity.place_key, similarity.values_key, lambda call: (call.call.name, call.shapes)):
        for i, j in pair_by_key(left, right, key, [*matches, *found]):
            if left[i].call.is_module or largest_gap(left[i], right[j]) <= ALIKE:
                found.append((i, j))
    return found
