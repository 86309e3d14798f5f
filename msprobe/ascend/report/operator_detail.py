"""The files of `msaccucmp.py compare -op`, which list every element of one tensor beside the bench's."""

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
    """Write the files, and return them with the CSV lines of the largest `absolute` and `relative` errors."""
    call, row = _find_row(table, request)
    target, bench, letters = _open_both(row)
    stem = re.sub(r"[/\\\0]", "_", f"{call.name[-200:]}_{request.slot.replace('.', '_')}")
    header = f"Index,{letters},NPUDump,GroundTruth,AbsoluteError,RelativeError"
    worst = {"absolute": WorstElements(request.top), "relative": WorstElements(request.top)}
    extremes = dict.fromkeys(worst, (math.inf, -math.inf))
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
            for kind, errors in (("absolute", compared.gaps), ("relative", _relative_errors(compared))):
                worst[kind].offer(compared, errors)
                low, high = extremes[kind]
                extremes[kind] = np.fmin.reduce(errors, initial=low), np.max(errors, initial=high)
            if request.rows_per_file:
                lines = _csv_lines(compared.elements(), target.shape)
                for place, line in enumerate(lines, int(compared.places[0])):
                    if place % request.rows_per_file == 0:
                        open_file.close()
                        files.append(folder / f"{stem}_{place}.csv")
                        file = open_file.enter_context(replacing(files[-1]))
                        file.write(f"{header}\n".encode())
                    file.write(f"{line}\n".encode())
        open_file.close()
        tops = {kind: [header, *_csv_lines(kept.elements(), target.shape)] for kind, kept in worst.items()}
        for kind, lines_of_top in tops.items():
            write(f"{stem}_{kind}_error_topn.csv", lines_of_top)
        facts = {"TotalCount": target.count, "NPUDump": call.name, "GroundTruth": call.originals_cell}
        facts["Format"] = letters
        for kind, (low, high) in extremes.items():
            facts |= {f"Min{kind.title()}Error": f"{low:.6f}", f"Max{kind.title()}Error": f"{high:.6f}"}
        write(f"{stem}_summary.txt", (printable(f"{key}:{value}") for key, value in facts.items()))
    return files, tops


def _find_row(table: Table, request: DetailRequest) -> tuple[OperatorCall, Row]:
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


def _open_both(row: Row) -> tuple[Readable, Readable, str]:
    """Return both tensors with channels first, and the letters of their axes. Weights keep the framework's order."""
    target, bench = row.target, row.bench
    assert isinstance(target, OperatorValue)
    for value in (target, bench):
        if value and isinstance(value.content, Malformed):
            raise TensorFileError(f"cannot read {value.file}: {value.content.reason}", value.content.remedy)
    if not (isinstance(bench, OperatorValue) and target.opener and bench.opener):
        raise UserError(f"{target.name} cannot be compared: {target.remark}", "choose another tensor")
    tensor, partner = target.opener(), bench.opener()
    if tensor.shape != partner.shape or not tensor.count:
        cause = f"{target.name} has shape {list(tensor.shape)}, and its partner {list(partner.shape)}"
        raise UserError(cause, "choose another tensor")
    if not tensor.shape:
        return tensor, partner, "ID"
    usual, own = "NCDHW" if len(tensor.shape) == 5 else "NCHW", target.layout
    if sorted(own) != sorted(usual):
        return tensor, partner, " ".join(usual)
    if target.device and target.device.layout == "FRACTAL_Z":
        return tensor, partner, " ".join(own)
    axes = tuple(map(own.index, usual))
    return permuted(tensor, axes), permuted(partner, axes), " ".join(usual)


def _relative_errors(compared: ComparedBlock) -> Array:
    """Return each element's relative error: 0 where the ground truth is 0, and NaN where one side alone is finite."""
    with np.errstate(all="ignore"):
        is_exempt = (compared.gaps == 0) | ((compared.bench == 0) & np.isfinite(compared.gaps))
        return np.where(is_exempt, 0.0, compared.gaps / np.abs(compared.bench))


def _csv_lines(elements: list[Element], shape: tuple[int, ...]) -> Iterator[str]:
    """Yield a line for each element. A tab follows each number, so that a spreadsheet shows all its digits."""
    padded = (*shape, *[1] * (4 - len(shape))) if shape else (1,)
    axes = np.unravel_index([element.place for element in elements], padded)
    for (place, target, bench, gap), *index in zip(elements, *(axis.tolist() for axis in axes), strict=True):
        ratio = gap / abs(bench) if bench else math.nan
        relative = f"{ratio:.6f}\t" if math.isfinite(ratio) else "-"
        yield f"{place},{' '.join(map(str, index))},{target:.6f}\t,{bench:.6f}\t,{gap:.6f}\t,{relative}"
