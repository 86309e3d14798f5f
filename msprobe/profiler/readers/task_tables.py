"""Reading the Ascend profiler's tables: `kernel_details` and `op_summary`, with a row per task, and `op_statistic`."""

import math
from array import array
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np

from msprobe.core.errors import UserError
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.formats.tables.headers import SUM_LABEL, Cells, Columns
from msprobe.formats.tables.read_table import NoHeaderError, read_rows
from msprobe.formats.tables.spelled_numbers import NumberReader
from msprobe.profiler.profile_records import Activity, Platform, Profile, Tally, Work
from msprobe.profiler.readers.overruns import Overruns
from msprobe.profiler.readers.timeline import LONGEST, NO_STEP, ProfileBuilder, Tasks, Track, ends_of
from msprobe.profiler.task_names import ascend_work

_TITLES = {
    "name": ("Name", "Op Name"),
    "type": ("Type", "OP Type"),
    "core": ("Accelerator Core", "Task Type", "Core Type"),
    "start": ("Start Time(us)", "Task Start Time(us)"),
    "length": ("Duration(us)", "Task Duration(us)"),
    "step": ("Step Id", "Infer ID"),
    "device": ("Device_id",),
    "stream": ("Stream ID",),
    "subtask": ("Context ID",),
    "share": ("Ratio(%)",),
    "count": ("Count",),
    "total": ("Total Time(us)",),
}
_COLUMNS = Columns(_TITLES, needed=[("name", "length"), ("type", "length"), ("type", "count", "total")])
_ABSENT = {"", "n/a", "na", "#n/a", "-", "null", "none"}
_SAMPLED_ROWS, _LISTED = 2000, 5
_COARSEST_START = 100  # microseconds
_NO_STREAM = -1


def is_task_table(path: Path) -> bool:
    try:
        return any(cells for _, cells in islice(filled_cells(path, _COLUMNS), 50))
    except NoHeaderError:
        return False


def filled_cells(path: Path, columns: Columns) -> Iterator[tuple[int, Cells | None]]:
    """Yield each row's line number and its cells that hold a value; None for a row that is cut off or does not fit."""
    for line, cells, _ in read_rows(path, columns):
        if cells is None:
            yield line, None
        elif any(cells.values()):
            yield line, {key: cell for key, cell in cells.items() if cell.lower() not in _ABSENT}


def read_tables(paths: Sequence[Path]) -> list[Profile]:
    """Read the parts of one export into a profile for each device."""
    reader = _TableReader(paths[0])
    problems = [problem for path in paths for problem in reader.read(path)]
    problems = problems or list(reader.check_shares())
    if not (profiles := list(reader.finish())):
        raise UserError(
            "; ".join(problems) or f"{paths[0]} holds no rows under a header with Name and Duration(us)",
            remedy="name a kernel_details, op_summary or op_statistic file, as CSV",
        )
    for profile in profiles:
        profile.problems = list(problems)
    return profiles


