"""Finding the profiles under a path. A run that was exported in several forms counts once."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msprobe.core.errors import UserError
from msprobe.core.files import regular_file_size
from msprobe.dump.bare_files import walk
from msprobe.profiler.events import EventStream
from msprobe.profiler.framework import hwts
from msprobe.profiler.framework.description import read_description
from msprobe.profiler.framework.files import HWTS, find_job_files, is_framework_file
from msprobe.profiler.model import Platform, Profile
from msprobe.profiler.naming import ascend_work
from msprobe.profiler.tables import read_tables, table_kind
from msprobe.profiler.timeline import Reduction, Tasks, Track
from msprobe.profiler.trace import read_trace

# The forms of one Ascend run, the most exact first.
_FORMS = ("kernel_details", "op_summary", "trace_view", "msprof", "op_statistic")
_EXPORT = re.compile(rf"({'|'.join(_FORMS)})((?:_slice)?(?:_[0-9]{{1,9}})*)(_[0-9]{{14,}})?\.(csv|json|json\.gz)")
_RUN_FOLDERS = (re.compile(r".*_ascend_(pt|ms)"), re.compile(r"device_[0-9]+"), re.compile(r"PROF_.*"))
_RANK = re.compile(r"(?:rank[-_]?|profiler_info_)([0-9]{1,9})", re.IGNORECASE)
_TRACE_SUFFIXES = (".json", ".gz")


class Source(NamedTuple):
    """One process's run."""

    path: Path
    read: Callable[[], list[Profile]]
    trace: Callable[[], list[Profile]] | None = None  # the same run, with the operators that launched its tasks


def find_sources(root: Path) -> list[Source]:
    try:
        if not root.is_dir():
            if not regular_file_size(root):
                raise UserError(f"{root} is empty", remedy="copy it again, or let the profiler finish its file")
            return [_single_file(root)]
        sources = list(_sources_under(root))
    except OSError as error:
        cause = "does not exist" if isinstance(error, FileNotFoundError) else f"cannot be read: {error.strerror}"
        raise UserError(f"{error.filename or root} {cause}", remedy="check the path and its permissions") from None
    if not sources:
        raise UserError(
            f"{root} holds no kernel_details, op_summary or op_statistic CSV, no Chrome trace and no Framework.* file",
            remedy="name the profiler's output folder; raw PROF_* data must first be exported with msprof",
        )
    return sources


def read_profiles(root: Path, sources: Sequence[Source], prefers_traces: bool = False) -> list[Profile]:
    """One that cannot be read makes the others incomplete."""
    profiles, failures = [], []
    for source in sources:
        try:
            found = (source.trace if prefers_traces and source.trace else source.read)()
        except UserError as error:
            failures.append(error)
            continue
        for profile in found:
            profile.rank = _rank_by_names(source.path, root) if profile.rank is None else profile.rank
        profiles += found
    if not profiles:
        raise failures[0]
    profiles[0].problems = [*profiles[0].problems, *(error.cause for error in failures)]
    profiles.sort(key=lambda profile: (profile.rank or 0, len(profile.device or ""), profile.device or ""))
    _label(profiles, root)
    ranks = {profile.rank for profile in profiles if profile.rank is not None}
    if len(ranks) > 1 and (absent := max(ranks) - min(ranks) + 1 - len(ranks)):
        profiles[0].notes.append(f"{absent:,} of the ranks from {min(ranks)} to {max(ranks)} have no profile in {root}")
    return profiles


def _single_file(path: Path) -> Source:
    if is_framework_file(path.name) or path.name.startswith(f"{HWTS}.log"):
        return _job(path.parent)
    if path.suffix.lower() in (".xlsx", ".xls", ".db"):
        raise UserError(f"{path} is a {path.suffix} file", remedy="name the profiler's CSV file or its trace")
    if path.suffix.lower() in _TRACE_SUFFIXES or EventStream(path).is_trace():
        return Source(path, partial(read_trace, path), partial(read_trace, path))
    return Source(path, partial(read_tables, [path]))


def _sources_under(root: Path) -> Iterator[Source]:
    runs: defaultdict[Path, list[tuple[re.Match[str], Path]]] = defaultdict(list)
    jobs: dict[Path, None] = {}
    for folder, names in walk(root):
        if any(map(is_framework_file, names)):
            jobs.update(dict.fromkeys(_jobs_of(folder, names)))
        for path in (folder / name for name in names):
            if match := _EXPORT.fullmatch(path.name):
                runs[_run_folder(path)].append((match, path))
            elif _is_profile(path):
                yield _single_file(path)
    if not (jobs or runs) and any(Path(os.path.abspath(root)).parent.glob("container/*/data/Framework.*")):
        jobs[root] = None
    yield from map(_job, jobs)
    yield from map(_best_export, runs.values())


