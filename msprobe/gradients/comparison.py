"""Two runs' gradients: how many of their directions agree, and where they first diverge."""

import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msprobe.core.errors import TensorFileError, UserError
from msprobe.dump.read.later_runs import describe_later_run
from msprobe.formats.tables.headers import Columns
from msprobe.formats.tables.lines import SUM_LABEL
from msprobe.formats.tables.read_table import read_whole_rows
from msprobe.formats.tensor_files.registry import locate_tensor
from msprobe.gradients.gradient_folders import NAME, SUMMARY, directions_file, summary_file

SUMMARY_ROW = "summary"
# Rounding in bfloat16 turns about 1% of a clean model's directions, and moves its norms by less than that.
MIN_SIMILARITY, NORM_TOLERANCE = 0.98, 0.02
_NOISE_SHARE = 1e-5  # of the step's largest norm: below it a gradient is zero but for rounding, as a key's bias has
_COLUMNS = Columns((NAME, "MD5", "max", "min", "norm"), [(NAME, "norm")], numbers=("max", "min", "norm"))


class Limits(NamedTuple):
    similarity: float = MIN_SIMILARITY
    norm: float = NORM_TOLERANCE


class Divergence(NamedTuple):
    step: int
    rank: str
    parameter: str
    reason: str

    def __str__(self) -> str:
        return f"step {self.step}, {self.rank}{', ' * bool(self.rank)}{self.parameter}: {self.reason}"


@dataclass(slots=True)
class RankComparison:
    rank: str  # its folder's name, or nothing where two ranks' folders were given
    steps: list[int]
    similarities: dict[str, dict[int, float]] = field(default_factory=dict)  # by parameter, and the pooled row last
    divergences: list[Divergence] = field(default_factory=list)  # by step, then in the order of the backward pass


def compare_runs(target: Path, bench: Path, limits: Limits) -> tuple[list[RankComparison], list[str]]:
    """Each path is a dump or one rank's folder. It also returns why the comparison is incomplete."""
    ours, theirs = _ranks(target), _ranks(bench)
    if "" in ours or "" in theirs:
        if len(ours) + len(theirs) > 2:
            raise UserError("one path is a rank's folder, and the other holds several", "name two of one kind")
        ours, theirs = {"": next(iter(ours.values()))}, {"": next(iter(theirs.values()))}
    unmatched = _one_sided(list(ours), list(theirs))
    for side, other_side in ((target, bench), (bench, target)):
        folder = Path(os.path.abspath(side))  # `.` hides the folder's name
        root = folder.parent if re.fullmatch(r"rank[0-9]+", folder.name) else folder
        unmatched += filter(None, [describe_later_run(root, other_side)])
    comparisons = []
    for rank in (rank for rank in ours if rank in theirs):
        own, other = _steps(ours[rank]), _steps(theirs[rank])
        unmatched += _one_sided(*([f"{rank} step {step}".strip() for step in side] for side in (own, other)))
        if steps := sorted(set(own) & set(other)):
            comparisons.append(_compare_rank(RankComparison(rank, steps), ours[rank], theirs[rank], limits))
    if not comparisons:
        raise UserError(f"{target} and {bench} have no rank and step in common", "record the same ones on both sides")
    return comparisons, unmatched


def _one_sided(ours: list[str], theirs: list[str]) -> list[str]:
    sides = (("target", ours, set(theirs)), ("bench", theirs, set(ours)))
    return [f"{name} is only in the {side}" for side, own, other in sides for name in own if name not in other]


def _ranks(root: Path) -> dict[str, Path]:
    folders = [path for path in root.glob("rank*") if re.fullmatch(r"rank[0-9]+", path.name)]
    ranks = {"": root} if _steps(root) else {path.name: path for path in sorted(folders, key=lambda p: int(p.name[4:]))}
    if not ranks:
        cause = f"{root} holds no grad_summary_N.csv" if root.exists() else f"{root} does not exist"
        raise UserError(cause, remedy='name the "dump_path" of a run with the task "grad_probe", or a rank in it')
    return ranks


