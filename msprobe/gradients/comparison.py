"""Two runs' gradients: how many of their directions agree, and where they first diverge."""

import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msprobe.comparison.results import Verdict
from msprobe.core.errors import TensorFileError, UserError
from msprobe.core.text import natural_order
from msprobe.dump.model import Malformed
from msprobe.dump.names import without_wrappers
from msprobe.dump.read.later_runs import describe_later_run
from msprobe.formats.tables.headers import SUM_LABEL, Columns
from msprobe.formats.tables.read_table import read_whole_rows
from msprobe.formats.tensor_files.registry import locate_tensor
from msprobe.gradients.gradient_folders import NAME, SUMMARY, directions_file, summary_file
from msprobe.gradients.gradient_pairs import Divergence, GradientPair, Summary
from msprobe.gradients.verdict import FixedLimits, find_divergences

SUMMARY_ROW = "summary"
_EXTREMES = "max", "min"  # a table without them is still compared
_COLUMNS = Columns((NAME, "MD5", "max", "min", "norm"), [(NAME, "norm")], numbers=("max", "min", "norm"))


@dataclass(slots=True)
class RankComparison:
    rank: str  # its folder's name, or nothing where two ranks' folders were given
    steps: list[int]
    similarities: dict[str, dict[int, float]] = field(default_factory=dict)  # by parameter, and the pooled row last
    divergences: list[Divergence] = field(default_factory=list)  # with warnings


def compare_runs(target: Path, bench: Path, limits: FixedLimits) -> tuple[list[RankComparison], list[str]]:
    """Compare two dumps, or two ranks' folders. Also return the reasons why the comparison is incomplete."""
    targets, benches = _rank_folders(target), _rank_folders(bench)
    if "" in targets or "" in benches:
        if len(targets) + len(benches) > 2:
            raise UserError("one path is a rank's folder, and the other holds several", "name two of one kind")
        targets, benches = {"": next(iter(targets.values()))}, {"": next(iter(benches.values()))}
    unmatched = _describe_one_sided(list(targets), list(benches))
    for side, other_side in ((target, bench), (bench, target)):
        folder = Path(os.path.abspath(side))  # `.` hides the folder's name
        root = folder.parent if re.fullmatch(r"rank[0-9]+", folder.name) else folder
        unmatched += filter(None, [describe_later_run(root, other_side)])
    comparisons = []
    for rank in (rank for rank in targets if rank in benches):
        own, other = _recorded_steps(targets[rank]), _recorded_steps(benches[rank])
        unmatched += _describe_one_sided(*([f"{rank} step {step}".strip() for step in side] for side in (own, other)))
        if steps := sorted(set(own) & set(other)):
            comparisons.append(_compare_rank(RankComparison(rank, steps), targets[rank], benches[rank], limits))
    if not comparisons:
        raise UserError(f"{target} and {bench} have no rank and step in common", "record the same ones on both sides")
    return comparisons, unmatched


def divergences_by_step(comparisons: list[RankComparison], verdict: Verdict = Verdict.ERROR) -> list[Divergence]:
    found = (divergence for own in comparisons for divergence in own.divergences if divergence.verdict is verdict)
    return sorted(found, key=lambda divergence: divergence.step)


def _describe_one_sided(targets: list[str], benches: list[str]) -> list[str]:
    sides = (("target", targets, set(benches)), ("bench", benches, set(targets)))
    return [f"{name} is only in the {side}" for side, own, other in sides for name in own if name not in other]


def _rank_folders(root: Path) -> dict[str, Path]:
    """Return a dump's rank folders by name. If `root` is itself a rank's folder, its name is empty."""
    if _recorded_steps(root):
        return {"": root}
    ranks = [path for path in root.glob("rank*") if re.fullmatch(r"rank[0-9]+", path.name)]
    if not ranks:
        cause = f"{root} holds no grad_summary_N.csv" if root.exists() else f"{root} does not exist"
        raise UserError(cause, remedy='name the "dump_path" of a run with the task "grad_probe", or a rank in it')
    return {path.name: path for path in sorted(ranks, key=natural_order)}