def _is_profile(path: Path) -> bool:
    suffix = path.suffix.lower()
    if not path.is_file() or path.name.startswith("profile_") or path.with_name(f"{path.name}.gz").exists():
        return False
    if suffix == ".csv":  # the other tables of an export list the host's operators, or the same tasks again
        return not any(map(_EXPORT.fullmatch, os.listdir(path.parent))) and table_kind(path) is not None
    is_named_so = ".trace.json" in path.name
    return (
        suffix in _TRACE_SUFFIXES and _run_folder(path) == path.parent and (is_named_so or EventStream(path).is_trace())
    )


def _run_folder(path: Path) -> Path:
    near = list(Path(os.path.abspath(path)).parents)[:4]
    return next((up for pattern in _RUN_FOLDERS for up in near if pattern.fullmatch(up.name)), path.parent)


def _best_export(files: list[tuple[re.Match[str], Path]]) -> Source:
    """Each export has a time stamp of its own, and a large one comes in parts."""
    by_form: defaultdict[str, dict[tuple[str, Path], Path]] = defaultdict(dict)
    for match, path in sorted(files, key=lambda file: file[0][3] or ""):
        by_form[match[1]][match[2], path.parent] = path
    paths = next(list(by_form[form].values()) for form in _FORMS if form in by_form)
    traces = list((by_form.get("trace_view") or by_form.get("msprof") or {}).values())
    trace = partial(_read_traces, traces) if "trace_view" in by_form else None
    return Source(paths[0], partial(read_tables if paths[0].suffix == ".csv" else _read_traces, paths), trace)


def _read_traces(paths: list[Path]) -> list[Profile]:
    return [profile for path in paths for profile in read_trace(path)]


def _jobs_of(folder: Path, names: list[str]) -> list[Path]:
    if folder.name == "data" and folder.parent.parent.name == "container":
        jobs = (name.rpartition(".slice_")[0].rpartition(".")[2] for name in names if is_framework_file(name))
        return [job for name in jobs if (job := folder.parents[2] / name).is_dir()]
    return [folder.parent if folder.name == "data" else folder]


def _job(job: Path) -> Source:
    return Source(job, partial(_read_job, job))


def _read_job(job: Path) -> list[Profile]:
    profiles = []
    for device, files in find_job_files(job).items():
        framework = read_description(device, files)
        types = {operator.full_name: operator.type for operator in framework.operators}
        names: dict[str, int] = {}
        track, steps, first, step = Track(), [], None, 0
        for run in hwts.executions(hwts.read_marks(files, framework.problems), framework):
            first = first or run.key
            step += run.key == first  # a graph begins each step with the same task
            track.add(run.start % 2**58 * 10, run.length / 100, names.setdefault(run.full_name, len(names)))
            steps.append(step)
        if not steps:
            raise UserError(
                f"{job} has no times for device {device}: its Framework.* files only name the tasks",
                remedy="copy the hwts.log.data.* files beside them, or list the tasks with msprobe profile framework",
            )
        profile = Profile(job, Platform.ASCEND, device=str(device), problems=framework.problems)
        reduction = Reduction(profile, [ascend_work(name, types.get(name, "")) for name in names])
        reduction.add(Tasks(*track.columns(), np.array(steps)))
        profiles.append(reduction.finish())
    return profiles


def _rank_by_names(path: Path, root: Path) -> int | None:
    """Ascend's profiler leaves a `profiler_info_RANK.json` beside its output folder."""
    notes = [file.name for file in _run_folder(path).glob("profiler_info_*.json")]
    parts = path.relative_to(root).parts if path != root and path.is_relative_to(root) else (path.name,)
    return next((int(match[1]) for name in (*notes, *reversed(parts)) if (match := _RANK.search(name))), None)


def _label(profiles: list[Profile], root: Path) -> None:
    def short(profile: Profile) -> str:
        is_shared = profile.rank is None or sum(other.path == profile.path for other in profiles) > 1
        device = profile.device if is_shared else None
        return ", ".join(f"{word} {n}" for word, n in (("rank", profile.rank), ("device", device)) if n is not None)

    labels = list(map(short, profiles))
    counts = Counter(labels)
    for profile, label in zip(profiles, labels, strict=True):
        where = os.path.relpath(profile.path, root) if profile.path != root else root.name
        profile.label = label if label and counts[label] == 1 else f"{label} ({where})" if label else where
