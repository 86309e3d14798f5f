"""MindSpore's graph mode: a `.npy` file for each input and output of a kernel, or a line of `statistic.csv`."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msprobe.core.files.reading import reading_from
from msprobe.core.pools.pool import Pool
from msprobe.dump.model import BareValue, Call, Dump, Format, Malformed, Mode, Phase, Role, Statistic, Tensor
from msprobe.dump.read.bare_files import KERNEL_FILE, STATISTICS_FILE
from msprobe.dump.read.find_dumps import DumpFile
from msprobe.dump.read.loose import describe_values
from msprobe.formats.long_names import read_long_names
from msprobe.formats.tables.headers import Cells, Columns
from msprobe.formats.tables.read_table import read_rows

_IDENTITY = ("Op Type", "Op Name", "Task ID", "Timestamp", "IO", "Slot", "Data Type", "Shape")
_STATISTICS = ("Max Value", "Min Value", "Avg Value", "L2Norm Value")
_COLUMNS = Columns((*_IDENTITY, *_STATISTICS), [_IDENTITY], numbers=("Task ID", "Timestamp", "Slot", *_STATISTICS))
_WORDS: dict[str, Statistic] = {"": None, "null": None, "none": None, "n/a": None, "false": 0.0, "true": 1.0}
_SHAPE = re.compile(r"[(\[]? *([0-9]{1,18} *(, *|(?=[)\]]|$))){0,64}[)\]]?")
_NEGATIVE = re.compile(r"-[0-9][0-9.,]*")


class _Record(NamedTuple):
    time: float
    type: str
    kernel: str  # `OpName.TaskId`
    value: BareValue


def read_graph(file: DumpFile, pool: Pool) -> Dump:
    """Read all the graphs of one rank's step. Where there are `.npy` files, `statistic.csv` is not read."""
    dump = Dump(file.path, Mode.TENSOR, [], file.path, framework="mindspore", format=Format.GRAPH)
    with reading_from(file.path):
        files = [found for folder in file.parts for found in _tensor_records(folder, dump)]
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
    dump.calls = _group_into_calls(records)
    return dump


def _group_into_calls(records: list[_Record]) -> list[Call]:
    """Group tensors by kernel run. A slot that recurs begins the next run, as time stamps differ within a run."""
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
    for line, cells, fault in read_rows(path, _COLUMNS):
        if cells is None:
            dump.damage = dump.damage or fault
            continue
        try:
            yield _statistics_record(cells, line, path)
        except ValueError as error:
            dump.damage = dump.damage or f"{path}, line {line}: it is no tensor's row: {error}"


def _statistics_record(cells: Cells, line: int, path: Path) -> _Record:
    """Parse a row of `statistic.csv`. Raises `ValueError`, with the cause, for one that names no tensor."""
    side = cells["IO"].lower()
    if side not in ("input", "output"):
        raise ValueError(f'"IO" is {cells["IO"]!r:.40}, and not input or output')
    if not cells["Op Name"]:
        raise ValueError('"Op Name" is empty')
    task, index = (re.sub(r"\.0+$", "", cells[column]) for column in ("Task ID", "Slot"))  # pandas writes 7 as 7.0
    kernel, slot = f"{cells['Op Name']}.{task}", f"{side}.{index}"
    value = BareValue(f"{kernel}.{slot}", slot, Role(side), _parse_tensor(cells, line), os.path.abspath(path))
    return _Record(float(cells["Timestamp"]), cells["Op Type"], kernel, value)


def _parse_tensor(fields: Cells, line: int) -> Tensor | Malformed:
    # To a spreadsheet program, (4) is -4. From four digits on that cannot be undone: -4128 was (4128) or (4,128).
    spelled = re.sub(r"^-(?=[0-9]{1,3}$)", "", fields["Shape"])
    if _NEGATIVE.fullmatch(spelled):
        return Malformed(f"on line {line}, a spreadsheet program has turned the shape into the number {spelled:.80}")
    if not _SHAPE.fullmatch(spelled):
        return Malformed(f"on line {line}, {spelled!r:.80} is not a shape")
    statistics: list[Statistic] = []
    for text in (fields.get(column, "") for column in _STATISTICS):
        try:
            statistics.append(_WORDS[text.lower()] if text.lower() in _WORDS else float(text))
        except ValueError:
            return Malformed(f"on line {line}, {text!r:.80} is not a number such as 1.5e-3")
    highest, lowest, mean, norm = statistics
    shape = tuple(map(int, re.findall("[0-9]+", spelled)))
    return Tensor(fields["Data Type"], shape, highest, lowest, mean, norm)