def _recorded_steps(rank: Path) -> list[int]:
    return sorted(int(match[1]) for path in rank.glob("*.csv") if (match := SUMMARY.fullmatch(path.name)))


def _compare_rank(result: RankComparison, target: Path, bench: Path, limits: FixedLimits) -> RankComparison:
    gradients: dict[int, dict[str, GradientPair]] = {}
    known: set[str] = set()  # the parameters that have had a gradient on both sides
    pooled = {}
    for step in result.steps:
        targets, benches = _read_summary(target, step), _read_summary(bench, step)
        if lone := _describe_one_sided(*([name for name in side if name not in known] for side in (targets, benches))):
            remedy = 'check that both train the same parameters, and record them with one "param_list"'
            raise UserError(f"at step {step}, the gradient of {lone[0]}", remedy)
        known |= targets.keys() & benches
        pairs = gradients[step] = {}
        for key in targets | benches:
            own, other = targets.get(key), benches.get(key)
            pairs[key] = GradientPair(own.summary if own else Summary(), other.summary if other else Summary())
            if own and other:
                flipped, shape = _count_flipped_directions(own.directions, other.directions)
                pairs[key] = pairs[key]._replace(flipped=flipped, shape=shape)
                result.similarities.setdefault(own.name, {})[step] = pairs[key].similarity
        elements = sum(math.prod(pairs[key].shape) for key in targets if key in benches)
        pooled[step] = (elements - sum(pair.flipped for pair in pairs.values())) / elements if elements else 1.0
    if not result.similarities:
        raise UserError(f"{target} lists no gradient", remedy='check "param_list", and that backward() runs')
    result.similarities[SUMMARY_ROW] = pooled
    result.divergences = find_divergences(gradients, result.rank, limits)
    return result


class _Stored(NamedTuple):
    name: str
    summary: Summary
    directions: Path


def _read_summary(rank: Path, step: int) -> dict[str, _Stored]:
    """Return a step's gradients by their names without wrappers such as DDP's `module`, if those are all different."""
    rows = _read_rows(rank, step)
    stored = {name: _Stored(name, row, directions_file(rank, step, name)) for name, row in rows.items()}
    bare = {without_wrappers(name): own for name, own in stored.items()}
    return bare if len(bare) == len(stored) else stored


def _read_rows(rank: Path, step: int) -> dict[str, Summary]:
    path = summary_file(rank, step)
    rows = {}
    for line, cells in read_whole_rows(path, _COLUMNS):
        if "MD5" in cells:
            raise UserError(f"{path} is of grad_level L0, which keeps no directions", remedy='record with "L1" or "L2"')
        if SUM_LABEL.fullmatch(cells[NAME]) and not directions_file(rank, step, cells[NAME]).exists():
            continue  # a row of sums, and not a parameter of that name
        try:
            rows[cells[NAME]] = Summary(float(cells["norm"]), *(_number_or_nan(cells.get(key)) for key in _EXTREMES))
        except ValueError:
            cause = f"{path}, line {line} is damaged: the norm {cells['norm']!r:.40} is not a number"
            raise UserError(cause, remedy="copy the file again as it was written") from None
    return rows


def _number_or_nan(cell: str | None) -> float:
    try:
        return float(cell or "nan")
    except ValueError:
        return math.nan


def _count_flipped_directions(target: Path, bench: Path) -> tuple[int, tuple[int, ...]]:
    """Return how many elements have different directions, and the gradient's shape."""
    arrays = []
    for path in (target, bench):
        try:
            arrays.append(locate_tensor(str(path)).read())
        except (TensorFileError, OSError) as error:
            cause = Malformed.from_error(error).reason
            raise UserError(f"cannot read {path}: {cause}", remedy="copy the whole dump") from None
    if arrays[0].shape != arrays[1].shape:
        shapes = f"{list(arrays[0].shape)}, and the bench's {list(arrays[1].shape)}"
        raise UserError(f"{target} has shape {shapes}", remedy="compare runs of one model, sharded in one way")
    return int(np.count_nonzero(arrays[0] != arrays[1])), arrays[0].shape
