"""Reading all ranks of both sides in the pool's workers, and checking that none is missing."""

import os
from collections.abc import Sequence
from pathlib import Path

from msprobe.comparison.arrange.rank_runs import RankRun, SideRun, Stage
from msprobe.config.parallel_sizes import ParallelSizes
from msprobe.core.errors import UserError
from msprobe.core.pools.pool import Failure, Pool, Task
from msprobe.core.text import as_ranges
from msprobe.dump.read.find_dumps import DumpFile

_SLOWER = 20  # parsing JSON is, than measuring as many bytes of tensors


def read_sides(
    files: Sequence[Sequence[DumpFile]], sizes: tuple[ParallelSizes, ParallelSizes] | None, pool: Pool
) -> tuple[SideRun, SideRun]:
    """Read the target's and the bench's files. Those of several steps become the passes of one."""
    tasks = [
        Task(
            (Path(os.path.abspath(file.path)), file.rank or 0, bool(sizes and sizes[side].vpp > 1)),
            _SLOWER * _size_of(file.path),
        )
        for side in (0, 1)
        for file in files[side]
    ]
    results = dict(pool.run("msprobe.comparison.arrange.read_rank:read_rank", tasks))
    runs = [results[index] for index in range(len(tasks))]
    if failure := next((run for run in runs if isinstance(run, Failure)), None):
        raise UserError(failure.reason, remedy="copy the dump again, or record again")
    target = _join_ranks("target", files[0], runs[: len(files[0])], sizes[0] if sizes else None)
    return target, _join_ranks("bench", files[1], runs[len(files[0]) :], sizes[1] if sizes else None)


def _join_ranks(name: str, files: Sequence[DumpFile], runs: list[RankRun], sizes: ParallelSizes | None) -> SideRun:
    stages: dict[tuple[int, str], Stage] = {}
    for stage in (stage for run in runs for stage in run.stages):
        if (first := stages.setdefault((stage.rank, stage.prefix), stage)) is not stage:
            for within in stage.passes:
                within.stage = first
            first.passes += stage.passes
    side = SideRun(
        name, files[0].path.parent.parent, [run.dump for run in runs], [stages[key] for key in sorted(stages)]
    )
    _require_all_ranks(side, {file.rank or 0 for file in files}, sizes)
    return side


def _size_of(path: Path) -> int:
    return path.stat().st_size if os.path.isfile(path) else 0


def _require_all_ranks(side: SideRun, ranks: set[int], sizes: ParallelSizes | None) -> None:
    """Check that each rank has module calls, and give the ranks the groups that follow from the user's sizes."""
    if damage := next((dump.damage for dump in side.dumps if dump.damage), None):
        raise UserError(damage, remedy="record again")
    if not side.stages:
        cause = f"the two runs are laid out differently, and the {side.name} has no records of modules"
        raise UserError(cause, remedy='record both at level "mix" or "L0"')
    recorded = (dump.environment or {} for dump in side.dumps)
    known = [size for each in recorded if type(size := each.get("world_size")) is int]
    count = min(max([*known, (sizes and sizes.rank_size) or 0, max(ranks) + 1]), 1 << 20)
    if missing := sorted(set(range(count)) - {stage.rank for stage in side.stages}):
        cause = (
            f"the two runs are laid out differently, and the {side.name} has no modules of {as_ranges('rank', missing)}"
        )
        raise UserError(cause, remedy="record every rank, and compare whole steps without --rank")
    for stage in side.stages if sizes else ():
        assert sizes
        groups = stage.layout.groups = sizes.groups_of(stage.rank, count) | stage.layout.groups
        chunk = int(stage.prefix.rstrip(".") or 0)
        if sizes.pp > 1:
            stage.layout.stages.setdefault(stage.prefix, chunk * sizes.pp + groups["pp"].index(stage.rank))
