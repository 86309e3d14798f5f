"""Giving each call of the target its partner on the bench."""

from collections.abc import Mapping
from dataclasses import dataclass

from msprobe.comparison.alignment.by_name import pair_kernels, pair_loose_tensors
from msprobe.comparison.alignment.equivalents import FusedSlots, are_equivalents
from msprobe.comparison.alignment.forward_calls import pair_forwards
from msprobe.comparison.alignment.listed_rows import ListedRows
from msprobe.comparison.alignment.one_sided_copies import differ_only_in_copies
from msprobe.comparison.alignment.pair_values import has_swapped_operands, pair_values
from msprobe.comparison.alignment.recomputed_calls import link_marked_calls, link_unmarked_calls
from msprobe.comparison.alignment.renaming import Usage, find_renamings, module_path
from msprobe.comparison.alignment.slots import describe_absent_slots, slots_by_content, slots_by_rule
from msprobe.comparison.results import CallPair
from msprobe.config.mappings import Matching
from msprobe.dump.model import OPTIMIZER_PREFIX, Call, Dump, Format, Phase
from msprobe.dump.read.dump_json import attach_parents
from msprobe.operators.copies import is_copy
from msprobe.operators.table import common_name

Partners = dict[str, Call]  # by the name of the target's call


@dataclass(slots=True)
class Alignment:
    pairs: list[CallPair]  # one for each call of the target, in its order
    notes: list[str]
    mapped_bench_ids: set[int]  # the `id` of each value of the bench that a data mapping paired


def align(target: Dump, bench: Dump, matching: Matching, usage: Usage) -> Alignment:
    """Pair by name where the two sides made the same calls, apart from copies and casts, and otherwise as a diff would.

    The entries of the user's mappings that were used are noted in `usage`.
    """
    notes = []
    renamings = find_renamings(target.calls, bench.calls, matching, usage)
    listed = ListedRows(target.calls, bench.calls, matching.rows, usage)
    may_trust_names = not (renamings or listed.partners)
    link_marked_calls(target.calls)
    if target.format is Format.GRAPH:
        partners = pair_kernels(*_without_listed(target.calls, bench.calls, listed.partners))
    elif target.format is Format.LOOSE and all(
        len(dump.calls) == 1 and dump.path.is_file() for dump in (target, bench)
    ):
        partners = {target.calls[0].name: bench.calls[0]}  # named outright, so they pair whatever they are called
    elif target.format is Format.LOOSE:
        partners = pair_loose_tensors(*_without_listed(target.calls, bench.calls, listed.partners), matching, usage)
    elif may_trust_names and [call.name for call in target.calls] == [call.name for call in bench.calls]:
        partners = {call.name: call for call in bench.calls}
    else:
        attach_parents(bench)
        link_marked_calls(bench.calls)
        if may_trust_names and differ_only_in_copies(target.calls, bench.calls):
            partners = _pair_same_names(target.calls, bench.calls)
        else:
            partners = _pair_by_alignment(target, bench, renamings, listed.partners, matching.fuzzy)
            if count := sum(name != call.name and not is_copy(call.operator) for name, call in partners.items()):
                notes.append(
                    "the two sides made different calls, so they were aligned by operator, module and shapes: "
                    f"{count:,} pair with a call of another name"
                )
    partners.update(listed.partners)
    pairs = _pair_all_values(target, bench, partners, matching, renamings)
    notes += describe_absent_slots(pairs, matching)
    return Alignment(pairs, notes, listed.apply(pairs))


def _pair_same_names(target: list[Call], bench: list[Call]) -> Partners:
    """Pair by the parts of the names, since mindstudio-probe 8.x gives the gradients of parameters no number."""
    places = {(call.operator, call.number, call.phase): call for call in bench}
    return {call.name: partner for call in target if (partner := places.get((call.operator, call.number, call.phase)))}


