"""Converting many dumps: finding them, sharing them among workers, and going on past those that fail."""

import csv
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msprobe.ascend.convert.conversion_options import ConversionOptions, ConversionResult
from msprobe.ascend.files.dump_names import list_folder, long_name, parse_dump_name, parse_truth_name
from msprobe.core.errors import TensorFileError, UserError
from msprobe.core.files.output import replacing, writing_into
from msprobe.core.files.reading import require_existing, walk
from msprobe.core.pools.pool import Failure, Task, WorkerPool, require_jobs
from msprobe.formats.long_names import SHORT_NAMES_FILE

FAILURES_FILE = "convert_failed_file_list.txt"
# Less than this is done sooner than workers would start.
_FEW_BYTES, _FEW_FILES = 64 << 20, 200
_RESULT_SUFFIXES = (".npy", ".pt", ".json", ".txt")

Progress = Callable[[str, int, int], None]


class _DumpFile(NamedTuple):
    path: Path
    name: str  # before it was shortened
    folder: Path  # for its results


def convert_dumps(
    paths: Sequence[Path],
    output: Path,
    options: ConversionOptions,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> ConversionResult:
    """Convert the named files, and the dumps directly inside named folders. Only a single file's failure raises."""
    sources, skipped = [], []
    is_single = len(paths) == 1 and not os.path.isdir(paths[0])
    if (options.slot or options.shape) and not is_single:
        raise UserError("a single tensor or a shape was given for several files", remedy="name one file")
    for path in paths:
        require_existing(path)
        if not path.is_dir():
            sources.append(_DumpFile(path, long_name(path), output))
            continue
        names = list_folder(path)
        dumps = [_DumpFile(file, name, output) for file, name in names.items() if _is_dump(name)]
        if not dumps:
            raise _no_dump_error(path)
        sources += dumps
        skipped += [file for file, name in names.items() if not (_is_dump(name) or name.endswith(_RESULT_SUFFIXES))]
    result = _convert(sources, output, options, jobs, progress, is_single)
    result.remarks += [f"{file} was skipped: its name is not that of a dump" for file in skipped]
    result.remarks += [
        f"{source.path} keeps its number, which no {SHORT_NAMES_FILE} beside it lists"
        for source in sources
        if source.name.isdecimal()
    ]
    return result


def convert_tree(root: Path, output: Path, progress: Progress | None = None) -> ConversionResult:
    """Convert all dumps under `root` into `OUTPUT/OPERATOR/TIME/`, keeping the device's layout."""
    require_existing(root)
    if not root.is_dir():
        raise UserError(f"{root} is a file", remedy="name a folder, or convert the file with dc")
    names = [item for folder, _ in walk(root) for item in list_folder(folder).items()]
    sources = [
        _DumpFile(file, name, output / parsed.operator.replace(".", "_")[:200] / str(parsed.time))
        for file, name in names
        if (parsed := parse_dump_name(name))
    ]
    if not sources:
        raise _no_dump_error(root)
    return _convert(sources, output, ConversionOptions(), None, progress, is_single=False)


def record_long_names(long_names: dict[Path, str]) -> None:
    for path, name in sorted(long_names.items()):
        with (path.parent / SHORT_NAMES_FILE).open("a+b") as file:  # it may be the device's own
            file.seek(max(file.tell() - 1, 0))
            line = io.StringIO(newline="")
            line.write("" if file.read() in (b"", b"\n") else "\r\n")
            csv.writer(line).writerow([path.name, name])
            file.write(line.getvalue().encode(errors="replace"))


def _convert(
    sources: list[_DumpFile],
    output: Path,
    options: ConversionOptions,
    jobs: int | None,
    progress: Progress | None,
    is_single: bool,
) -> ConversionResult:
    require_jobs(jobs)
    if options.scripts:
        from msprobe.ascend.files.layout_scripts import find_layout_scripts

        if not find_layout_scripts(options.scripts):
            cause = f"{options.scripts} holds no format_convert/convert_SOURCE_to_TARGET.py"
            raise UserError(cause, "name the folder that holds format_convert")
    sources = list(_without_duplicates(sources))
    tasks = [Task((*source, options), _size_or_zero(source.path)) for source in sources]
    result, done, total = ConversionResult(), 0, sum(task.size for task in tasks)
    with writing_into(output):
        for folder in {source.folder for source in sources}:
            folder.mkdir(parents=True, exist_ok=True)
        finished = {}
        for index, outcome in _run_tasks(tasks, jobs, total):
            finished[index] = outcome
            done += tasks[index].size
            if progress:
                progress("", done, total)
        for index in sorted(finished):
            result.add(finished[index])
        record_long_names(result.long_names)
        if is_single and result.failures:
            errors = result.failures[sources[0].path]
            raise type(errors[0])("; ".join(error.cause for error in errors[:3]), errors[0].remedy)
        if result.failures:
            with replacing(output / FAILURES_FILE) as file:
                file.writelines(os.fsencode(path) + b"\n" for path in result.failures)
        elif not is_single:
            (output / FAILURES_FILE).unlink(missing_ok=True)
    return result


def _run_tasks(tasks: list[Task], jobs: int | None, total: int) -> Iterator[tuple[int, ConversionResult]]:
    if len(tasks) == 1 or jobs == 1 or (total < _FEW_BYTES and len(tasks) < _FEW_FILES):
        from msprobe.ascend.convert.one_file import convert_file

        yield from enumerate(convert_file(*task.arguments) for task in tasks)
        return
    with WorkerPool(jobs) as pool:
        for index, outcome in pool.run("msprobe.ascend.convert.one_file:convert_file", tasks):
            if isinstance(outcome, Failure):
                path = tasks[index].arguments[0]
                outcome = ConversionResult(failures={path: [TensorFileError(f"{path}: {outcome.reason}")]})
            yield index, outcome


def _without_duplicates(sources: Iterable[_DumpFile]) -> Iterator[_DumpFile]:
    taken: dict[tuple[Path, str], _DumpFile] = {}
    for source in sources:
        other = taken.setdefault((source.folder, source.name), source)
        if other is source:
            yield source
        elif os.path.realpath(other.path) != os.path.realpath(source.path):
            raise UserError(
                f"{other.path} and {source.path} have one name, so the results of one would replace the other's",
                remedy="convert them into different folders",
            )


def _is_dump(name: str) -> bool:
    if name.endswith(".bin") and not re.search(r"\.(input|output|space|l1buffer)\.", name):  # ATB's, and not a result
        return True
    return bool(name.isdecimal() or parse_dump_name(name) or (parse_truth_name(name) and not name.endswith(".npy")))


def _size_or_zero(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def _no_dump_error(folder: Path) -> UserError:
    return UserError(
        f"{folder} holds no file named like TYPE.OPERATOR.TASK.STREAM.TIME",
        remedy="name the folder that holds the dumps themselves, such as TIME/DEVICE/MODEL/ID/STEP",
    )
