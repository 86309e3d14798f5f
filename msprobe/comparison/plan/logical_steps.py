"""Giving runs that are laid out differently one table for each step, in place of one for each rank."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from msprobe.comparison.arrange.twins import are_laid_out_differently, decodes_step_by_step
from msprobe.comparison.plan.dump_pairs import DumpPair, Plan
from msprobe.comparison.request import Request
from msprobe.config.module_names import BUILT_IN
from msprobe.core.errors import UserError
from msprobe.dump.model import Format
from msprobe.dump.read.dump_json import is_isolated_run, read_settings
from msprobe.dump.read.find_dumps import DumpFile, FoundDumps

StepFiles = tuple[list[DumpFile], list[DumpFile]]  # the target's and the bench's


def join_ranks(plan: Plan, sides: tuple[FoundDumps, FoundDumps], request: Request) -> dict[DumpPair, StepFiles]:
    """Change the plan unless the runs are twins. Return the files behind each of its new pairs."""
    by_path = [{file.path: file for file in side.files} for side in sides]
    steps = [list(pairs) for _, pairs in groupby(plan.pairs, lambda pair: (pair.place.section, pair.place.step))]

    def files_of(pairs: list[DumpPair]) -> StepFiles:
        paths = [[(pair.target, pair.bench)[side] for pair in pairs if _holds_calls(pair)] for side in (0, 1)]
        target, bench = ([known[path] for path in own if path] for known, own in zip(by_path, paths, strict=True))
        return target, bench

    shared = [pairs for pairs in steps if all(files_of(pairs))]
    if not shared or _are_twins(files_of(shared[0]), request) or _is_isolated(files_of(shared[0])[0][0]):
        return {}
    all_steps = [_files_by_step(side, request) for side in sides]
    if sides[0].depth == sides[1].depth == 2 and any(map(decodes_step_by_step, all_steps)):
        target, bench = ([file for files in own for file in files] for own in all_steps)
        joined = _as_one_pair(shared[0][0], (target, bench), depth=1)
        plan.pairs, plan.skipped = [joined, *(pair for pair in plan.pairs if pair.place.is_debug)], []
        return {joined: (target, bench)}
    found, plan.pairs = {}, []
    for pairs in steps:
        if all(files := files_of(pairs)):
            joined = _as_one_pair(pairs[0], files, len(pairs[0].place.label))
            found[joined], pairs = files, [joined, *(pair for pair in pairs if not _holds_calls(pair))]
        plan.pairs += pairs
    return found


def _are_twins(files: StepFiles, request: Request) -> bool:
    if request.arranges or request.matching.module_names != BUILT_IN:
        return False
    if request.sizes and (request.sizes[0] != request.sizes[1] or len(files[0]) != len(files[1])):
        return False
    return not are_laid_out_differently(*files, request.matching.module_names)


def _is_isolated(file: DumpFile) -> bool:
    """Say whether its modules were given a bench's inputs. That is done rank by rank, and so is the comparison."""
    try:
        return is_isolated_run(read_settings(file.path).get("config"))
    except UserError:
        return False


def _holds_calls(pair: DumpPair) -> bool:
    return pair.place.format is Format.RECORDS and not pair.place.is_debug


def _files_by_step(side: FoundDumps, request: Request) -> Sequence[list[DumpFile]]:
    files = (file for file in side.files if file.path.name != "debug.json")
    chosen = (file for file in files if not request.steps or file.step in request.steps)
    return [list(own) for _, own in groupby(chosen, lambda file: file.step)]


def _as_one_pair(first: DumpPair, files: StepFiles, depth: int) -> DumpPair:
    place = first.place._replace(rank=None, label=first.place.label[: max(depth - 1, 0)], is_debug=False)
    return DumpPair(place, _folder_of(files[0]), _folder_of(files[1]))


def _folder_of(files: list[DumpFile]) -> Path:
    """Return the one dump file, or the step folder or dump root that holds them all."""
    first = files[0].path
    return first if len(files) == 1 else first.parents[1 if files[0].step == files[-1].step else 2]
