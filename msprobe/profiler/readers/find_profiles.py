"""Finding the profiles under a path. A run that was exported in several forms counts once."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from msprobe.core.errors import UserError
from msprobe.core.files.reading import reading_from, regular_file_size, require_existing, walk
from msprobe.profiler.framework.job_folder import read_job
from msprobe.profiler.framework.sliced_files import HWTS, is_framework_file
from msprobe.profiler.profile_records import Profile
from msprobe.profiler.readers import exported_files
from msprobe.profiler.readers.event_stream import EventStream
from msprobe.profiler.readers.exported_files import Export, latest_by_form, parse_export_name, run_folder
from msprobe.profiler.readers.missing_tasks import check_against_export
from msprobe.profiler.readers.task_tables import is_task_table, read_tables
from msprobe.profiler.readers.trace import read_trace

_CYCLE = re.compile(r"\.[0-9]{13,}(?=\.pt\.trace\.json)")
_OWN_REPORT = re.compile(r"profile_(summary|diff)")
_TRACE_SUFFIXES = (".json", ".gz")


class Source(NamedTuple):
    """One process's run, which has been found and not yet read."""

    path: Path
    files: Sequence[Path]  # all that may be read
    read: Callable[[int], list[Profile]]  # takes the number of processes that it may use
    trace: Callable[[int], list[Profile]] | None = None  # the same run, with the operators that launched its tasks


def find_sources(root: Path) -> list[Source]:
    require_existing(root)
    with reading_from(root):
        if not root.is_dir():
            if not regular_file_size(root):
                raise UserError(f"{root} is empty", remedy="copy it again, or let the profiler finish its file")
            return [_single_file(root)]
        sources = list(_sources_under(root))
    if not sources:
        raise UserError(
            f"{root} holds no kernel_details, op_summary or op_statistic CSV, no Chrome trace and no Framework.* file",
            remedy="name the profiler's output folder; raw PROF_* data must first be exported with msprof",
        )
    return sources


def _source_without_trace(path: Path, read: Callable[[], list[Profile]], files: Sequence[Path] = ()) -> Source:
    return Source(path, files, partial(_read_without_workers, read))


def _read_without_workers(read: Callable[[], list[Profile]], _jobs: int) -> list[Profile]:
    return read()


def _single_file(path: Path) -> Source:
    if is_framework_file(path.name) or path.name.startswith(f"{HWTS}.log"):
        return _source_without_trace(path.parent, partial(read_job, path.parent))
    if path.suffix.lower() in (".xlsx", ".xls", ".db"):
        raise UserError(f"{path} is a {path.suffix} file", remedy="name the profiler's CSV file or its trace")
    is_trace = path.suffix.lower() in _TRACE_SUFFIXES or EventStream(path).is_trace()
    if (export := parse_export_name(path)) and is_trace == (path.suffix != ".csv"):
        read = partial(_read_export, [path], list(latest_by_form(exported_files.exports_beside(export)).values()))
    elif is_trace:
        read = partial(read_trace, [path])
    else:
        return _source_without_trace(path, partial(read_tables, [path]), [path])
    return Source(path, [path], read, read if is_trace else None)


def _sources_under(root: Path) -> Iterator[Source]:
    runs: defaultdict[tuple[Path, str], list[Export]] = defaultdict(list)
    cycles: defaultdict[Path, list[Path]] = defaultdict(list)  # the loose files of each process
    job_folders: dict[Path, None] = {}
    expected = []
    for folder, names in walk(root):
        if any(map(is_framework_file, names)):
            job_folders.update(dict.fromkeys(_job_folders_of(folder, names)))
        if exported_files.RUN_OF_A_FRAMEWORK.fullmatch(folder.name):
            expected.append(folder)
        exports = list(filter(None, (parse_export_name(folder / name) for name in names)))
        for export in exports:
            runs[export.run].append(export)
        others = [folder / name for name in names if not parse_export_name(folder / name)]
        for path in _profiles_among(others, is_beside_exports=bool(exports)):
            cycles[folder / _CYCLE.sub("", path.name)].append(path)
    if not (job_folders or runs) and any(Path(os.path.abspath(root)).parent.glob("container/*/data/Framework.*")):
        job_folders[root] = None
    for paths in cycles.values():
        read = partial(_read_cycles, paths)
        yield _single_file(paths[0]) if len(paths) == 1 else Source(paths[0], paths, read, read)
    yield from (_source_without_trace(job, partial(read_job, job)) for job in job_folders)
    for forms in map(latest_by_form, runs.values()):
        trace = partial(_read_export, forms["trace_view"], list(forms.values())) if "trace_view" in forms else None
        files = [path for form in forms.values() for path in form]
        yield Source(files[0], files, partial(_read_first_usable, list(forms.values())), trace)
    found = [Path(os.path.abspath(path)) for path in (*cycles, *job_folders, *(folder for folder, _ in runs))]
    for folder in expected if found else ():
        if not any(path.is_relative_to(os.path.abspath(folder)) for path in found):
            yield _source_without_trace(folder, partial(_refuse_raw_run, folder))


