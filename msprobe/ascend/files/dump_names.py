"""Parsing the names of dump files and of ground truth, the `.npy` files that a framework saved for the same model."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from msprobe.core.files.reading import reading_from
from msprobe.formats.long_names import SHORT_NAMES_FILE, read_long_names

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
    stream, context, thread = (int(text) if text else None for text in match.group("stream", "context", "thread"))
    kind, operator, task, time = match["type"], match["operator"], int(match["task"]), int(match["time"])
    return DumpName(kind, operator, task, stream, time, context, thread, match["task_type"] == _FFTS_PLUS)


def parse_truth_name(name: str) -> TruthName | None:
    match = _GROUND_TRUTH.fullmatch(name)
    return match and TruthName(match["operator"], int(match["output"]), int(match["time"]))


def in_file_names(operator: str) -> str:
    """Return an operator's name as the device spells it in a file name."""
    return re.sub(r"[ ./\\]", "_", operator)


def without_slice_marks(operator: str) -> str:
    return _SLICE_MARKS.sub("", operator)


def slice_number(name: DumpName) -> int:
    by_hand = re.search("_lxslice([0-9]{1,9})", name.operator)
    return int(by_hand[1]) if by_hand else name.thread or 0


def list_folder(folder: Path) -> dict[Path, str]:
    """Return the files directly in `folder`, each with the name that it had before it was shortened."""
    with reading_from(folder):
        entries = sorted(entry.name for entry in os.scandir(folder) if entry.name[0] != "." and not entry.is_dir())
    long_names = read_long_names(folder)
    return {folder / name: long_names.get(name, name) for name in entries if name != SHORT_NAMES_FILE}


def long_name(path: Path) -> str:
    return read_long_names(path.parent).get(path.name, path.name) if path.name.isdecimal() else path.name
