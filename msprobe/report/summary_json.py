"""`summary_TS.json`: the outcome of a whole run, for programs."""

import json
import math
from dataclasses import asdict, fields

from msprobe.comparison.results import Course, Finding, Summary, Verdict
from msprobe.core.files.output import ResultFolder

SCHEMA = 1
_FINDING_KEYS = [field.name for field in fields(Finding)]  # `asdict` copies each stack, which is slow for many findings


def write_summary(folder: ResultFolder, summary: Summary) -> None:
    """Write the summary, which lists the files that `folder` holds so far."""
    content = {
        "schema": SCHEMA,
        "verdict": summary.verdict,
        "effects": summary.effects,
        "settings": summary.settings,
        "layouts": summary.layouts,
        "controls": summary.controls,
        "findings": [{key: getattr(finding, key) for key in _FINDING_KEYS} for finding in summary.findings],
        "ranks": [group._asdict() for group in summary.rank_groups],
        "coverage": asdict(summary.coverage),
        "rows": {verdict.value: summary.rows[verdict] for verdict in Verdict},
        "incomplete": summary.incomplete,
        "unchecked": [*summary.unmatched, *summary.warnings],
        "repeatability": summary.repeatability,
        "next_steps": summary.next_steps,
        "notes": summary.notes,
        "files": [file.relative_to(folder.folder).as_posix() for file in folder.files],
    }
    if summary.course:
        content["course"] = _course_content(summary.course)
    folder.write("summary", "json", json.dumps(content, indent=1, allow_nan=False) + "\n")


def _course_content(course: Course) -> dict[str, object]:
    """Return the course with null for NaN and for infinities, which JSON lacks."""

    def finite(series: dict[str, list[float]]) -> dict[str, list[float | None]]:
        return {name: [value if math.isfinite(value) else None for value in values] for name, values in series.items()}

    return course._asdict() | {key: finite(getattr(course, key)) for key in ("losses", "curves", "layers")}
