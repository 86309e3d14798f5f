"""What the names of dump files say."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from msprobe.core.errors import UserError
from msprobe.formats.tables.csv_files import split_each_line

SHORT_NAMES_FILE = "mapping.csv"  # a file whose name would be too long gets a number, and a line here
_SHORT_NAME = re.compile(r"[0-9]+(\.[a-z]+)?")
_ROUNDED_NUMBER = re.compile(r"[0-9]([.,][0-9]+)?[eE]\+[0-9]+")
_FFTS_PLUS = "4"
_N = "[0-9]{1,20}"
_DUMP = re.compile(
    rf"(?P<type>[^./\0]+)\.(?P<operator>[^/\0]+?)\.(?P<task>{_N})(\.(?P<stream>{_N}))?\.(?P<time>[0-9]{{13,20}})"
    rf"(\.(?P<task_type>{_N})\.(?P<context>{_N})\.(?P<thread>{_N})\.{_N})?"
)
_GROUND_TRUTH = re.compile(rf"(?P<operator>.+)\.(?P<output>[0-9]{{1,9}})\.(?P<time>{_N})\.(npy|pb|quant)")
_SLICE_MARKS = re.compile(r"^.*sgt_graph_[0-9]+_|_lxslice[0-9]+")


class DumpName(NamedTuple):
    """`TYPE.OPERATOR.TASK[.STREAM].TIME[.TASK_TYPE.CONTEXT.THREAD.DEVICE]`"""

    type: str
    operator: str
    task: int
    stream: int | None
    time: int
    context: int | None = None
    thread: int | None = None
    is_slice: bool = False  # under FFTS+, one operator is spread over several files

    @property
    def is_overflow_record(self) -> bool:
        return self.type.lower() == "opdebug"


class TruthName(NamedTuple):
    """`OPERATOR.OUTPUT.TIME.npy`"""

    operator: str
    output: int
    time: int


def parse_dump_name(name: str) -> DumpName | None:
    match = _DUMP.fullmatch(name) if len(name) < 1 << 14 else None
    if match is None:
        return None
    stream, context, thread = (
        None if match[key] is None else int(match[key]) for key in ("stream", "context", "thread")
    )
    kind, operator, task, time = match["type"], match["operator"], int(match["task"]), int(match["time"])
    return DumpName(kind, operator, task, stream, time, context, thread, match["task_type"] == _FFTS_PLUS)


def parse_truth_name(name: str) -> TruthName | None:
    match = _GROUND_TRUTH.fullmatch(name)
    return match and TruthName(match["operator"], int(match["output"]), int(match["time"]))


def in_file_names(operator: str) -> str:
    """As the device spells an operator's name in a file's."""
    return re.sub(r"[ ./\\]", "_", operator)


def without_slice_marks(operator: str) -> str:
    return _SLICE_MARKS.sub("", operator)


def slice_number(name: DumpName) -> int:
    by_hand = re.search("_lxslice([0-9]{1,9})", name.operator)
    return int(by_hand[1]) if by_hand else name.thread or 0


def list_folder(folder: Path) -> dict[Path, str]:
    """The files directly in `folder`, each with its name before it was shortened."""
    try:
        entries = sorted(entry.name for entry in os.scandir(folder) if entry.name[0] != "." and not entry.is_dir())
    except OSError as error:
        raise UserError(f"cannot read {folder}: {error.strerror}", "check the path and its permissions") from None
    long_names = read_long_names(folder)
    return {folder / name: long_names.get(name, name) for name in entries if name != SHORT_NAMES_FILE}


def long_name(path: Path) -> str:
    return read_long_names(path.parent).get(path.name, path.name) if path.name.isdecimal() else path.name


def read_long_names(folder: Path) -> dict[str, str]:
    """They become the names of new files, so they cannot lead into another folder."""
    path = folder / SHORT_NAMES_FILE
    long_names = {}
    for line in split_each_line(path) if os.path.exists(path) else ():
        cells = [cell.strip() for cell in line.cells if cell.strip()]
        if rounded := next(filter(_ROUNDED_NUMBER.fullmatch, cells), None):
            raise UserError(
                f"{path}, line {line.number}: a spreadsheet program has rounded a file's name to {rounded}",
                remedy="copy the file again as it was written",
            )
        if len(cells) > 1:
            short, long = sorted(cells[:2], key=lambda cell: not _SHORT_NAME.fullmatch(cell))  # in either order
            long_names[short] = re.sub(r"[/\\]", "_", long)
    return long_names
