"""Which dump is compared with which: steps and ranks pair by number, never by position."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msprobe.core.errors import UserError
from msprobe.dump.layout import DumpFile, Layout


class Place(NamedTuple):
    """Where in a run a table belongs."""

    step: int | None
    rank: int | None
    label: tuple[str, ...] = ()  # what tells it from the run's other tables: `("step3", "rank0")`
    section: str = ""
    is_debug: bool = False


class DumpPair(NamedTuple):
    place: Place
    target: Path | None
    bench: Path | None
    missing: str | None = None  # why one side is None


@dataclass(slots=True)
class Plan:
    pairs: list[DumpPair] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # what one side recorded and nobody asked to compare


_Steps = dict[tuple[str, int | None], list[DumpFile]]


def plan_comparison(target: Layout, bench: Layout, ranks: Collection[int] = (), steps: Collection[int] = ()) -> Plan:
    """Empty `ranks` or `steps` mean all."""
    _require_present("rank", ranks, {_rank(file) for file in target.files + bench.files})
    _require_present("step", steps, {file.step or 0 for file in target.files + bench.files})
    target_steps, bench_steps = (_by_step(layout, ranks, steps) for layout in (target, bench))
    depth = min(target.depth, bench.depth)
    plan = Plan()
    if depth < 2:
        target_files, bench_files = _narrow(target, target_steps, bench), _narrow(bench, bench_steps, target)
        if depth == 0 and len(target_files) == len(bench_files) == 1:  # named outright, so they pair whatever they are
            plan.pairs.append(DumpPair(_place(target_files[0], 0), target_files[0].path, bench_files[0].path))
        else:
            plan.pairs += _pair_ranks(target_files, bench_files, depth)
        return plan

    if not target_steps.keys() & bench_steps.keys():
        raise UserError(
            f"no step is on both sides: {target.path} has {_list_steps(target_steps)}, "
            f"and {bench.path} has {_list_steps(bench_steps)}",
            remedy="record the same steps, or name one step folder of each side",
        )
    last_target_step = max(step or 0 for _, step in target_steps)
    for key in sorted(target_steps.keys() | bench_steps.keys()):
        section, step = key
        files = target_steps.get(key) or bench_steps[key]
        absent_from = "bench" if key in target_steps else "target"
        if key in target_steps and key in bench_steps:
            plan.pairs += _pair_ranks(files, bench_steps[key], depth)
        elif step in steps or (absent_from == "target" and (step or 0) > last_target_step):
            sides = (files[0].path, None) if absent_from == "bench" else (None, files[0].path)
            why = "" if step in steps else ": it stops early (choose steps with --step)"
            place = Place(step, None, (f"step{step}",), section)
            plan.pairs.append(DumpPair(place, sides[0], sides[1], f"the {absent_from} has no step{step}{why}"))
        else:
            plan.skipped.append(f"the {absent_from} has no {Path(section, f'step{step}')}, so it was not compared")
    return plan


def _by_step(layout: Layout, ranks: Collection[int], steps: Collection[int]) -> _Steps:
    grouped: _Steps = {}
    for file in layout.files:
        if (not steps or layout.depth < 2 or file.step in steps) and (
            not ranks or not layout.depth or _rank(file) in ranks
        ):
            grouped.setdefault((file.section, file.step), []).append(file)
    return grouped


def _narrow(layout: Layout, steps: _Steps, other: Layout) -> list[DumpFile]:
    """The files of one step. Where the other side names a step, a rank or a file, this side follows it."""
    wanted = other.files[0]
    groups = list(steps.values())
    if len(groups) > 1:
        groups = [files for files in groups if files[0].step == wanted.step]
        if len(groups) != 1:
            raise UserError(
                f"{layout.path} holds {_list_steps(steps)}, but {other.path} is a single step",
                remedy="name a step folder on both sides, or choose one with --step",
            )
    files = groups[0] if groups else []
    if other.depth == 0 and len(files) > 1:
        names = {file.path.name for file in other.files}
        files = [file for file in files if file.path.name in names] or files
        if layout.depth:
            files = [file for file in files if _rank(file) == _rank(wanted)] or files
    return files


def _pair_ranks(target_files: list[DumpFile], bench_files: list[DumpFile], depth: int) -> list[DumpPair]:
    target, bench = (
        {(_rank(file) if depth else file.rank or 0, _is_debug(file)): file for file in files}
        for files in (target_files, bench_files)
    )
    if any(len({rank for rank, _ in side}) > 1 for side in (target, bench)):
        depth = max(depth, 1)
    pairs = []
    for key in sorted(target.keys() | bench.keys()):
        file = target.get(key) or bench[key]
        place, missing = _place(file, depth), None
        if key not in target or key not in bench:
            where = "/".join([*place.label, file.path.name] if place.is_debug or not depth else place.label)
            missing = f"the {'bench' if key in target else 'target'} has no {where}"
        target_path, bench_path = (side[key].path if key in side else None for side in (target, bench))
        pairs.append(DumpPair(place, target_path, bench_path, missing))
    return pairs


def _place(file: DumpFile, depth: int) -> Place:
    label = (f"step{file.step}", file.path.parent.name)[2 - depth :]
    return Place(file.step, file.rank, label, file.section, _is_debug(file))


def _rank(file: DumpFile) -> int:
    """A single process, whether its folder is `rank` or `proc123`, is rank 0."""
    return file.rank or 0


def _is_debug(file: DumpFile) -> bool:
    return file.path.name == "debug.json"


def _require_present(what: str, wanted: Collection[int], present: set[int]) -> None:
    if absent := [number for number in wanted if number not in present]:
        raise UserError(
            f"neither side has {what} {_abridge(absent)}",
            remedy=f"choose among the {what}s {_abridge(sorted(present))}",
        )


def _list_steps(steps: _Steps) -> str:
    return _abridge([Path(section, f"step{step}") for section, step in steps]) or "none of the chosen steps and ranks"


def _abridge(items: Collection[object]) -> str:
    words = [str(item) for item in items]
    return ", ".join(words if len(words) <= 8 else [*words[:6], "...", words[-1]])
