"""Giving each call of the target its partner on the bench."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msprobe.comparison.alignment.forwards import pair_forwards
from msprobe.comparison.alignment.listed_rows import ListedRows
from msprobe.comparison.alignment.namesakes import pair_kernels, pair_loose_tensors
from msprobe.comparison.alignment.naming import Naming
from msprobe.comparison.alignment.recomputation import find_recomputed
from msprobe.comparison.alignment.renaming import Usage, find_renamings
from msprobe.comparison.alignment.slots import describe_absent_slots, slots_by_content, slots_by_rule
from msprobe.comparison.alignment.values import SWAPPED_GRADIENTS, SWAPPED_INPUTS, has_swapped_operands, pair_values
from msprobe.comparison.results import CallPair
from msprobe.config.mappings import Matching
from msprobe.dump.model import Call, Dump, Format, Phase
from msprobe.dump.reader import attach_parents

Partners = dict[str, Call]  # by the name of the target's call


@dataclass(slots=True)
class Alignment:
    pairs: list[CallPair]  # one for each call of the target, in its order
    notes: list[str] = field(default_factory=list)
    lent: set[int] = field(default_factory=set)  # the `id` of each value of the bench that a data mapping paired


def align(target: Dump, bench: Dump, matching: Matching, usage: Usage) -> Alignment:
    """By name where the two sides made the same calls, and otherwise as a diff would.

    `usage` learns which entries of the user's mappings were of use.
    """
    notes = []
    renamings = find_renamings(target.calls, bench.calls, matching, usage)
    namings = Naming(renamings), Naming({})
    listed = ListedRows(target.calls, bench.calls, matching.rows, usage)
    if target.format is Format.GRAPH:
        partners = pair_kernels(*_unlisted(target.calls, bench.calls, listed.partners))
    elif target.format is Format.LOOSE and _is_one_tensor(target) and _is_one_tensor(bench):
        partners = {target.calls[0].name: bench.calls[0]}  # named outright, so they pair whatever they are called
    elif target.format is Format.LOOSE:
        partners = pair_loose_tensors(*_unlisted(target.calls, bench.calls, listed.partners), matching, usage)
    elif [call.name for call in target.calls] == [call.name for call in bench.calls] and not (
        renamings or listed.partners
    ):
        partners = {call.name: call for call in bench.calls}
    else:
        attach_parents(bench)
        partners = _find_partners(target.calls, bench.calls, namings, listed.partners, matching.fuzzy)
        if renamed := sum(name != partner.name for name, partner in partners.items()):
            notes.append(
                f"the two sides made different calls, so they were aligned by operator, module and shapes: "
                f"{renamed:,} pair with a call of another name"
            )
    partners.update(listed.partners)
    pairs = _pair_all_values(target, bench, partners, matching, namings)
    notes += describe_absent_slots(pairs, matching)
    return Alignment(pairs, notes, listed.enforce(pairs))


def _pair_all_values(
    target: Dump, bench: Dump, partners: Partners, matching: Matching, namings: tuple[Naming, Naming]
) -> list[CallPair]:
    pairs = []
    across_frameworks = target.framework != bench.framework
    swapped: set[tuple[str, int]] = set()
    for call in target.calls:
        partner = partners.get(call.name)
        slots: Mapping[str, str | None] | None = None
        if partner is None:
            pass
        elif matching.apis and (rule := matching.apis.get(call.operator)) and rule.bench == partner.operator:
            slots = slots_by_rule(call, partner, rule)
        elif across_frameworks or (
            call.operator != partner.operator and _have_other_signatures(call, partner, namings)
        ):
            slots = slots_by_content(call, partner)
        elif call.phase is Phase.FORWARD and has_swapped_operands(call, partner):
            slots = SWAPPED_INPUTS
            swapped.add((call.operator, call.number))
        elif swapped and call.phase is Phase.BACKWARD and (call.operator, call.number) in swapped:
            slots = SWAPPED_GRADIENTS
        pairs.append(pair_values(call, partner, slots))
    return pairs


def _have_other_signatures(target: Call, bench: Call, namings: tuple[Naming, Naming]) -> bool:
    if target.is_module or target.phase is Phase.SAVED:
        return False
    is_kernel = any(call.operator.startswith(("Aten.", "Primitive.")) for call in (target, bench))
    return is_kernel or namings[0].meaning(target.operator) != namings[1].meaning(bench.operator)


def _is_one_tensor(dump: Dump) -> bool:
    return len(dump.calls) == 1 and dump.path.is_file()


def _unlisted(target: list[Call], bench: list[Call], listed: Partners) -> tuple[list[Call], list[Call]]:
    taken = {call.name for call in listed.values()}
    return [call for call in target if call.name not in listed], [call for call in bench if call.name not in taken]


def _find_partners(
    target: list[Call], bench: list[Call], namings: tuple[Naming, Naming], listed: Partners, fuzzy: bool
) -> Partners:
    target_repeats, bench_repeats = find_recomputed(target), find_recomputed(bench)
    free_target, free_bench = _unlisted(target, bench, listed)
    first_runs = (
        [call for call in calls if call.phase is Phase.FORWARD and call.name not in repeats]
        for calls, repeats in ((free_target, target_repeats), (free_bench, bench_repeats))
    )
    partners = {t.name: b for t, b in pair_forwards(next(first_runs), next(first_runs), namings, fuzzy)} | listed
    rename = namings[0].renamed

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
    rest = {(call.operator, call.number, call.phase): call for call in free_bench if call.phase is not Phase.FORWARD}
    for call in free_target:
        if call.phase is Phase.FORWARD:
            continue
        forward = forwards.get((call.operator, call.number)) if call.phase is Phase.BACKWARD else None
        if forward is None:
            operators = (modules.get(call.operator), rename(call.operator), call.operator)
            places = [(operator or "", call.number) for operator in operators]
        elif partner := partners.get(forward.name):
            first_run = bench_repeats.get(partner.name, partner)
            places = [(run.operator, run.number) for run in (partner, *runs.get(first_run.name, ()))]
        else:
            # The bench may have recorded only its backward pass.
            places = [] if runs else [(rename(call.operator), call.number)]
        if place := next((place for place in places if (*place, call.phase) in rest), None):
            partners[call.name] = rest.pop((*place, call.phase))
    return partners
