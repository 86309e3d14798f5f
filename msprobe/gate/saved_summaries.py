"""What a run's `summary_TS.json` knows and its tables cannot show: that one of them is gone, or has lost rows."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from msprobe.core.errors import UserError
from msprobe.core.files import read_bytes
from msprobe.core.output import is_half_published
from msprobe.gate.suites import Suite
from msprobe.report.summary_json import SCHEMA

_MAX_BYTES = 256 << 20


def check_summaries(folders: Iterable[Path], tables: Mapping[Path, Suite]) -> Suite:
    suite = Suite("run")
    # Without the extension, which changes when a table is saved in another format.
    counts = {os.path.realpath(path.with_suffix("")): table.rows.total() for path, table in tables.items()}
    for path in sorted({path for folder in folders for path in folder.rglob(f"summary_{'[0-9]' * 14}.json")}):
        try:
            _check(path, counts, suite)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise UserError(f"{path} is damaged", remedy="copy it again, or name the tables one by one") from None
    for path in tables:
        if any(is_half_published(path, output) for output in path.parents[:3]):
            suite.add_gap(f"the run that wrote {path} has not put all its files in place")
    return suite


def _check(path: Path, counts: Mapping[str, int], suite: Suite) -> None:
    summary = json.loads(read_bytes(path, _MAX_BYTES))
    if summary["schema"] != SCHEMA:
        raise UserError(f"{path} has schema {summary['schema']!r:.20}, and not {SCHEMA}", remedy="upgrade msprobe")
    files = [path.parent / name for name in summary["files"] if name.endswith((".xlsx", ".csv"))]
    found = {file: counts.get(os.path.realpath(file.with_suffix(""))) for file in files}
    missing = [file for file, count in found.items() if count is None]
    for file in missing:
        suite.add_gap(f"{file} is missing, and {path.name} lists it")
    rows, expected = sum(filter(None, found.values())), sum(summary["rows"].values())
    if files and not missing and rows < expected:
        suite.add_gap(f"{path} counts {expected:,} rows, and its tables hold {rows:,}")
    if summary["coverage"]["bench_only"] or (summary["verdict"] == "warning" and not summary["rows"]["warning"]):
        for reason in summary["unchecked"]:
            suite.add_doubt(str(reason))
