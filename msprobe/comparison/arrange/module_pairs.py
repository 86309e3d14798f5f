"""Which modules of the two sides are the same one: by path, by the user's mappings, and by the table of names."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msprobe.comparison.alignment.renaming import Usage, find_renamings, module_path
from msprobe.comparison.arrange.rank_runs import ROOT, ModuleCall, Record, SideRun
from msprobe.comparison.arrange.stages import all_calls
from msprobe.config.mappings import Matching
from msprobe.config.module_names import ModuleNames
from msprobe.dump.model import Call, Phase

CallKey = tuple[str, int]  # a module's path, and which of its calls in a pass it is


class SideModules:
    """One side's records, by module."""

    def __init__(self, side: SideRun) -> None:
        self.side = side
        calls = [call for stage in side.stages for call in all_calls(stage)]
        forwards = [call for call in calls if call.record is Record.FORWARD]
        self.containers = {ROOT, *(call.parent.path for call in forwards if call.parent)}
        self.classes = {call.path: call.class_name for call in reversed(calls)}
        self.with_parameters = {
            call.path for call in forwards for part in call.parts if part.slot.startswith("parameters.")
        }
        depths: defaultdict[str, set[int]] = defaultdict(set)
        for call in forwards:
            depths[call.path].add(call.within.stage.depth)
        self._last_depth = max(stage.depth for stage in side.stages)
        self._spanning = {path for path in self.containers if len(depths[path]) > 1}
        self._calls: defaultdict[tuple[Record, str, int], list[ModuleCall]] = defaultdict(list)
        for call in filter(self._is_whole, calls):
            occurrence = 0 if call.record is Record.GRADIENTS else call.occurrence  # these add up
            self._calls[call.record, call.path, occurrence].append(call)

    def calls(self, record: Record, path: str, occurrence: int) -> list[ModuleCall]:
        """Return the records of all ranks and passes, by rank."""
        return self._calls.get((record, path, occurrence), [])

    def order(self, record: Record) -> list[CallKey]:
        """Return the calls in the order in which they would end in a single process."""
        stages: defaultdict[int, dict[tuple[CallKey, ...], None]] = defaultdict(dict)
        for stage in self.side.stages:
            for calls in [stage.gradients, *(own for each in stage.passes for own in (each.forward, each.backward))]:
                keys = (
                    (call.path, call.occurrence) for call in calls if call.record is record and self._is_whole(call)
                )
                stages[stage.depth][tuple(keys)] = None
        depths = sorted(stages, reverse=record is not Record.FORWARD)
        return list(dict.fromkeys(key for depth in depths for key in _merged(stages[depth])))

    def _is_whole(self, call: ModuleCall) -> bool:
        """Say whether a record is of its whole module. A container of several stages' layers is a part on each."""
        if call.path not in self._spanning or call.record in (Record.GRADIENTS, Record.REDUCED):
            return True
        return call.path == ROOT and call.within.stage.depth == self._last_depth


class ModulePair(NamedTuple):
    """The paths of one logical module. A side has several if the other fuses them."""

    target: tuple[str, ...]
    bench: tuple[str, ...]


def pair_modules(target: SideModules, bench: SideModules, matching: Matching, usage: Usage) -> list[ModulePair]:
    """Pair each module at most once. A module without parameters pairs with one of another class only by a mapping."""
    stand_ins = [
        [Call("", f"Module.{path}.{name}", 0, Phase.FORWARD, []) for path, name in side.classes.items() if path]
        for side in (target, bench)
    ]
    renamings = find_renamings(stand_ins[0], stand_ins[1], matching, usage)
    mapped = {module_path(own) or "": module_path(other) or "" for own, other in renamings.items()}
    pairs = [ModulePair((own,), (other,)) for other, own in {other: own for own, other in mapped.items()}.items()]
    free = [
        dict.fromkeys(side.classes.keys() - set(taken)) for side, taken in ((target, mapped), (bench, mapped.values()))
    ]
    for pair in pair_paths(sorted(free[0]), sorted(free[1]), matching.module_names):
        own, other = pair.target[0], pair.bench[0]
        is_plain = own not in target.with_parameters | target.containers and other not in bench.with_parameters
        is_alike = target.classes[own] == bench.classes[other] or other in bench.containers
        pairs += [pair] if is_alike or not is_plain else []
    return pairs


def pair_paths(target: Iterable[str], bench: Iterable[str], names: ModuleNames) -> Iterator[ModulePair]:
    """Pair equal paths, then those that the table spells alike, and then fused modules with their parts."""
    free = [set(target), set(bench)]
    same = sorted(free[0] & free[1])
    yield from (ModulePair((path,), (path,)) for path in same)
    own, other = (_by_usual_path(paths.difference(same), names) for paths in free)
    for usual in sorted(own.keys() & other.keys()):
        yield ModulePair((own.pop(usual),), (other.pop(usual),))
    for fused, unfused in ((own, other), (other, own)):
        for usual, path in fused.items():
            around, dot, name = usual.rpartition(".")
            parts = tuple(unfused.get(f"{around}{dot}{part}", "") for part in names.fused.get(name, ()))
            if parts and all(parts):
                yield ModulePair((path,), parts) if fused is own else ModulePair(parts, (path,))


def _by_usual_path(paths: set[str], names: ModuleNames) -> dict[str, str]:
    """Where several paths have one spelling, the longest counts: the others only hold it."""
    return {
        usual: path for path in sorted(paths, key=lambda path: (len(path), path)) if (usual := names.usual_path(path))
    }


def _merged(orders: Iterable[tuple[CallKey, ...]]) -> list[CallKey]:
    """Merge the orders of passes that may call different modules, such as experts."""
    merged: list[CallKey] = []
    for order in orders:
        known, new = set(merged), list[CallKey]()
        before: dict[CallKey, list[CallKey]] = {}
        for key in order:
            if key in known:
                before[key], new = new, []
            else:
                new.append(key)
        merged = [*(each for key in merged for each in (*before.get(key, ()), key)), *new]
    return merged