def _profiles_among(paths: list[Path], is_beside_exports: bool) -> list[Path]:
    """Return the tables and traces, and any file named like one of them, so that a damaged one is noticed."""

    def is_profile(path: Path) -> bool:
        suffix = path.suffix.lower()
        if suffix == ".csv":  # the other tables of an export list the host's operators, or the same tasks again
            return not is_beside_exports and is_task_table(path)
        is_loose = suffix in _TRACE_SUFFIXES and run_folder(path) == path.parent
        return is_loose and (".trace.json" in path.name or EventStream(path).is_trace())

    paths = [p for p in paths if p.is_file() and not _OWN_REPORT.match(p.name) and not Path(f"{p}.gz").exists()]
    stems = {re.sub("[0-9]+", "0", path.name) for path in paths if is_profile(path)}
    return [path for path in paths if re.sub("[0-9]+", "0", path.name) in stems]


def _read_cycles(paths: list[Path], jobs: int) -> list[Profile]:
    """Read and join the files that `tensorboard_trace_handler` writes, one for each cycle of a schedule."""
    profiles: list[Profile] = []
    for later in read_all([partial(read_trace, [path], jobs) for path in paths]):
        same = (p for p in profiles if (p.rank, p.device, p.platform) == (later.rank, later.device, later.platform))
        if earlier := next((p for p in same if p.steps and later.steps and p.steps[-1] < later.steps[0]), None):
            earlier.add_later_steps(later)
        else:
            profiles.append(later)
    return profiles


def read_all(readers: Iterable[Callable[[], list[Profile]]]) -> list[Profile]:
    """Run each reader. If one fails, the first profile is marked incomplete; if all do, raise."""
    profiles, failures = [], []
    for read in readers:
        try:
            profiles += read()
        except UserError as error:
            failures.append(error)
    if not profiles:
        raise failures[0]
    profiles[0].problems += [error.cause for error in failures]
    return profiles


def _read_first_usable(forms: list[list[Path]], jobs: int) -> list[Profile]:
    failures = []
    for paths in forms:
        try:
            profiles = _read_export(paths, forms, jobs)
        except UserError as error:
            failures.append(error)
        else:
            profiles[0].notes += [f"{error.cause}, so {paths[0].name} was read" for error in failures]
            return profiles
    raise failures[0]


def _read_export(paths: list[Path], forms: list[list[Path]], jobs: int) -> list[Profile]:
    """Read one form of an export, and check it against the others."""
    profiles = _read_form(paths, jobs)
    if missing := exported_files.find_missing_slices(paths):
        profiles[0].problems.append(f"{paths[0].parent} lacks slice {', '.join(map(str, missing))} of {paths[0].name}")
    others = [partial(_read_form, form, jobs) for form in forms if form != paths]
    check_against_export(profiles, exported_files.find_step_totals(paths[0]), others)
    return profiles


def _read_form(paths: list[Path], jobs: int) -> list[Profile]:
    return read_tables(paths) if paths[0].suffix == ".csv" else read_trace(paths, jobs)


def _refuse_raw_run(folder: Path) -> NoReturn:
    raise UserError(f"{folder} holds no exported profile", remedy="analyse it with the profiler, or move it away")


def _job_folders_of(folder: Path, names: list[str]) -> list[Path]:
    if folder.name == "data" and folder.parent.parent.name == "container":
        jobs = (name.rpartition(".slice_")[0].rpartition(".")[2] for name in names if is_framework_file(name))
        return [job for name in jobs if (job := folder.parents[2] / name).is_dir()]
    return [folder.parent if folder.name == "data" else folder]