def _pair_all_values(
    target: Dump, bench: Dump, partners: Partners, matching: Matching, renamings: Mapping[str, str]
) -> list[CallPair]:
    pairs = []
    across_frameworks = target.framework != bench.framework
    swapped: set[tuple[str, int]] = set()
    fused = FusedSlots()
    for call in target.calls:
        partner = partners.get(call.name)
        slots: Mapping[str, str | None] | None = None
        if partner is None:
            pass
        elif matching.apis and (rule := matching.apis.get(call.operator)) and rule.bench == partner.operator:
            slots = slots_by_rule(call, partner, rule)
        elif call.operator != partner.operator and not across_frameworks and are_equivalents(call, partner):
            slots = fused.pair(call, partner)
        elif across_frameworks or (
            call.operator != partner.operator and _have_other_signatures(call, partner, renamings)
        ):
            slots = slots_by_content(call, partner)
        elif call.is_forward and has_swapped_operands(call, partner):
            slots = {"input.0": "input.1", "input.1": "input.0"}
            swapped.add((call.operator, call.number))
        elif swapped and call.phase is Phase.BACKWARD and (call.operator, call.number) in swapped:
            slots = {"output.0": "output.1", "output.1": "output.0"}
        pairs.append(pair_values(call, partner, slots))
    return pairs


def _have_other_signatures(target: Call, bench: Call, renamings: Mapping[str, str]) -> bool:
    if target.is_module or target.phase is Phase.SAVED:
        return False
    is_kernel = any(call.operator.startswith(("Aten.", "Primitive.")) for call in (target, bench))
    return is_kernel or common_name(renamings.get(target.operator, target.operator)) != common_name(bench.operator)


def _without_listed(target: list[Call], bench: list[Call], listed: Partners) -> tuple[list[Call], list[Call]]:
    taken = {call.name for call in listed.values()}
    return [call for call in target if call.name not in listed], [call for call in bench if call.name not in taken]


def _pair_by_alignment(
    target: Dump, bench: Dump, renamings: Mapping[str, str], listed: Partners, fuzzy: bool
) -> Partners:
    """Line up the forward calls, and then pair each recomputed and backward call as its forward call is paired."""
    for dump in (target, bench):
        if dump.format_version is None and not any(call.recomputed for call in dump.calls):
            link_unmarked_calls(dump.calls)
    free_target, free_bench = _without_listed(target.calls, bench.calls, listed)
    own, others = ([c for c in calls if c.is_forward and not c.first_run] for calls in (free_target, free_bench))
    has_edges = target.has_edges and bench.has_edges
    partners = {t.name: b for t, b in pair_forwards(own, others, renamings, fuzzy, has_edges)} | listed

    # Each first run of the bench with its recomputations, any of which may be the one that has a backward.
    runs = {call.name: [call] for call in bench.calls if call.is_forward}
    for call in bench.calls:
        if call.first_run:
            runs[call.first_run].append(call)
    spare = {name: calls[1:] for name, calls in runs.items() if len(calls) > 1}
    for call in free_target:
        if call.first_run and (partner := partners.get(call.first_run)):
            partners[call.name] = spare[partner.name].pop(0) if spare.get(partner.name) else partner

    forwards = {(call.operator, call.number): call for call in target.calls if call.is_forward}
    modules = {call.operator: partners[call.name].operator for call in forwards.values() if call.name in partners}
    modules |= {_for_optimizer(own): _for_optimizer(other) for own, other in modules.items() if module_path(own)}
    rest = {(call.operator, call.number, call.phase): call for call in free_bench if not call.is_forward}
    for call in free_target:
        if call.is_forward:
            continue
        renamed = renamings.get(call.operator, call.operator)
        forward = forwards.get((call.operator, call.number)) if call.phase is Phase.BACKWARD else None
        if forward is None:
            operators = (modules.get(call.operator), renamed, call.operator)
            places = [(operator or "", call.number) for operator in operators]
        elif partner := partners.get(forward.name):
            places = [(run.operator, run.number) for run in (partner, *runs.get(partner.first_run or partner.name, ()))]
        else:
            # The bench may have recorded only its backward pass.
            places = [] if runs else [(renamed, call.number)]
        if place := next((place for place in places if (*place, call.phase) in rest), None):
            partners[call.name] = rest.pop((*place, call.phase))
    return partners


def _for_optimizer(module: str) -> str:
    return OPTIMIZER_PREFIX + module.partition(".")[2]
