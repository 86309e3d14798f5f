"""Giving each call of the target its partner on the bench."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msprobe.comparison.alignment.forwards import pair_forwards
from msprobe.comparison.alignment.recomputation import find_recomputed
from msprobe.comparison.alignment.values import SWAPPED_GRADIENTS, SWAPPED_INPUTS, has_swapped_operands, pair_values
from msprobe.comparison.results import CallPair
from msprobe.dump.model import Call, Dump, Phase
from msprobe.dump.reader import attach_parents

Partners = dict[str, Call]  # by the name of the target's call


@dataclass(slots=True)
class Alignment:
    pairs: list[CallPair]  # one for each call of the target, in its order
    notes: list[str] = field(default_factory=list)


def align(target: Dump, bench: Dump, rename: Callable[[str], str] = str, fuzzy: bool = False) -> Alignment:
    """By name where the two sides made the same calls, and otherwise as a diff would."""
    notes = []
    if [call.name for call in target.calls] == [call.name for call in bench.calls] and rename is str:
        partners = {call.name: call for call in bench.calls}
    else:
        attach_parents(bench)
        partners = _find_partners(target.calls, bench.calls, rename, fuzzy)
        if renamed := sum(name != partner.name for name, partner in partners.items()):
            notes.append(
                f"the two sides made different calls, so they were aligned by operator, module and shapes: "
                f"{renamed:,} pair with a call of another name"
            )

    pairs = []
    swapped: set[tuple[str, int]] = set()
    for call in target.calls:
        partner, slots = partners.get(call.name), None
        if partner and call.phase is Phase.FORWARD and has_swapped_operands(call, partner):
            slots = SWAPPED_INPUTS
            swapped.add((call.operator, call.number))
        elif swapped and call.phase is Phase.BACKWARD and (call.operator, call.number) in swapped:
            slots = SWAPPED_GRADIENTS
        pairs.append(pair_values(call, partner, slots))
    return Alignment(pairs, notes)


def _find_partners(target: list[Call], bench: list[Call], rename: Callable[[str], str], fuzzy: bool) -> Partners:
    target_repeats, bench_repeats = find_recomputed(target), find_recomputed(bench)
    first_runs = (
        [call for call in calls if call.phase is Phase.FORWARD and call.name not in repeats]
        for calls, repeats in ((target, target_repeats), (bench, bench_repeats))
    )
    partners = {t.name: b for t, b in pair_forwards(next(first_runs), next(first_runs), rename, fuzzy)}

    # Each first run of the bench with its recomputations, any of which may be the one that has a backward.
    runs = {call.name: [call] for call in bench if call.phase is Phase.FORWARD}
    for call in bench:
        if call.name in bench_repeats:
            runs[bench_repeats[call.name].name].append(call)
    spare = {name: calls[1:] for name, calls in runs.items() if len(calls) > 1}
    for name, original in target_repeats.items():
        if partner := partners.get(original.name):
            partners[name] = spare[partner.name].pop(0) if spare.get(partner.name) else partner

    forwards = {(call.operator, call.number): call for call in target if call.phase is Phase.FORWARD}
    modules = {call.operator: partners[call.name].operator for call in forwards.values() if call.name in partners}
    rest = {(call.operator, call.number, call.phase): call for call in bench if call.phase is not Phase.FORWARD}
    for call in target:
        if call.phase is Phase.FORWARD:
            continue
        forward = forwards.get((call.operator, call.number)) if call.phase is Phase.BACKWARD else None
        if forward is None:
            operators = (modules.get(call.operator), rename(call.operator), call.operator)
            places = [(operator or "", call.number) for operator in operators]
        elif partner := partners.get(forward.name):
            first_run = bench_repeats.get(partner.name, partner)
            places = [(run.operator, run.number) for run in (partner, *runs[first_run.name])]
        else:
            # The bench may have recorded only its backward pass.
            places = [] if runs else [(rename(call.operator), call.number)]
        if place := next((place for place in places if (*place, call.phase) in rest), None):
            partners[call.name] = rest.pop((*place, call.phase))
    return partners
