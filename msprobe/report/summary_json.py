"""`summary_TS.json`: the outcome of a whole run, for programs."""

import json
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path

from msprobe.comparison.results import Finding, Summary, Verdict

SCHEMA = 1
_FINDING_KEYS = [field.name for field in fields(Finding)]  # `asdict` copies each stack, which is slow for many findings


def write_summary(path: Path, summary: Summary, files: Sequence[str]) -> None:
    content = {
        "schema": SCHEMA,
        "verdict": summary.verdict,
        "effects": summary.effects,
        "settings": summary.settings,
        "findings": [{key: getattr(finding, key) for key in _FINDING_KEYS} for finding in summary.findings],
        "ranks": [group._asdict() for group in summary.rank_groups],
        "coverage": asdict(summary.coverage),
        "rows": {verdict.value: summary.rows[verdict] for verdict in Verdict},
        "incomplete": summary.incomplete,
        "unchecked": [*summary.unmatched, *summary.warnings],
        "notes": summary.notes,
        "files": files,
    }
    path.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n", encoding="ascii")
