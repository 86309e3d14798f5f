"""Linking a pipeline's stages, and giving their layers and experts the numbers that they have in the whole model."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from msprobe.comparison.arrange.rank_runs import ROOT, ModuleCall, Part, SideRun, Stage
from msprobe.comparison.arrange.tokens.batches import first_lookup
from msprobe.core.errors import UserError
from msprobe.dump.model import Role
from msprobe.dump.names import without_wrappers

_SAME_TENSOR = 0.02  # relative, in max, min and norm: a tensor may cross to the next stage in a narrower dtype
_LAYER = re.compile(r"((?:[^.]+\.)*?)([0-9]+)(\..*|$)")  # the first number in a path
_EXPERT = re.compile(r"(.*experts\.)([0-9]+)(\..*|$)")


def link_stages(side: SideRun) -> None:
    """Set the `source` of each stage that is given another's results, and not a batch."""
    later = [stage for stage in side.stages if first_lookup(stage.passes[0].forward) is None]
    by_place = {(stage.rank, _recorded_stage(stage)): stage for stage in side.stages}
    results = [(stage, result) for stage in side.stages if (result := _result_of(stage))]
    for stage in later if len(side.stages) > 1 else ():
        number, group = _recorded_stage(stage), stage.layout.groups.get("pp")
        if number is not None and group:
            known = (by_place.get((rank, number - 1)) for rank in group)
            stage.source = next(filter(None, known), None)
            if number and not stage.source:
                raise UserError(f"the {side.name} has no stage {number - 1} of its pipeline", "record every rank")
        elif given := _input_of(stage):
            others = [(other, _gap(given, result)) for other, result in results if not _comes_after(other, stage)]
            others.sort(key=lambda each: (each[1], each[0].rank not in stage.senders, abs(each[0].rank - stage.rank)))
            if others and others[0][1] > _SAME_TENSOR and stage.senders:  # the transfer itself may be at fault
                others = [(other, 0.0) for other, _ in others if other.rank in stage.senders]
            if others and (others[0][1] <= _SAME_TENSOR or (others[0][1] < math.inf and len(later) < len(side.stages))):
                stage.source = others[0][0]
        if stage.source and len(stage.passes) != len(stage.source.passes):
            counts = (f"{len(each.passes)} on rank {each.rank}" for each in (stage.source, stage))
            cause = f"the stages of the {side.name}'s pipeline ran different numbers of passes: {' and '.join(counts)}"
            raise UserError(cause, remedy="begin and end the recording of each rank between two steps")


