"""MindSpore's graph mode: a `.npy` file for each input and output of a kernel, or a line of `statistic.csv`."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msprobe.core.errors import UserError
from msprobe.core.pool import Pool
from msprobe.dump.bare_files import KERNEL_FILE, STATISTICS_FILE
from msprobe.dump.layout import DumpFile
from msprobe.dump.loose import describe_values
from msprobe.dump.model import BareValue, Call, Dump, Format, Malformed, Mode, Phase, Role, Statistic, Tensor
from msprobe.formats.ascend.names import read_long_names
from msprobe.formats.csv_lines import csv_lines

_POSITIONAL_COLUMNS = 7  # Op Type, Op Name, Task ID, Stream ID, Timestamp, IO, Slot
_STATISTICS = ("max value", "min value", "avg value", "l2norm value")
_WORDS: dict[str, Statistic] = {"": None, "null": None, "none": None, "n/a": None, "false": 0.0, "true": 1.0}
_SHAPE = re.compile(r"[(\[]? *([0-9]{1,18} *(, *|(?=[)\]]|$))){0,64}[)\]]?")
_RECORD_AGAIN = "copy the file again as MindSpore wrote it, or record again"


class _Record(NamedTuple):
    time: float
    type: str
    kernel: str  # `OpName.TaskId`
    value: BareValue


def read_graph(file: DumpFile, pool: Pool) -> Dump:
    """All the graphs of one rank's step. Where there are `.npy` files, the statistics are not needed."""
    dump = Dump(file.path, Mode.TENSOR, [], file.path, framework="mindspore", format=Format.GRAPH)
    try:
        files = [found for folder in file.parts for found in _tensor_records(folder, dump)]
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}", "check its permissions") from None
    describe_values([(record.value, dtype, size) for record, dtype, size in files], pool)
    records = [record for record, _, _ in files]
    with_tensors = {os.path.dirname(record.value.file or "") for record in records}
    for folder in file.parts:
        table = folder / STATISTICS_FILE
        if os.path.abspath(folder) not in with_tensors and os.path.lexists(table):
            if with_tensors:
                dump.skipped.append(f"{table} was not compared: the step's other graphs have tensors")
            else:
                dump.mode = Mode.STATISTICS
                records += _statistics_records(table, dump)
    dump.calls = _calls(records)
    return dump


def _calls(records: list[_Record]) -> list[Call]:
    """A slot that comes again begins the kernel's next run. Time stamps cannot tell: each tensor may have its own."""
    calls: dict[tuple[str, int], Call] = {}
    seen: Counter[tuple[str, str]] = Counter()
    for record in sorted(records, key=lambda record: record.time):
        run = seen[record.kernel, record.value.slot]
        seen[record.kernel, record.value.slot] += 1
        if (record.kernel, run) not in calls:
            name = f"{record.kernel}#{run + 1}" if run else record.kernel
            calls[record.kernel, run] = Call(name, f"Kernel.{record.type}", len(calls), Phase.FORWARD, [])
        calls[record.kernel, run].values.append(record.value)
    for call in calls.values():
        call.values.sort(key=lambda value: (value.role is Role.OUTPUT, len(value.slot), value.slot))
    return list(calls.values())


def _tensor_records(folder: Path, dump: Dump) -> Iterator[tuple[_Record, str | None, int]]:
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    long_names = read_long_names(folder)
    for name in names:
        path = os.path.abspath(folder / name)
        if match := KERNEL_FILE.fullmatch(long_names.get(name, name)):
            value = BareValue(path, f"{match['side']}.{match['slot']}", Role(match["side"]), None, path)
            record = _Record(float(match["time"]), match["type"], f"{match['name']}.{match['task']}", value)
            yield record, match["dtype"], os.lstat(path).st_size
        elif name.endswith(".npy"):
            dump.skipped.append(f"{folder / name} was not compared: its name is not that of a kernel's tensor")


def _statistics_records(path: Path, dump: Dump) -> Iterator[_Record]:
    lines = csv_lines(path)
    first_line, header = next(lines, (1, []))
    columns = [name.lower() for name in header]
    if not {"data type", "shape"} <= set(columns[_POSITIONAL_COLUMNS:]):
        raise UserError(
            f'{path}, line {first_line}: it is not MindSpore\'s header, with commas, "Data Type" and "Shape"',
            _RECORD_AGAIN,
        )
    for number, cells in lines:
        if cells == header:
            continue
        try:
            kind, name, task, _, time, side, slot = cells[:_POSITIONAL_COLUMNS]
            role, moment = {"input": Role.INPUT, "output": Role.OUTPUT}[side], float(time)
            # A comma may end each line, or only some.
            fields = dict(zip(columns, cells + [""] * (columns[len(cells) :] == [""]), strict=False))
            if len(fields) < len(set(columns)) or any(cells[len(columns) :]):
                raise ValueError
        except (ValueError, KeyError):
            dump.damage = dump.damage or f"{path}, line {number}: it is cut off, or does not fit the header"
            continue
        content = _tensor(fields, number)
        value = BareValue(f"{name}.{task}.{side}.{slot}", f"{side}.{slot}", role, content, os.path.abspath(path))
        yield _Record(moment, kind, f"{name}.{task}", value)


def _tensor(fields: dict[str, str], line: int) -> Tensor | Malformed:
    if not _SHAPE.fullmatch(fields["shape"]):
        return Malformed(f"on line {line}, {fields['shape']!r:.80} is not a shape")
    statistics: list[Statistic] = []
    for text in (fields.get(column, "") for column in _STATISTICS):
        try:
            statistics.append(_WORDS[text.lower()] if text.lower() in _WORDS else float(text))
        except ValueError:
            return Malformed(f"on line {line}, {text!r:.80} is not a number such as 1.5e-3")
    highest, lowest, mean, norm = statistics
    shape = tuple(map(int, re.findall("[0-9]+", fields["shape"])))
    return Tensor(fields["data type"], shape, highest, lowest, mean, norm)
