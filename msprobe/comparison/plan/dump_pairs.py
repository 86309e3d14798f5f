"""Which dump is compared with which: steps and ranks pair by number, never by position."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msprobe.core.errors import UserError
from msprobe.dump.model import Format
from msprobe.dump.read.dump_json import is_idle
from msprobe.dump.read.find_dumps import DumpFile, FoundDumps


class Place(NamedTuple):
    """Where in a run a table belongs."""

    step: int | None
    rank: int | None
    label: tuple[str, ...] = ()  # what tells it from the run's other tables: `("step3", "rank0")`
    section: str = ""
    is_debug: bool = False
    format: Format = Format.RECORDS


class DumpPair(NamedTuple):
    """The two dumps of one table."""

    place: Place
    target: Path | None
    bench: Path | None
    missing: str | None = None  # why a side is None


@dataclass(slots=True)
class Plan:
    pairs: list[DumpPair] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # what one side recorded and nobody asked to compare
    stale: list[str] = field(default_factory=list)  # why a side is not its latest recording, which fails every table


_Steps = dict[tuple[str, int | None], list[DumpFile]]


def plan_comparison(
    target: FoundDumps, bench: FoundDumps, ranks: Collection[int] = (), steps: Collection[int] = ()
) -> Plan:
    """Pair the target's dump files with the bench's. Empty `ranks` or `steps` mean all."""
    ranks, steps = set(ranks), set(steps)
    formats = target.files[0].format, bench.files[0].format
    if formats[0] is not formats[1]:
        raise UserError(
            f"{target.path} holds {formats[0].value}, and {bench.path} {formats[1].value}",
            remedy="name two of the same kind",
        )
    _require_present("rank", ranks, {_rank(file) for file in target.files + bench.files})
    _require_present("step", steps, {file.step or 0 for file in target.files + bench.files})
    target_steps, bench_steps = _group_by_step(target, steps), _group_by_step(bench, steps)
    if target.depth == bench.depth == 2:
        plan = _pair_steps(target_steps, bench_steps, ranks, steps)
        if not steps and not target_steps.keys() & bench_steps.keys():
            raise UserError(
                f"no step is on both sides: {target.path} has {_list_steps(target_steps)}, "
                f"and {bench.path} has {_list_steps(bench_steps)}",
                remedy="record the same steps, or name one step folder of each side",
            )
    else:
        target_files = _choose_step(target, target_steps, bench, is_chosen=bool(steps))
        bench_files = _choose_step(bench, bench_steps, target, is_chosen=bool(steps))
        if target.depth and bench.depth:
            plan = Plan(_pair_ranks(target_files, bench_files, ranks, depth=1))
        else:
            target_files = _choose_rank(target, target_files, bench, ranks)
            plan = Plan(_pair_files(target_files, _choose_rank(bench, bench_files, target, ranks)))

    compared = {path for pair in plan.pairs for path in (pair.target, pair.bench)}
    plan.skipped += [
        f"{stray} has no {'rank' if file.format is Format.RECORDS else 'step'} number, and was not compared"
        for file in target.files + bench.files
        if file.path in compared and not ranks
        for stray in file.unpaired_folders
    ]
    _leave_out_idle_steps(plan)
    stale = target.describe_staleness(bench.path), bench.describe_staleness(target.path)
    plan.stale = list(dict.fromkeys(filter(None, stale)))
    plan.skipped = list(dict.fromkeys(plan.skipped))
    return plan


def _leave_out_idle_steps(plan: Plan) -> None:
    """Drop the steps in which neither side ran anything, as when a server starts once more after its last token.

    A rank that ran nothing in any step stays, and makes the comparison incomplete.
    """
    if len({pair.place.step for pair in plan.pairs}) < 2:
        return
    idle = {pair for pair in plan.pairs if pair.target and pair.bench and is_idle(pair.target) and is_idle(pair.bench)}
    busy_ranks = {pair.place.rank for pair in plan.pairs if pair.target and pair.bench and pair not in idle}
    idle = {pair for pair in idle if pair.place.rank in busy_ranks}
    plan.skipped += [f"neither side ran a call in {'/'.join(pair.place.label)}" for pair in plan.pairs if pair in idle]
    plan.pairs = [pair for pair in plan.pairs if pair not in idle]


def _group_by_step(found: FoundDumps, steps: Collection[int]) -> _Steps:
    """Group the chosen steps' files of all ranks: a step that lacks a chosen rank must not look unrecorded."""
    grouped: _Steps = {}
    for file in found.files:
        if not steps or found.depth < 2 or file.step in steps:
            grouped.setdefault((file.section, file.step), []).append(file)
    return grouped


def _pair_steps(target: _Steps, bench: _Steps, ranks: Collection[int], steps: Collection[int]) -> Plan:
    plan = Plan()
    last_target_step = max((step or 0 for _, step in target), default=0)
    for key in sorted(target.keys() | bench.keys(), key=lambda key: (key[0], key[1] or 0)):
        section, step = key
        absent_from = "bench" if key in target else "target"
        if key in target and key in bench:
            plan.pairs += _pair_ranks(target[key], bench[key], ranks, depth=2)
        elif step in steps or (absent_from == "target" and (step or 0) > last_target_step):
            target_path, bench_path = (side[key][0].path if key in side else None for side in (target, bench))
            why = "" if step in steps else ": it stops early (choose steps with --step)"
            place = Place(step, None, (f"step{step}",), section, format=(target.get(key) or bench[key])[0].format)
            plan.pairs.append(DumpPair(place, target_path, bench_path, f"the {absent_from} has no step{step}{why}"))
        else:
            plan.skipped.append(f"the {absent_from} has no {Path(section, f'step{step}')}, so it was not compared")
    return plan


