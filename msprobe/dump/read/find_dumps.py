"""Finding the dumps under a path: `ROOT/stepN/rankN/dump.json`, entered at any level."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from msprobe.core.errors import UserError
from msprobe.core.files.reading import reading_from, require_existing, walk
from msprobe.dump.model import Format
from msprobe.dump.read.bare_files import STATISTICS_FILE, graph_step_and_rank, holds_kernels
from msprobe.dump.read.later_runs import describe_later_run
from msprobe.formats.tensor_files.registry import is_loose_file

DUMP_FILES = ("dump.json", "debug.json")
_EXECUTION_MODES = ("pynative", "graph")  # MindSpore can record both, each in a dump root of its own
_NAME_A_DUMP = "name the dump_path of a recording, or a step folder, rank folder or dump.json inside it"
_GRAD_PROBE_FILES = "rank*/grad_summary_*.csv"
_STEP = re.compile(r"step([0-9]{1,18})")
_RANK = re.compile(r"rank([0-9]{1,18})")
_SINGLE_PROCESS = re.compile(r"rank|proc[0-9]+")


class DumpFile(NamedTuple):
    """A file that holds a dump, or should: a rank that died early leaves an empty folder."""

    path: Path
    step: int | None
    rank: int | None  # None for a single process
    section: str = ""  # `pynative` or `graph`
    unpaired_folders: tuple[Path, ...] = ()  # they hold a dump too, but have no rank or step number
    format: Format = Format.RECORDS
    parts: tuple[Path, ...] = ()  # the folders of a step's graphs, or the files of loose tensors


class FoundDumps(NamedTuple):
    path: Path
    depth: int  # 0: a file or a rank folder; 1: a step folder; 2: a dump root
    files: list[DumpFile]

    @property
    def root(self) -> Path | None:
        """The `dump_path` of the recording, which may lie above `path`. None if no step folder shows one."""
        file = self.files[0]
        if file.format is not Format.RECORDS:
            return None
        # A link such as `latest` hides the name of the step folder.
        for path in (Path(os.path.abspath(file.path)), Path(os.path.realpath(file.path))):
            if _number(_STEP, path.parent.parent) is not None:
                return path.parents[2]
        return None

    def describe_staleness(self, other: Path | None = None) -> str | None:
        """Say that a later recording lies beside this one, unless `other`, which it is compared with, is that one."""
        return describe_later_run(self.root, other) if self.root else None


def find_dumps(path: Path) -> FoundDumps:
    require_existing(path)
    with reading_from(path):
        found = _find(path)
        if not any(os.path.lexists(file.path) for file in found.files) and any(path.glob(_GRAD_PROBE_FILES)):
            raise UserError(f"{path} holds the files of grad_probe", remedy="compare them with `msprobe grad_compare`")
        found = found if found.files else _find_bare_files(path)
    if not found.files:
        raise UserError(f"{path} holds no dump.json, no rank folder, no step folder and no tensor file", _NAME_A_DUMP)
    return found


def _find(path: Path) -> FoundDumps:
    whole = Path(os.path.abspath(path))  # `..` hides the folder's name
    if not path.is_dir():
        if path.name == STATISTICS_FILE:
            return FoundDumps(path, 0, [_graph_dump([path.parent])])
        if is_loose_file(path.name) or path.suffix == ".bin":
            return FoundDumps(path, 0, [DumpFile(path, None, None, format=Format.LOOSE, parts=(path,))])
        step, rank = _number(_STEP, whole.parent.parent), _number(_RANK, whole.parent)
        return FoundDumps(path, 0, [DumpFile(path, step, rank)])
    if files := _files_in(path):
        return FoundDumps(path, 0, [DumpFile(f, _number(_STEP, whole.parent), _number(_RANK, whole)) for f in files])
    steps = _steps_in(path) or [
        file._replace(section=mode)
        for mode in _EXECUTION_MODES
        if (path / mode).is_dir()
        for file in _steps_in(path / mode)
    ]
    # Steps first: MindSpore can leave a stray rank folder beside them.
    return FoundDumps(path, 2, steps) if steps else FoundDumps(path, 1, _ranks_in(path, _number(_STEP, whole)))


def _find_bare_files(root: Path) -> FoundDumps:
    graphs: dict[tuple[int | None, int | None], list[Path]] = {}
    loose: list[Path] = []
    for folder, names in walk(root):
        if any(name in names for name in DUMP_FILES):  # its tensors must not be taken for loose ones
            raise UserError(f"{root} is not a dump, and holds one further down, in {folder}", _NAME_A_DUMP)
        if any(name.endswith(".distcp") for name in names):  # the small files beside it must not pass in its place
            raise UserError(f"{folder} is a distributed checkpoint", "compare that folder itself with a checkpoint")
        if holds_kernels(folder, names):
            graphs.setdefault(graph_step_and_rank(folder), []).append(folder)
        else:
            loose += [folder / name for name in names if is_loose_file(name)]
    if graphs:
        stepless = graphs.pop((None, None), []) if len(graphs) > 1 else []  # such as a graph's `constants`
        unpaired_folders = tuple(dict.fromkeys([*stepless, *(path.parent for path in loose)]))
        files = [_graph_dump(folders)._replace(unpaired_folders=unpaired_folders) for folders in graphs.values()]
        return FoundDumps(root, 2 if len(files) > 1 or files[0].path != root else 0, files)
    return FoundDumps(root, 0, [DumpFile(root, None, None, format=Format.LOOSE, parts=tuple(loose))] if loose else [])


def _graph_dump(folders: list[Path]) -> DumpFile:
    return DumpFile(folders[0], *graph_step_and_rank(folders[0]), format=Format.GRAPH, parts=tuple(folders))


def _steps_in(root: Path) -> list[DumpFile]:
    return [
        file
        for step, folder in _numbered_folders(root, _STEP)
        for file in _ranks_in(folder, step) or [DumpFile(folder / "rank" / DUMP_FILES[0], step, None)]
    ]


def _ranks_in(folder: Path, step: int | None) -> list[DumpFile]:
    ranks: list[tuple[int | None, Path]] = list(_numbered_folders(folder, _RANK))
    singles = sorted(entry for entry in folder.iterdir() if _SINGLE_PROCESS.fullmatch(entry.name) and entry.is_dir())
    filled = [single for single in singles if _files_in(single)]
    unpaired_folders = tuple(filled) if ranks else ()
    if not ranks:
        if len(filled) > 1:
            raise UserError(
                f"{folder} holds the dumps of several processes: {', '.join(single.name for single in filled)}",
                remedy="name the folder of the one you mean, or remove those of earlier runs",
            )
        ranks = [(None, single) for single in filled or singles[:1]]
    return [
        DumpFile(file, step, rank, unpaired_folders=unpaired_folders)
        for rank, own in ranks
        for file in _files_in(own) or [own / DUMP_FILES[0]]
    ]


def _numbered_folders(folder: Path, pattern: re.Pattern[str]) -> list[tuple[int, Path]]:
    found: dict[int, Path] = {}
    for entry in folder.iterdir():
        number = _number(pattern, entry)
        if number is not None and not entry.is_file() and found.setdefault(number, entry) is not entry:
            raise UserError(f"{found[number]} and {entry} have the same number", remedy="move one of them away")
    return sorted(found.items())


def _files_in(folder: Path) -> list[Path]:
    # Unlike `Path.exists`, this does not raise on a folder that may not be read: that fails one rank, not the run.
    return [folder / name for name in DUMP_FILES if os.path.lexists(folder / name)]


def _number(pattern: re.Pattern[str], path: Path) -> int | None:
    match = pattern.fullmatch(path.name)
    return int(match[1]) if match else None