class _TableReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._works: dict[tuple[str, str, str], int] = {}
        self._tracks: dict[str | None, tuple[Track, array[int], array[int]]] = {}  # with steps and streams
        self._streams: dict[str, int] = {}
        self._shares: list[str] = []
        self._totals: dict[str | None, Profile] = {}
        self._has_starts = True
        self._has_rounded_starts = False
        self._sum_so_far, self._fewest_cells = 0.0, len(_TITLES)

    def read(self, path: Path) -> Iterator[str]:
        """Add the rows of one file, and yield what was wrong with it."""
        rows = filled_cells(path, _COLUMNS)
        head = list(islice(rows, _SAMPLED_ROWS))
        lengths, totals, starts = ([c[key] for _, c in head if c and key in c] for key in ("length", "total", "start"))
        # Start times that end in a tab are text to a spreadsheet, and keep their point where all else gets a comma.
        numbers = NumberReader([*lengths, *totals, *(text for text in starts if "," in text)], path)
        moments, bad = NumberReader(starts, path), []
        for line, cells in chain(head, rows):
            try:
                if cells is None:
                    raise ValueError
                if not self._is_sum_row(cells, numbers):
                    self._add_row(cells, numbers, moments)
            except (ValueError, KeyError, ArithmeticError):
                bad.append(line)
        if bad:
            lines = ", ".join(map(str, bad[:_LISTED])) + (", ..." if len(bad) > _LISTED else "")
            yield f"{path}: {len(bad):,} of its rows lack a name or a time, or do not fit the header: line {lines}"

    def check_shares(self) -> Iterator[str]:
        """Yield a problem if the shares of an `op_statistic` do not add up to 100%, for each of its models."""
        try:
            # A share has no thousands, so a comma is its decimal mark.
            shares = [Decimal(text.replace(",", ".")) for text in self._shares]
        except ArithmeticError:
            return
        if shares and all(share.is_finite() and 0 <= share <= 100 for share in shares):
            total = sum(shares)
            # Each is rounded to the most decimals that any of them shows.
            rounding = len(shares) * 10.0 ** min(0, *(int(share.as_tuple().exponent) for share in shares)) / 2
            if 100 * max(round(total / 100), 1) - total > max(rounding, 0.01):
                yield f"{self._path} is cut off or lacks rows: its ratios add up to {total}%"

    def finish(self) -> Iterator[Profile]:
        yield from self._totals.values()
        works: list[Work | None] = [ascend_work(*key) for key in self._works]
        notes = []
        names = {name for name, _, _ in self._works}
        if "AivKernel" in names and any(name.startswith("hcom") for name in names):
            notes.append(f"in {self._path}, the AivKernel rows repeat the collectives, and were left out")
            works = [None if work and work.name == "AivKernel" else work for work in works]
        self._has_rounded_starts |= any(_are_whole_seconds(track) for track, _, _ in self._tracks.values())
        if self._has_rounded_starts:
            notes.append(f"a spreadsheet has rounded the start times in {self._path}, so busy and elapsed are unknown")
        has_clock = self._has_starts and not self._has_rounded_starts
        is_kernel = np.array([work is not None and work.activity is Activity.COMPUTE for work in works])
        for device, (track, steps, streams) in self._tracks.items():
            profile = Profile(self._path, Platform.ASCEND, device=device, notes=list(notes))
            tasks, overruns = Tasks(*track.columns(), np.asarray(steps)), Overruns(_COARSEST_START)
            if has_clock:
                tasks = _without_overruns(tasks, np.where(is_kernel[tasks.works], streams, _NO_STREAM), overruns)
            overruns.add_note_to(profile)
            builder = ProfileBuilder(profile, works)
            builder.add(tasks)
            yield builder.finish(has_clock)

    def _add_row(self, cells: Cells, numbers: NumberReader, moments: NumberReader) -> None:
        whole = partial(_whole_number, numbers)
        device = str(whole(cells["device"])) if "device" in cells else None
        key = cells.get("name") or cells["type"], cells.get("type", ""), cells.get("core", "")
        if "length" not in cells:
            work, tally = ascend_work(*key), Tally(whole(cells["count"]), _microseconds(numbers, cells["total"]))
            profile = self._totals.setdefault(device, Profile(self._path, Platform.ASCEND, device=device))
            profile.count(work, tally, is_in_step=False)
            profile.count_in_step(work.whole_type(), tally, None)
            self._shares.append(cells.get("share", ""))
            return
        length, step = _microseconds(numbers, cells["length"]), whole(cells["step"]) if "step" in cells else NO_STEP
        start = moments.read(cells["start"]) if "start" in cells else None
        if (start or 0) >= 2**52:
            raise ValueError
        self._has_starts &= start is not None
        if start is not None and Decimal(10) ** int(start.as_tuple().exponent) > _COARSEST_START:
            self._has_rounded_starts = True
        self._sum_so_far, self._fewest_cells = self._sum_so_far + length, min(self._fewest_cells, len(cells))
        if device not in self._tracks:
            self._tracks[device] = Track(), array("i"), array("i")
        track, steps, streams = self._tracks[device]
        track.add(int((start or 0) * 1000), length, self._works.setdefault(key, len(self._works)))
        steps.append(step if step < 2**31 - 1 else NO_STEP)  # 4294967295 is the profiler's "none"
        # The subtasks of one task may run side by side.
        is_serial = "stream" in cells and cells.get("subtask", "0") in ("0", "4294967295")
        streams.append(self._streams.setdefault(cells["stream"], len(self._streams)) if is_serial else _NO_STREAM)

    def _is_sum_row(self, cells: Cells, numbers: NumberReader) -> bool:
        """Tell whether somebody added this row as a total, in any language. An operator called Sum has a core."""
        if "core" in cells:
            return False
        if "start" not in cells and any(map(SUM_LABEL.fullmatch, cells.values())):
            return True
        is_bare = "length" in cells and len(cells) < min(self._fewest_cells, 3) and self._sum_so_far > 0
        return is_bare and math.isclose(numbers.read(cells["length"]), self._sum_so_far, rel_tol=1e-4)


def _without_overruns(tasks: Tasks, streams: Array, overruns: Overruns) -> Tasks:
    lengths = tasks.lengths.copy()
    for stream in np.setdiff1d(streams, [_NO_STREAM]).tolist():
        own = np.flatnonzero(streams == stream)
        # Published tables repeat some rows. Each counts as it stands, as long as its step has room for them all.
        distinct = own[np.unique(tasks.starts[own], return_index=True)[1]]
        lengths[distinct] = overruns.shorten(tasks.starts[distinct], lengths[distinct])
        for step in np.unique(tasks.steps[np.setdiff1d(own, distinct)]).tolist():
            rows = own[tasks.steps[own] == step]
            starts = tasks.starts[rows]
            if lengths[rows].sum() * 1000 > ends_of(starts, lengths[rows]).max() - starts.min():
                lengths[rows] = overruns.shorten(starts, lengths[rows])
    return tasks._replace(lengths=lengths)


def _whole_number(numbers: NumberReader, text: str) -> int:
    if (number := numbers.read(text)) % 1:
        raise ValueError(text)
    return int(number)


def _microseconds(numbers: NumberReader, text: str) -> float:
    if (length := float(numbers.read(text))) >= LONGEST:
        raise ValueError(text)
    return length


def _are_whole_seconds(track: Track) -> bool:
    """Tell whether all start times are whole seconds, as when 1.69953E+15 is written out in full."""
    starts = track.columns()[0]
    return len(starts) > 2 and bool(starts.all()) and not (starts % 10**9).any()
