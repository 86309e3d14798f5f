"""`vc` on two trees of `.npy` files that `cad` wrote: `OPERATOR/TIME/FILE.npy`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msprobe.ascend.files.dump_names import parse_dump_name
from msprobe.core.dtypes import FLOAT64
from msprobe.core.errors import UserError
from msprobe.core.files.reading import walk
from msprobe.core.statistics.elements import compare_elements
from msprobe.formats.lazy import Readable
from msprobe.inspection.distribution import describe
from msprobe.inspection.opening import Reading, open_tensor

COLUMNS = (
    *("NPU File Name", "Bench File Name", "Mean", "Bench Mean", "Md5 Consistency"),
    *("Max Abs Error", "Max Relative Error", "Reason"),
)
_SLOT = re.compile(r"\.((?:input|output)\.[0-9]+)\.")
_Place = tuple[tuple[str, ...], int, str]  # the operator's folder, which of its runs, the slot


class FilePair(NamedTuple):
    target: str
    bench: str
    mean: float | None = None
    bench_mean: float | None = None
    is_identical: bool = False
    max_abs: float | None = None
    max_relative: float | None = None
    reason: str = ""  # why it was not compared


def holds_dumps(root: Path) -> bool:
    return any(parse_dump_name(name) or name.isdecimal() for _, names in walk(root) for name in names)


def compare_trees(target: Path, bench: Path) -> Iterator[FilePair]:
    target_files, bench_files = _files_by_place(target), _files_by_place(bench)
    if target.samefile(bench):
        raise UserError(f"both sides are {target}", remedy="name two folders")
    for place in target_files | bench_files:
        for own, other in zip_longest(target_files.get(place, ()), bench_files.get(place, ())):
            row = FilePair(own.name if own else "", other.name if other else "")
            if not (own and other):
                yield row._replace(reason=f"only the {'target' if own else 'bench'} has it")
                continue
            try:
                yield _with_metrics(row, open_tensor(own, Reading()).tensor, open_tensor(other, Reading()).tensor)
            except UserError as error:
                yield row._replace(reason=error.cause)


def _with_metrics(row: FilePair, target: Readable, bench: Readable) -> FilePair:
    row = row._replace(mean=describe(target).with_nonfinite()[2], bench_mean=describe(bench).with_nonfinite()[2])
    if target.shape != bench.shape:
        return row._replace(reason=f"shape {list(target.shape)} against {list(bench.shape)}")
    largest = np.zeros(2)
    for compared in compare_elements(target.blocks(), bench.blocks()):
        with np.errstate(all="ignore"):
            sizes = np.where(compared.bench == 0, bench.dtype.epsilon or FLOAT64.epsilon, np.abs(compared.bench))
            ratios = np.where(compared.gaps == 0, 0, compared.gaps / sizes)
        largest = np.maximum(largest, [compared.gaps.max(), ratios.max()])  # it keeps a NaN
    same_bytes = (a.tobytes() == b.tobytes() for a, b in zip(target.blocks(), bench.blocks(), strict=True))
    is_identical = target.dtype == bench.dtype and not largest[0] and all(same_bytes)
    max_abs, max_relative = largest.tolist()
    return row._replace(is_identical=is_identical, max_abs=max_abs, max_relative=max_relative)


def _files_by_place(root: Path) -> dict[_Place, list[Path]]:
    """Group the files by operator, run and slot, since times and task numbers differ between the sides."""
    runs: defaultdict[tuple[str, ...], list[tuple[float, list[Path]]]] = defaultdict(list)
    for folder, names in walk(root):
        parts = folder.relative_to(root).parts
        is_time = bool(parts) and parts[-1].isdecimal()
        if files := [folder / name for name in names if name.endswith(".npy")]:
            runs[parts[:-1] if is_time else parts].append((int(parts[-1]) if is_time else -math.inf, files))
    if not runs:
        raise UserError(
            f"{root} holds no dump and no .npy file", remedy="name a folder of dumps, or one that cad wrote"
        )
    places: defaultdict[_Place, list[Path]] = defaultdict(list)
    for operator, timed in runs.items():
        for turn, (_, files) in enumerate(sorted(timed)):
            for file in files:
                places[operator, turn, _slot_of(file.name)].append(file)
    return places


def _slot_of(name: str) -> str:
    slot = _SLOT.search(name)
    dump = slot and parse_dump_name(name[: slot.start()])
    return f"{dump.operator if dump else ''}.{slot[1]}" if slot else ""