def give_global_paths(side: SideRun) -> None:
    """Rename the modules of stages that count their layers from 0. Several whole models keep their prefixes."""
    numbers: defaultdict[str, defaultdict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
    for stage in side.stages:
        for call in stage.passes[0].forward:
            if found := _LAYER.fullmatch(call.path):
                numbers[found[1]][stage.depth].add(int(found[2]))
    offsets = {name: _offsets(by_depth) for name, by_depth in numbers.items()}
    firsts = [stage.rank for stage in side.stages if stage.source is None]
    for stage in side.stages:
        recorded = {
            without_wrappers(path.removeprefix(stage.prefix)): number
            for path, number in stage.layout.layers.items()
            if path.startswith(stage.prefix)
        }
        prefix = stage.first.prefix if firsts.count(stage.first.rank) > 1 else ""

        def global_path(path: str) -> str:
            if found := _LAYER.fullmatch(path):
                counted = int(found[2]) + offsets.get(found[1], {}).get(stage.depth, 0)  # noqa: B023
                path = f"{found[1]}{recorded.get(found[1] + found[2], counted)}{found[3]}"  # noqa: B023
            return (prefix + path).rstrip(".")  # noqa: B023

        _rename(stage, global_path)


def number_experts(target: SideRun, bench: SideRun) -> None:
    """Rename the experts of ranks that each count their own from 0, if the two sides then have equally many."""
    sides = [_experts_of(side) for side in (target, bench)]
    totals = [{_total(lists, is_split) for is_split in (False, True)} for lists in sides]
    total = max(totals[0] & totals[1], default=max(map(min, totals)))
    for lists in sides:
        is_told_apart = _total(lists, is_split=True) == total
        for name, shares in lists.items():
            count = max(count for _, count in shares.values())
            for place, (stage, (share, _)) in enumerate(shares.items()):
                # Ranks that have loaded the same experts by mistake are told apart by their order.
                _rename(stage, _shifting(name, (share if is_told_apart else place) * count % max(total, count)))


def all_calls(stage: Stage) -> Iterator[ModuleCall]:
    for within in stage.passes:
        yield from (*within.forward, *within.backward)
    yield from stage.gradients


_ExpertLists = dict[str, dict[Stage, tuple[int, int]]]  # by the list's path: each stage's share, and its experts' count


def _experts_of(side: SideRun) -> _ExpertLists:
    weights: defaultdict[str, defaultdict[Stage, set[tuple[int, int]]]] = defaultdict(lambda: defaultdict(set))
    for stage in side.stages:
        for call in (call for within in stage.passes for call in within.forward):
            if found := _EXPERT.fullmatch(call.path):
                weights[found[1]][stage].update((int(found[2]), part.content) for part in call.tensors(Role.PARAMETER))
    return {name: shares for name, held in weights.items() if (shares := _expert_shares(held))}


def _expert_shares(weights: dict[Stage, set[tuple[int, int]]]) -> dict[Stage, tuple[int, int]]:
    """Tell the ranks' shares apart by their weights, unless the dump records their group."""
    distinct: list[set[tuple[int, int]]] = []
    shares = {}
    for stage, own in weights.items():
        share = next((number for number, known in enumerate(distinct) if known & own), len(distinct))
        distinct[share : share + 1] = [own.union(*distinct[share : share + 1])]
        group = stage.layout.groups.get("ep", ())
        # An expert that gets no token is not called, and only the list of parameters has it.
        listed = [int(found[2]) for name in stage.layout.parameter_shapes if (found := _EXPERT.fullmatch(name))]
        numbers = listed or [number for number, _ in own]
        if min(listed, default=0) > 0:  # they have their global numbers already
            return {}
        shares[stage] = group.index(stage.rank) if stage.rank in group else share, max(numbers, default=0) + 1
    return shares


def _total(lists: _ExpertLists, is_split: bool) -> int:
    shares = [share for own in lists.values() for share in own.values()]
    count = max((count for _, count in shares), default=0)
    return count * (max((share for share, _ in shares), default=0) + 1 if is_split else 1)


def _shifting(name: str, offset: int) -> Callable[[str], str]:
    def shift(path: str) -> str:
        found = _EXPERT.fullmatch(path)
        return f"{name}{int(found[2]) + offset}{found[3]}" if found and found[1] == name else path

    return shift


def _rename(stage: Stage, new_path: Callable[[str], str]) -> None:
    paths = {path: new_path(path) for path in {call.path for call in all_calls(stage)}}
    for call in all_calls(stage):
        call.path = paths[call.path]


def _offsets(numbers: dict[int, set[int]]) -> dict[int, int]:
    """Return what each stage adds to its layers' numbers: nothing, unless two stages use the same number."""
    if sum(map(len, numbers.values())) == len(set().union(*numbers.values())):
        return {}
    offsets, count = {}, 0
    for depth, own in sorted(numbers.items()):
        offsets[depth], count = count - min(own), count + max(own) - min(own) + 1
    return offsets


def _recorded_stage(stage: Stage) -> int | None:
    return stage.layout.stages.get(stage.prefix)


def _comes_after(stage: Stage | None, earlier: Stage) -> bool:
    return stage is not None and (stage is earlier or _comes_after(stage.source, earlier))


def _input_of(stage: Stage) -> Part | None:
    calls = (call for call in stage.passes[0].forward if call.path != ROOT)
    return next((part for call in calls for part in call.tensors(Role.INPUT) if _is_activation(part)), None)


def _result_of(stage: Stage) -> Part | None:
    calls = reversed(stage.passes[0].forward)
    return next((part for call in calls for part in call.tensors(Role.OUTPUT) if part.is_float), None)


def _is_activation(part: Part) -> bool:
    return part.is_float and len(part.shape) > 1 and not part.is_mask


def _gap(given: Part, result: Part) -> float:
    if math.prod(given.shape) != math.prod(result.shape):
        return math.inf
    pairs = [(given.tensor[field] or 0, result.tensor[field] or 0) for field in (2, 3, 5)]
    gap = max(abs(first - second) / (max(abs(first), abs(second)) or 1) for first, second in pairs)  # type: ignore[operator, arg-type]
    return gap if gap < math.inf else 1.0
