"""Estimating from row sums how many tokens of a result are off, where there are no tensors. This runs in a worker."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from msprobe.comparison.arrange.rank_runs import Part
from msprobe.comparison.arrange.shards.piece_sums import sums_of_rows
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.row_sums import ALTERNATING_SUM, MOMENT, NORM, SUM
from msprobe.diagnosis.routers.kept_tokens import describe_wrong_tokens, relative_errors
from msprobe.diagnosis.routers.tokens import has_kept_its_size
from msprobe.diagnosis.tolerances import CLEAR, MARGIN, OPAQUE_GAIN
from msprobe.dump.model import Tensor, Value, dtype_of
from msprobe.dump.read.dump_json import read_dump
from msprobe.dump.read.records import RecordReader

Names = tuple[str, str]  # of a row's values, the target's and the bench's


class _Sums(NamedTuple):
    target: Array
    bench: Array

    @property
    def gaps(self) -> Array:
        """The norm of each token's error. The sums are three projections of it, of which the moment is the shortest."""
        squares = np.square(self.target - self.bench)
        size: Array = np.sqrt((squares[:, SUM] + squares[:, ALTERNATING_SUM] + 12 * squares[:, MOMENT]) / 3)
        return size

    @property
    def errors(self) -> Array:
        return np.nan_to_num(self.gaps / self.bench[:, NORM])


def estimate_tipped_tokens(
    target: str, bench: str, questions: Sequence[tuple[Names, Names | None, float]]
) -> list[int | None]:
    """Do as `count_tipped_tokens` for each result, its input and its allowed error. A result without sums gives 0."""
    wanted = {name for result, given, _ in questions for name in (*result, *(given or ()))}
    own, other = _read_sums(Path(target), wanted), _read_sums(Path(bench), wanted)

    def sums_of(names: Names | None) -> _Sums | None:
        return _Sums(own[names[0]], other[names[1]]) if names and names[0] in own and names[1] in other else None

    with np.errstate(all="ignore"):
        return [_count(sums_of(result), sums_of(given), allowed) for result, given, allowed in questions]


def check_kept_tokens(
    target: str, bench: str, questions: Sequence[tuple[Names, Names, list[Names], float]]
) -> list[str | None]:
    """Do as `describe_wrong_tokens` for each result, its input, its choices and its epsilon, if all have sums."""
    wanted = {name for result, given, choices, _ in questions for names in (result, given, *choices) for name in names}
    own, other = _read_sums(Path(target), wanted), _read_sums(Path(bench), wanted)

    def check(result: Names, given: Names, choices: list[Names], epsilon: float) -> str | None:
        if not all(names[0] in own and names[1] in other for names in (result, given, *choices)):
            return None
        sums = (_Sums(own[names[0]], other[names[1]]) for names in (result, given))
        errors, given_errors = (relative_errors(each.gaps, each.bench[:, NORM]) for each in sums)
        indices = [(own[names[0]][:, SUM], other[names[1]][:, SUM]) for names in choices]
        return describe_wrong_tokens(errors, given_errors, indices, epsilon, spread=CLEAR)

    with np.errstate(all="ignore"):
        return [check(*question) for question in questions]


def _count(result: _Sums | None, given: _Sums | None, allowed: float) -> int | None:
    if result is None:
        return 0
    is_off = result.errors > CLEAR * allowed + (MARGIN * OPAQUE_GAIN * given.errors if given else 0)
    return int(is_off.sum()) if has_kept_its_size(result.target[is_off, NORM] / result.bench[is_off, NORM]) else None


def _read_sums(path: Path, names: set[str]) -> dict[str, Array]:
    """Read the dump again, since the places of its row sums are not kept for twins."""
    found = {}

    def keep(value: Value, leaf: dict[str, Any]) -> None:
        if value.name in names and "row_sums" in leaf and type(tensor := value.content) is Tensor:
            offset, kept = map(int, leaf["row_sums"])
            part = Part(value.slot, value.slot, value.role, tensor, 0, str(path.parent), None, (offset, kept), None)
            axes = len(tensor.shape) if dtype_of(tensor).is_exact else len(tensor.shape) - 1  # indices are kept whole
            if (sums := sums_of_rows(part, tuple(range(axes)))) and not sums.is_coarse:
                found[value.name] = sums.rows

    read_dump(path, records=RecordReader(keep))
    return found
