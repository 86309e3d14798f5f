"""Every element of one tensor of one Ascend operator beside its partner, in the files of `msaccucmp.py compare -op`."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msprobe.ascend.compare.operator_records import OperatorCall, OperatorValue
from msprobe.ascend.files.dump_names import in_file_names
from msprobe.ascend.report.operator_sheet import operator_pairs
from msprobe.comparison.results import Row, Table
from msprobe.core.errors import TensorFileError, UserError
from msprobe.core.files.output import replacing, writing_into
from msprobe.core.statistics.elements import ComparedBlock, Element, WorstElements, compare_elements
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.text import printable
from msprobe.dump.model import Malformed
from msprobe.formats.lazy import Readable, permuted
from msprobe.formats.tensor_files.writers import write_npy


class DetailRequest(NamedTuple):
    operator: str
    slot: str
    top: int
    rows_per_file: int | None  # None: no file of all elements


def write_detail(table: Table, request: DetailRequest, folder: Path) -> tuple[list[Path], dict[str, list[str]]]:
    """The files, and the lines of the worst elements by `absolute` and `relative`."""
    call, row = _find(table, request)
    target, bench, letters = _open(row)
    stem = re.sub(r"[/\\\0]", "_", f"{call.name[-200:]}_{request.slot.replace('.', '_')}")
    header = f"Index,{letters},NPUDump,GroundTruth,AbsoluteError,RelativeError"
    worst = {"absolute": WorstElements(request.top), "relative": WorstElements(request.top)}
    extremes = {"Absolute": [math.inf, -math.inf], "Relative": [math.inf, -math.inf]}
    files = [folder / f"{stem}.npy"]

    def write(name: str, lines: Iterable[str]) -> None:
        files.append(folder / name)
        with replacing(files[-1]) as file:
            file.write("".join(f"{line}\n" for line in lines).encode())

    with writing_into(folder), ExitStack() as open_file:
        for earlier in folder.iterdir():
            if re.fullmatch(rf"{re.escape(stem)}_[0-9]+\.csv", earlier.name):
                earlier.unlink()
        with replacing(files[0]) as file:
            write_npy(file, target)
        for compared in compare_elements(target.blocks(), bench.blocks()):
            ratios = _ratios(compared)
            for (kind, errors), bounds in zip(
                {"absolute": compared.gaps, "relative": ratios}.items(), extremes.values(), strict=True
            ):
                worst[kind].offer(compared, errors)
                bounds[:] = np.fmin.reduce(errors, initial=bounds[0]), np.max(errors, initial=bounds[1])
            if request.rows_per_file:
                lines = _lines(compared.elements(), target.shape)
                for place, line in enumerate(lines, int(compared.places[0])):
                    if place % request.rows_per_file == 0:
                        open_file.close()
                        files.append(folder / f"{stem}_{place}.csv")
                        file = open_file.enter_context(replacing(files[-1]))
                        file.write(f"{header}\n".encode())
                    file.write(f"{line}\n".encode())
        open_file.close()
        tops = {kind: [header, *_lines(kept.elements(), target.shape)] for kind, kept in worst.items()}
        for kind, lines_of_top in tops.items():
            write(f"{stem}_{kind}_error_topn.csv", lines_of_top)
        facts = {"TotalCount": target.count, "NPUDump": call.name, "GroundTruth": call.originals_cell}
        facts["Format"] = letters
        for kind, (low, high) in extremes.items():
            facts |= {f"Min{kind}Error": f"{low:.6f}", f"Max{kind}Error": f"{high:.6f}"}
        write(f"{stem}_summary.txt", (printable(f"{key}:{value}") for key, value in facts.items()))
    return files, tops


def _find(table: Table, request: DetailRequest) -> tuple[OperatorCall, Row]:
    pairs = operator_pairs(table)
    named = [item for item in pairs if item[0].name == request.operator]
    named = named or [item for item in pairs if in_file_names(item[0].name) == in_file_names(request.operator)]
    if not named:
        raise UserError(f"there is no operator {request.operator}", "take a name from the table's NPUDump column")
    call, pair = named[0]
    rows = {row.target.slot: row for row in pair.rows}
    if request.slot not in rows:
        remedy = f"choose among {', '.join(rows)}" if rows else "choose another operator"
        raise UserError(f"{call.name} has no {request.slot}{f': {call.remark}' if call.remark else ''}", remedy)
    return call, rows[request.slot]


def _open(row: Row) -> tuple[Readable, Readable, str]:
    """Both sides with their channels first, and the letters of the axes. Weights stay as the framework has them."""
    target, bench = row.target, row.bench
    assert isinstance(target, OperatorValue)
    for value in (target, bench):
        if value and isinstance(value.content, Malformed):
            raise TensorFileError(f"cannot read {value.file}: {value.content.reason}", value.content.remedy)
    if not (isinstance(bench, OperatorValue) and target.opener and bench.opener):
        raise UserError(f"{target.name} cannot be compared: {target.remark}", "choose another tensor")
    ours, theirs = target.opener(), bench.opener()
    if ours.shape != theirs.shape or not ours.count:
        raise UserError(
            f"{target.name} has shape {list(ours.shape)}, and its partner {list(theirs.shape)}", "choose another tensor"
        )
    if not ours.shape:
        return ours, theirs, "ID"
    usual, own = "NCDHW" if len(ours.shape) == 5 else "NCHW", target.layout
    if sorted(own) != sorted(usual):
        return ours, theirs, " ".join(usual)
    if target.device and target.device.layout == "FRACTAL_Z":
        return ours, theirs, " ".join(own)
    axes = tuple(map(own.index, usual))
    return permuted(ours, axes), permuted(theirs, axes), " ".join(usual)


def _ratios(compared: ComparedBlock) -> Array:
    """0 where the ground truth is 0, since there is no relative error; NaN where only one side is finite."""
    with np.errstate(all="ignore"):
        is_exempt = (compared.gaps == 0) | ((compared.bench == 0) & np.isfinite(compared.gaps))
        return np.where(is_exempt, 0.0, compared.gaps / np.abs(compared.bench))


def _lines(elements: list[Element], shape: tuple[int, ...]) -> Iterator[str]:
    """A tab follows each number, so that a spreadsheet shows all its digits."""
    padded = (*shape, *[1] * (4 - len(shape))) if shape else (1,)
    axes = np.unravel_index([element.place for element in elements], padded)
    for (place, target, bench, gap), *index in zip(elements, *(axis.tolist() for axis in axes), strict=True):
        ratio = gap / abs(bench) if bench else math.nan
        relative = f"{ratio:.6f}\t" if math.isfinite(ratio) else "-"
        yield f"{place},{' '.join(map(str, index))},{target:.6f}\t,{bench:.6f}\t,{gap:.6f}\t,{relative}"
