"""`msprobe overflow`: listing the first operators for which the device reported an overflow, with their tensors."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msprobe.ascend.compare.fitting import in_default_layout
from msprobe.ascend.convert.batch import record_long_names
from msprobe.ascend.convert.conversion_options import ConversionOptions, ConversionResult
from msprobe.ascend.convert.one_file import convert_file
from msprobe.ascend.files.device_tensor import DeviceTensor
from msprobe.ascend.files.dump_names import DumpName, list_folder, parse_dump_name
from msprobe.ascend.files.overflow_records import Overflow, list_overflows, read_record
from msprobe.ascend.files.slices import read_operator
from msprobe.core.errors import TensorFileError, UserError
from msprobe.core.files.output import ResultFolder
from msprobe.dump.model import Malformed
from msprobe.dump.read.describe_files import statistics_of


class _File(NamedTuple):
    path: Path
    name: str
    parsed: DumpName


class OverflowSummary(NamedTuple):
    lines: list[str]
    file: Path
    problems: list[str]
    unseen: int  # how many later records were left out


def summarize_overflows(folder: Path, output: Path, count: int) -> OverflowSummary:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder", remedy="name the folder that holds the Opdebug.* files")
    listing = list_folder(folder)
    files = [_File(path, name, parsed) for path, name in listing.items() if (parsed := parse_dump_name(name))]
    records = sorted((file for file in files if file.parsed.is_overflow_record), key=lambda file: file.parsed.time)
    if not records:
        raise UserError(
            f"{folder} holds no overflow record, a file named Opdebug.*",
            remedy="dump with overflow detection on; for a dump.json, use msprobe overflow_check",
        )
    lines: list[str] = []
    problems: list[str] = []
    converted = ConversionResult()
    with ResultFolder(output) as results:
        for number, record in enumerate(records[:count], 1):
            lines.append(f"{'=' * 49}[{number}]{'=' * 50}")
            converted.add(convert_file(record.path, record.name, output, ConversionOptions()))
            try:
                lines += _describe_record(record, files, output, converted, problems)
            except (TensorFileError, OSError) as error:
                problems.append(f"{record.path}: {Malformed.from_error(error).reason}")
                lines.append(problems[-1])
        record_long_names(converted.long_names)
        final = results.write("overflow_summary", "txt", "\n".join(lines) + "\n")
    problems += [error.cause for errors in converted.failures.values() for error in errors]
    return OverflowSummary(lines, final, list(dict.fromkeys(problems)), max(len(records) - count, 0))


def _describe_record(
    record: _File, files: list[_File], output: Path, converted: ConversionResult, problems: list[str]
) -> Iterator[str]:
    outputs = read_operator(str(record.path), record.parsed).outputs
    overflows = [overflow for tensor in outputs for overflow in list_overflows(read_record(tensor))]
    operator = _find_operator_dump(record, overflows, files)
    yield f"[{operator.parsed.type}] {operator.parsed.operator}" if operator else "[?] its operator has no dump here"
    for unit, task, stream, status, _, _ in overflows:
        yield f" [{unit}][TaskId:{task}][StreamId:{stream}][Status:{status}]"
    yield f" [timestamp:{record.parsed.time}]"
    if operator is None:
        problems.append(f"{record.path}: no dump has its task and stream")
        return
    converted.add(convert_file(operator.path, operator.name, output, ConversionOptions()))
    for slot, tensor in read_operator(str(operator.path), operator.parsed).tensors().items():
        yield f" {operator.name}.{slot}.npy"
        yield f" -{_describe_tensor(tensor)}"


def _find_operator_dump(record: _File, overflows: list[Overflow], files: list[_File]) -> _File | None:
    """Return the dump of the record's task. A task runs in every step, so take the one nearest in time."""

    def matches(name: DumpName, task: int, stream: int | None, context: int | None, thread: int | None) -> bool:
        pairs = ((name.stream, stream), (name.context, context), (name.thread, thread))
        return name.task == task and all(None in pair or pair[0] == pair[1] for pair in pairs)

    own = record.parsed
    places = [(o.task, o.stream, o.context, o.thread) for o in overflows]
    for place in (*places, (own.task, own.stream, None, None)):
        if found := [file for file in files if not file.parsed.is_overflow_record and matches(file.parsed, *place)]:
            return min(found, key=lambda file: abs(file.parsed.time - own.time))
    return None


def _describe_tensor(tensor: DeviceTensor) -> str:
    """Return a line with the stored shape, and with statistics that leave the padding out."""
    try:
        values = in_default_layout(tensor, None, {}).opener()
        high, low, mean = statistics_of(values)[:3] if values.count else (math.nan,) * 3
    except TensorFileError as error:
        return f"[{error.cause}]"
    # With the digits that the dtype holds, as NumPy prints them: the largest float16 shows as 65500.0.
    kind = {"float16": np.float16, "float32": np.float32}.get(tensor.dtype.name, np.float64)
    numbers = (f"[{name}: {float(str(kind(x)))}]" for name, x in (("Max", high), ("Min", low), ("Mean", mean)))
    return f"[Format: {tensor.layout}] [Shape: {tensor.shape}] [Dtype: {tensor.dtype.name}] {' '.join(numbers)}"
