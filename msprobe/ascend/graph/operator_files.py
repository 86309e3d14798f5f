"""Finding an Ascend run's operator dumps, or a framework's ground truth, by operator. No file is opened here."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from msprobe.ascend.files import dump_names
from msprobe.ascend.files.dump_names import DumpName, in_file_names, parse_dump_name, parse_truth_name
from msprobe.core.errors import UserError
from msprobe.core.files.reading import require_existing, walk
from msprobe.formats.long_names import SHORT_NAMES_FILE

_UNNAMED = "tensor"  # the operator that a file stands for, if the user gave the file itself and its name says nothing


class DumpedFile(NamedTuple):
    path: Path
    name: DumpName


@dataclass(slots=True)
class OperatorFiles:
    """The latest dumps, or else ground truth, of each operator: keyed by `in_file_names`, in the order of time."""

    dumps: dict[str, list[DumpedFile]] = field(default_factory=dict)  # several, for the slices of FFTS+
    truths: dict[str, dict[int, Path]] = field(default_factory=dict)  # by output
    notes: list[str] = field(default_factory=list)
    joins_slices: bool = True

    def key_of(self, operator: str) -> str | None:
        keys = in_file_names(operator), in_file_names(dump_names.without_slice_marks(operator))
        return next((key for key in keys if key in self.dumps or key in self.truths), None)


def holds_operator_dumps(folder: Path) -> bool:
    try:
        with os.scandir(folder) as entries:
            in_steps = islice(folder.glob("[0-9]*/*/[0-9]*/[0-9]*/*"), 100)  # DEVICE/MODEL/ID/STEP
            names = chain((entry.name for entry in entries), (path.name for path in in_steps))
            return any(map(parse_dump_name, names))
    except OSError:
        return folder.is_file() and parse_dump_name(folder.name) is not None


def find_step_folders(root: Path) -> list[Path]:
    """Return `[root]` if it holds tensors itself, and else each `DEVICE/MODEL/ID/STEP` under it that does."""
    require_existing(root)
    if not root.is_dir():
        return [root]
    folders = []
    for folder, files in walk(root):
        if any(name == SHORT_NAMES_FILE or parse_dump_name(name) or parse_truth_name(name) for name in files):
            if folder == root:
                return [root]
            folders.append(folder)
    if not folders:
        raise _no_files_error(root)
    return folders


def find_operator_files(path: Path, joins_slices: bool = True) -> OperatorFiles:
    listing = dump_names.list_folder(path) if path.is_dir() else {path: dump_names.long_name(path)}
    dumps = [DumpedFile(file, parsed) for file, name in listing.items() if (parsed := parse_dump_name(name))]
    truths = [(truth, file) for file, name in listing.items() if (truth := parse_truth_name(name))]
    others = len(listing) - len(dumps) - len(truths)
    if dumps:  # what `convert` has left among them may be named like ground truth
        others, truths = others + len(truths), []
    dumps = [dump for dump in dumps if not dump.name.is_overflow_record]
    found = OperatorFiles(_latest_dumps(dumps, joins_slices), joins_slices=joins_slices)
    for truth, file in sorted(truths, key=lambda item: item[0].time):
        found.truths.setdefault(in_file_names(truth.operator), {})[truth.output] = file
    if not (found.dumps or found.truths):
        if path.is_dir():
            raise _no_files_error(path)
        if path.suffix.lower() in (".h5", ".hdf5"):
            raise UserError(f"{path} is an HDF5 dump, which msprobe does not read", "record with PrecisionDebugger")
        if path.suffix.lower() == ".npy":
            return OperatorFiles(truths={_UNNAMED: {0: path}})
        return OperatorFiles({_UNNAMED: [DumpedFile(path, DumpName("", _UNNAMED, 0, None, 0))]})
    if others:
        found.notes.append(f"{others:,} of the files in {path} have other names, and were left out")
    return found


def _latest_dumps(dumps: list[DumpedFile], joins_slices: bool) -> dict[str, list[DumpedFile]]:
    latest: dict[tuple[str, int], DumpedFile] = {}
    for dump in sorted(dumps, key=lambda dump: dump.name.time):
        name = dump.name
        operator, number = name.operator, dump_names.slice_number(name) if name.is_slice else -1
        if name.is_slice and joins_slices:
            operator = dump_names.without_slice_marks(operator)
        elif name.is_slice and "_lxslice" not in operator:
            operator = f"{operator}_thread{number}"
        key = in_file_names(operator), number
        latest.pop(key, None)
        latest[key] = dump
    by_operator: defaultdict[str, list[tuple[int, DumpedFile]]] = defaultdict(list)
    for (operator, number), dump in latest.items():
        by_operator[operator].append((number, dump))
    return {operator: [dump for _, dump in sorted(slices)] for operator, slices in by_operator.items()}


def _no_files_error(folder: Path) -> UserError:
    return UserError(
        f"{folder} holds no file named like TYPE.OPERATOR.TASK.STREAM.TIME or OPERATOR.OUTPUT.TIME.npy",
        remedy="name the folder of a device's dumps, or that of the ground truth",
    )