def _choose_step(found: FoundDumps, steps: _Steps, other: FoundDumps, is_chosen: bool) -> list[DumpFile]:
    """Return one step's files. In a dump root, it is the step that the other side names, unless `--step` chooses."""
    wanted = other.files[0].step
    groups = list(steps.values())
    if found.depth == 2 and wanted is not None and not (is_chosen and len(groups) == 1):
        groups = [files for files in groups if files[0].step == wanted]
    if len(groups) != 1:
        raise UserError(
            f"{found.path} holds {_list_steps(steps)}, but {other.path} is "
            + ("a single step" if wanted is None else f"step{wanted}"),
            remedy="name a step folder on both sides",
        )
    return groups[0]


def _choose_rank(found: FoundDumps, files: list[DumpFile], other: FoundDumps, ranks: Collection[int]) -> list[DumpFile]:
    """Return one rank's files. In a folder, it is the rank that the other side names, unless `--rank` chooses."""
    if found.depth:
        wanted = ranks if len(ranks) == 1 else {other.files[0].rank}
        present = sorted({_rank(file) for file in files})
        if None not in wanted:
            files = [file for file in files if _rank(file) in wanted]
        if len({_rank(file) for file in files}) != 1:
            raise UserError(
                f"{found.path} holds rank {_abridge(present)}, but {other.path} is "
                + ("a single rank" if None in wanted else f"compared with rank {_abridge(wanted)}"),
                remedy="name a rank folder on both sides, or a step folder on both sides",
            )
    if len(files) > 1 and other.path == other.files[0].path:
        files = [file for file in files if _is_debug(file) == _is_debug(other.files[0])]
    return files


def _pair_ranks(target: list[DumpFile], bench: list[DumpFile], ranks: Collection[int], depth: int) -> list[DumpPair]:
    sides: dict[int, tuple[list[DumpFile], list[DumpFile]]] = {rank: ([], []) for rank in ranks}
    for side, files in enumerate((target, bench)):
        for file in files:
            if not ranks or _rank(file) in ranks:
                sides.setdefault(_rank(file), ([], []))[side].append(file)
    pairs = []
    for rank, (target_files, bench_files) in sorted(sides.items()):
        if target_files or bench_files:
            pairs += _pair_files(target_files, bench_files, depth)
        else:
            place = _place(target[0]._replace(path=Path(f"rank{rank}", "dump.json"), rank=rank), depth)
            pairs.append(DumpPair(place, None, None, f"neither side has {'/'.join(place.label)}"))
    return pairs


def _pair_files(target_files: list[DumpFile], bench_files: list[DumpFile], depth: int = 0) -> list[DumpPair]:
    """Pair one rank's `dump.json` and `debug.json`."""
    if depth == 0 and len(target_files) == len(bench_files) == 1:  # named outright, so they pair whatever they are
        return [DumpPair(_place(target_files[0], 0), target_files[0].path, bench_files[0].path)]
    target, bench = ({_is_debug(file): file for file in files} for files in (target_files, bench_files))
    pairs = []
    for key in sorted(target.keys() | bench.keys()):
        file = target.get(key) or bench[key]
        place, missing = _place(file, depth), None
        if key not in target or key not in bench:
            where = "/".join([*place.label, file.path.name] if target and bench else place.label)
            missing = f"the {'bench' if key in target else 'target'} has no {where}"
        target_path, bench_path = (side[key].path if key in side else None for side in (target, bench))
        pairs.append(DumpPair(place, target_path, bench_path, missing))
    return pairs


def _place(file: DumpFile, depth: int) -> Place:
    folder = file.path.parent.name if file.format is Format.RECORDS else f"rank{_rank(file)}"
    label = (f"step{file.step or 0}", folder)[2 - depth :]
    return Place(file.step, file.rank, label, file.section if depth == 2 else "", _is_debug(file), file.format)


def _rank(file: DumpFile) -> int:
    """Return a file's rank. A single process, whether its folder is `rank` or `proc123`, is rank 0."""
    return file.rank or 0


def _is_debug(file: DumpFile) -> bool:
    return file.path.name == "debug.json"


def _require_present(what: str, wanted: Collection[int], present: set[int]) -> None:
    if absent := sorted(number for number in wanted if number not in present):
        raise UserError(
            f"neither side has {what} {_abridge(absent)}",
            remedy=f"choose among the {what}s {_abridge(sorted(present))}",
        )


def _list_steps(steps: _Steps) -> str:
    return _abridge([Path(section, f"step{step}") for section, step in steps]) or "none of the chosen steps"


def _abridge(items: Collection[object]) -> str:
    words = [str(item) for item in items]
    return ", ".join(words if len(words) <= 8 else [*words[:6], "...", words[-1]])
