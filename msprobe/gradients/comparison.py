"""Two runs' gradients: how many of their directions agree, and where they first diverge."""

import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msprobe.core.errors import TensorFileError, UserError
from msprobe.core.text import natural_order
from msprobe.dump.model import Malformed
from msprobe.dump.read.later_runs import describe_later_run
from msprobe.formats.tables.headers import SUM_LABEL, Columns
from msprobe.formats.tables.read_table import read_whole_rows
from msprobe.formats.tensor_files.registry import locate_tensor
from msprobe.gradients.gradient_folders import NAME, SUMMARY, directions_file, summary_file

SUMMARY_ROW = "summary"
# Rounding in bfloat16 flips about 1% of a clean model's directions, and moves its norms by less than that.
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
        return ", ".join(filter(None, [f"step {self.step}", self.rank, f"{self.parameter}: {self.reason}"]))


@dataclass(slots=True)
class RankComparison:
    rank: str  # its folder's name, or nothing where two ranks' folders were given
    steps: list[int]
    similarities: dict[str, dict[int, float]] = field(default_factory=dict)  # by parameter, and the pooled row last
    divergences: list[Divergence] = field(default_factory=list)  # by step, then in the order of the backward pass


def compare_runs(target: Path, bench: Path, limits: Limits) -> tuple[list[RankComparison], list[str]]:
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


def divergences_by_step(comparisons: list[RankComparison]) -> list[Divergence]:
    return sorted((divergence for own in comparisons for divergence in own.divergences), key=lambda d: d.step)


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


def _compare_rank(result: RankComparison, target: Path, bench: Path, limits: Limits) -> RankComparison:
    pooled = {}
    for step in result.steps:
        targets, benches = _read_norms(target, step), _read_norms(bench, step)
        new = ([name for name in side if name not in result.similarities] for side in (targets, benches))
        if lone := _describe_one_sided(*new):
            remedy = 'check that both train the same parameters, and record them with one "param_list"'
            raise UserError(f"at step {step}, the gradient of {lone[0]}", remedy)
        noise = _NOISE_SHARE * max(filter(math.isfinite, benches.values()), default=0)
        equal = elements = 0
        one_sided = sorted(targets.keys() ^ benches)
        found = [Divergence(step, result.rank, name, "it has a gradient on one side only") for name in one_sided]
        for name, norm in ((name, norm) for name, norm in targets.items() if name in benches):
            same, count = _count_equal_directions(*(directions_file(side, step, name) for side in (target, bench)))
            equal, elements = equal + same, elements + count
            similarity = result.similarities.setdefault(name, {})[step] = same / count if count else 1.0
            if reason := _why_it_diverges(similarity, count - same, norm, benches[name], noise, limits):
                found.append(Divergence(step, result.rank, name, reason))
        result.divergences += reversed(found)
        pooled[step] = equal / elements if elements else 1.0
    if not result.similarities:
        raise UserError(f"{target} lists no gradient", remedy='check "param_list", and that backward() runs')
    result.similarities[SUMMARY_ROW] = pooled
    return result


def _why_it_diverges(similarity: float, flipped: int, target: float, bench: float, noise: float, limits: Limits) -> str:
    if target <= noise and bench <= noise:
        return ""
    reasons = []
    if similarity < limits.similarity and flipped > 1:  # one element near zero is 25% of a small bias
        reasons.append(f"{1 - similarity:.1%} of its directions differ")
    if not abs(target - bench) <= limits.norm * bench or math.isinf(bench):
        reasons.append(f"its norm is {target:.4g}, against {bench:.4g}")
    return ", and ".join(reasons)


def _read_norms(rank: Path, step: int) -> dict[str, float]:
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


def _count_equal_directions(target: Path, bench: Path) -> tuple[int, int]:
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
    return int(np.count_nonzero(arrays[0] == arrays[1])), arrays[0].size
