"""Reading the profiles that were found, side by side if they are large, and giving each its rank and label."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from msprobe.core.files.reading import reading_from
from msprobe.core.pools.pool import BATCH_BYTES, Failure, Task, WorkerPool, usable_cpus
from msprobe.profiler.profile_records import Profile
from msprobe.profiler.readers.exported_files import run_folder
from msprobe.profiler.readers.find_profiles import Source, read_all
from msprobe.profiler.readers.last_step import measure_last_step
from msprobe.profiler.readers.missing_tasks import check_last_step

WORTH_WORKERS = 2 << 20  # bytes beside the largest source; compressed, these are about 30 MB of a trace
_RANK = re.compile(r"(?:rank[-_]?|profiler_info_)([0-9]{1,9})", re.IGNORECASE)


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
            profile.last_step_share = measure_last_step(profile)
            if (share := profile.last_step_share) < 1:
                profile.notes.append(f"the last step of {profile.path} counts as {share:.2f} of one")
        return found

    profiles = read_all(partial(read, index, source) for index, source in enumerate(sources))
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
    # With the size of a whole batch, a source goes to its worker alone.
    tasks = [Task((read,), BATCH_BYTES + size) for read, size in zip(readers, sizes, strict=True)]
    with WorkerPool(jobs, timeout=math.inf) as pool:
        results = pool.run(f"{__name__}:read_alone", tasks)
        return {index: result for index, result in results if not isinstance(result, Failure)}


def read_alone(read: Callable[[int], list[Profile]]) -> list[Profile]:
    """Read a source in a worker, which starts no workers of its own."""
    return read(1)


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
