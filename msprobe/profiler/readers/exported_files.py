"""Sorting the Ascend profiler's exported files by their names. One run is exported in several forms (`_FORMS`)."""

import os
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

RUN_OF_A_FRAMEWORK = re.compile(r".*_ascend_(pt|ms)")
_OUTPUT = "ASCEND_PROFILER_OUTPUT"
_INSIDE_A_RUN = re.compile(rf"{_OUTPUT}|PROF_.*")
_FORMS = ("kernel_details", "op_summary", "trace_view", "msprof", "op_statistic")  # the most exact first
_EXPORT = re.compile(
    rf"(?P<form>{'|'.join(_FORMS)})(?:_(?:rank_?)?(?P<owner>[0-9]{{1,9}}))?(?P<part>(?:_slice|_[0-9]{{1,9}})*)"
    r"(?:_(?P<stamp>[0-9]{14,}))?\.(?:csv|json|json\.gz)"
)


class Export(NamedTuple):
    path: Path
    run: tuple[Path, str]  # its folder, and the rank or device that its name begins with
    form: str
    part: str  # a slice of a large export, or a model and an iteration
    stamp: str


def parse_export_name(path: Path) -> Export | None:
    if not (match := _EXPORT.fullmatch(path.name)):
        return None
    folder = run_folder(path)
    owner = match["owner"] if folder == path.parent else None
    part = match["part"] if owner else f"{match['owner'] or ''}{match['part']}"
    return Export(path, (folder, owner or ""), match["form"], part, match["stamp"] or "")


def run_folder(path: Path) -> Path:
    """Return the outermost folder that holds only one process's run. It may have been renamed."""
    near = list(Path(os.path.abspath(path)).parents)[:4]
    renamed = (up.parent for up in near if _INSIDE_A_RUN.fullmatch(up.name) and (up.parent / _OUTPUT).is_dir())
    exported = (up for up in near if up.name.startswith("PROF_") and (up / "mindstudio_profiler_output").is_dir())
    named = (up for up in near if RUN_OF_A_FRAMEWORK.fullmatch(up.name))
    older = (up for pattern in (r"device_[0-9]+", r"PROF_.*") for up in near if re.fullmatch(pattern, up.name))
    return next(chain(named, renamed, exported, older), path.parent)


def latest_by_form(exports: Sequence[Export]) -> dict[str, list[Path]]:
    """Return the parts of each form's latest export, the most exact form first. Parts may differ in their stamps."""
    forms = {}
    for form in _FORMS:
        if own := sorted((export for export in exports if export.form == form), key=lambda export: export.stamp):
            latest = own[-1].path.parent, _part_pattern(own[-1])
            alike = (export for export in own if (export.path.parent, _part_pattern(export)) == latest)
            forms[form] = list({export.part: export.path for export in alike}.values())
    return forms


def exports_beside(named: Export) -> list[Export]:
    """Return the other forms of one file's run that lie in its folder."""
    exports = filter(None, map(parse_export_name, named.path.parent.iterdir()))
    same_run = [export for export in exports if export.run == named.run and export.path.is_file()]
    # The forms of one export may be stamped a second apart, so the stamp decides only between several exports.
    is_only_export = len({(e.form, e.part) for e in same_run}) == len({(e.form, e.part, e.stamp) for e in same_run})
    return [e for e in same_run if e.form != named.form and (is_only_export or e.stamp == named.stamp)]


def find_step_totals(path: Path) -> Path | None:
    """Return the `step_trace_time.csv` that goes with an exported file."""
    export = parse_export_name(path)
    if export is None:
        return None
    owned = [f"step_trace_time_{prefix}{export.run[1]}.csv" for prefix in ("", "rank", "rank_")]
    names = owned if export.run[1] else ["step_trace_time.csv"]
    return next((path.parent / name for name in names if (path.parent / name).is_file()), None)


def find_missing_slices(paths: Sequence[Path]) -> list[int]:
    """Return the first few numbers that are absent between the slices of one export."""
    numbers = {int(match[1]) for path in paths if (match := re.search(r"_slice_([0-9]{1,4})(?![0-9])", path.name))}
    return sorted(set(range(min(numbers, default=0), max(numbers, default=0))) - numbers)[:5]


def _part_pattern(export: Export) -> str:
    return re.sub("[0-9]+", "0", export.part)