def _steps(rank: Path) -> list[int]:
    return sorted(int(match[1]) for path in rank.glob("*.csv") if (match := SUMMARY.fullmatch(path.name)))


def _compare_rank(result: RankComparison, target: Path, bench: Path, limits: Limits) -> RankComparison:
    pooled = {}
    for step in result.steps:
        ours, theirs = _norms(target, step), _norms(bench, step)
        if strangers := _one_sided(*([n for n in side if n not in result.similarities] for side in (ours, theirs))):
            remedy = 'check that both train the same parameters, and record them with one "param_list"'
            raise UserError(f"at step {step}, the gradient of {strangers[0]}", remedy)
        noise = _NOISE_SHARE * max(filter(math.isfinite, theirs.values()), default=0)
        equal = elements = 0
        found = [
            Divergence(step, result.rank, n, "it has a gradient on one side only") for n in sorted(ours.keys() ^ theirs)
        ]
        for name, norm in ((name, norm) for name, norm in ours.items() if name in theirs):
            same, count = _equal_directions(*(directions_file(side, step, name) for side in (target, bench)))
            equal, elements = equal + same, elements + count
            similarity = result.similarities.setdefault(name, {})[step] = same / count if count else 1.0
            if reason := _why_it_diverges(similarity, count - same, norm, theirs[name], noise, limits):
                found.append(Divergence(step, result.rank, name, reason))
        result.divergences += reversed(found)
        pooled[step] = equal / elements if elements else 1.0
    if not result.similarities:
        raise UserError(f"{target} lists no gradient", remedy='check "param_list", and that backward() runs')
    result.similarities[SUMMARY_ROW] = pooled
    return result


def _why_it_diverges(similarity: float, turned: int, ours: float, theirs: float, noise: float, limits: Limits) -> str:
    if ours <= noise and theirs <= noise:
        return ""
    is_turned = similarity < limits.similarity and turned > 1  # one element near zero is 25% of a small bias
    reasons = [f"{1 - similarity:.1%} of its directions differ"] * is_turned
    if not abs(ours - theirs) <= limits.norm * theirs or math.isinf(theirs):
        reasons.append(f"its norm is {ours:.4g}, against {theirs:.4g}")
    return ", and ".join(reasons)


def _norms(rank: Path, step: int) -> dict[str, float]:
    path = summary_file(rank, step)
    norms = {}
    for line, cells in read_whole_rows(path, _COLUMNS):
        if "MD5" in cells:
            raise UserError(f"{path} is of grad_level L0, which keeps no directions", remedy='record with "L1" or "L2"')
        if SUM_LABEL.fullmatch(cells[NAME]) and not directions_file(rank, step, cells[NAME]).exists():
            continue  # a row of sums, and not a parameter of that name
        try:
            norms[cells[NAME]] = float(cells["norm"])
        except ValueError:
            cause = f"{path}, line {line} is damaged: the norm {cells['norm']!r:.40} is not a number"
            raise UserError(cause, remedy="copy the file again as it was written") from None
    return norms


def _equal_directions(target: Path, bench: Path) -> tuple[int, int]:
    arrays = []
    for path in (target, bench):
        try:
            arrays.append(locate_tensor(str(path)).read())
        except (TensorFileError, OSError) as error:
            cause = error.cause if isinstance(error, TensorFileError) else error.strerror
            raise UserError(f"cannot read {path}: {cause}", remedy="copy the whole dump") from None
    if arrays[0].shape != arrays[1].shape:
        shapes = f"{list(arrays[0].shape)}, and the bench's {list(arrays[1].shape)}"
        raise UserError(f"{target} has shape {shapes}", remedy="compare runs of one model, sharded in one way")
    return int(np.count_nonzero(arrays[0] == arrays[1])), arrays[0].size
