"""Finding the profiles under a path. A run that was exported in several forms counts once."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from msprobe.core.errors import UserError
from msprobe.core.files.reading import reading_from, regular_file_size, require_existing, walk
from msprobe.core.pools.pool import Failure, Task, WorkerPool, usable_cpus
from msprobe.profiler.framework.job_folder import read_job
from msprobe.profiler.framework.sliced_files import HWTS, is_framework_file
from msprobe.profiler.profile_records import Profile
from msprobe.profiler.readers import exported_files
from msprobe.profiler.readers.event_stream import EventStream
from msprobe.profiler.readers.exported_files import Export, latest_by_form, parse_export_name, run_folder
from msprobe.profiler.readers.missing_tasks import check_against_export, check_last_step
from msprobe.profiler.readers.task_tables import is_task_table, read_tables
from msprobe.profiler.readers.trace import read_trace
from msprobe.profiler.readers.trace_stretches import OWN_BATCH

WORTH_WORKERS = 2 << 20  # bytes beside the largest source; compressed, these are about 30 MB of a trace
_CYCLE = re.compile(r"\.[0-9]{13,}(?=\.pt\.trace\.json)")
_OWN_REPORT = re.compile(r"profile_(summary|diff)")
_RANK = re.compile(r"(?:rank[-_]?|profiler_info_)([0-9]{1,9})", re.IGNORECASE)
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


def read_profiles(
    root: Path, sources: Sequence[Source], prefers_traces: bool = False, jobs: int | None = None
) -> list[Profile]:
    readers = [source.trace if prefers_traces and source.trace else source.read for source in sources]
    jobs = jobs or usable_cpus()
    ready = _read_in_workers(sources, readers, jobs)

    def read(index: int, source: Source) -> list[Profile]:
        found = ready.get(index) or readers[index](jobs)  # where a worker failed, this raises the same error in full
        for profile in found:
            profile.rank = _rank_by_names(source.path, root) if profile.rank is None else profile.rank
            check_last_step(profile)
            if (share := profile.last_step_share) < 1:
                profile.notes.append(f"the last step of {profile.path} counts as {share:.2f} of one")
        return found

    profiles = _read_all(partial(read, index, source) for index, source in enumerate(sources))
    profiles.sort(key=lambda profile: (profile.rank or 0, len(profile.device or ""), profile.device or ""))
    _set_labels(profiles, root)
    ranks = {profile.rank for profile in profiles if profile.rank is not None}
    if len(ranks) > 1 and (absent := max(ranks) - min(ranks) + 1 - len(ranks)):
        profiles[0].notes.append(f"{absent:,} of the ranks from {min(ranks)} to {max(ranks)} have no profile in {root}")
    return profiles


def _read_in_workers(
    sources: Sequence[Source], readers: Sequence[Callable[[int], list[Profile]]], jobs: int
) -> dict[int, list[Profile]]:
    """Read several sources side by side, if they are large enough. Return the profiles by the index of their source."""
    if jobs == 1 or len(sources) == 1:
        return {}
    with reading_from(sources[0].path):
        sizes = [sum(path.stat().st_size for path in source.files if path.is_file()) for source in sources]
    if sum(sizes) - max(sizes) < WORTH_WORKERS:
        return {}
    tasks = [Task((read,), OWN_BATCH + size) for read, size in zip(readers, sizes, strict=True)]
    with WorkerPool(jobs, timeout=math.inf) as pool:
        results = pool.run(f"{__name__}:read_alone", tasks)
        return {index: result for index, result in results if not isinstance(result, Failure)}


def read_alone(read: Callable[[int], list[Profile]]) -> list[Profile]:
    """Read a source in a worker, which starts no workers of its own."""
    return read(1)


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
    workers: defaultdict[Path, list[Path]] = defaultdict(list)
    jobs: dict[Path, None] = {}
    expected = []
    for folder, names in walk(root):
        if any(map(is_framework_file, names)):
            jobs.update(dict.fromkeys(_jobs_of(folder, names)))
        if exported_files.RUN_OF_A_FRAMEWORK.fullmatch(folder.name):
            expected.append(folder)
        exports = list(filter(None, (parse_export_name(folder / name) for name in names)))
        for export in exports:
            runs[export.run].append(export)
        others = [folder / name for name in names if not parse_export_name(folder / name)]
        for path in _profiles_among(others, is_beside_exports=bool(exports)):
            workers[folder / _CYCLE.sub("", path.name)].append(path)
    if not (jobs or runs) and any(Path(os.path.abspath(root)).parent.glob("container/*/data/Framework.*")):
        jobs[root] = None
    for paths in workers.values():
        read = partial(_read_cycles, paths)
        yield _single_file(paths[0]) if len(paths) == 1 else Source(paths[0], paths, read, read)
    yield from (_source_without_trace(job, partial(read_job, job)) for job in jobs)
    for forms in map(latest_by_form, runs.values()):
        trace = partial(_read_export, forms["trace_view"], list(forms.values())) if "trace_view" in forms else None
        files = [path for form in forms.values() for path in form]
        yield Source(files[0], files, partial(_read_first_usable, list(forms.values())), trace)
    found = [Path(os.path.abspath(path)) for path in (*workers, *jobs, *(folder for folder, _ in runs))]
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
    for later in _read_all([partial(read_trace, [path], jobs) for path in paths]):
        same = (p for p in profiles if (p.rank, p.device, p.platform) == (later.rank, later.device, later.platform))
        if earlier := next((p for p in same if p.steps and later.steps and p.steps[-1] < later.steps[0]), None):
            earlier.add_later_steps(later)
        else:
            profiles.append(later)
    return profiles


def _read_all(readers: Iterable[Callable[[], list[Profile]]]) -> list[Profile]:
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


def _jobs_of(folder: Path, names: list[str]) -> list[Path]:
    if folder.name == "data" and folder.parent.parent.name == "container":
        jobs = (name.rpartition(".slice_")[0].rpartition(".")[2] for name in names if is_framework_file(name))
        return [job for name in jobs if (job := folder.parents[2] / name).is_dir()]
    return [folder.parent if folder.name == "data" else folder]


def _rank_by_names(path: Path, root: Path) -> int | None:
    """Guess the rank from the path, or from the `profiler_info_RANK.json` that Ascend's profiler leaves."""
    notes = [file.name for file in run_folder(path).glob("profiler_info_*.json")]
    parts = path.relative_to(root).parts if path != root and path.is_relative_to(root) else (path.name,)
    return next((int(match[1]) for name in (*notes, *reversed(parts)) if (match := _RANK.search(name))), None)


def _set_labels(profiles: list[Profile], root: Path) -> None:
    def short(profile: Profile) -> str:
        is_shared = profile.rank is None or sum(other.path == profile.path for other in profiles) > 1
        device = profile.device if is_shared else None
        return ", ".join(f"{word} {n}" for word, n in (("rank", profile.rank), ("device", device)) if n is not None)

    labels = list(map(short, profiles))
    counts = Counter(labels)
    for profile, label in zip(profiles, labels, strict=True):
        where = os.path.relpath(profile.path, root) if profile.path != root else root.name
        profile.label = label if label and counts[label] == 1 else f"{label} ({where})" if label else where
