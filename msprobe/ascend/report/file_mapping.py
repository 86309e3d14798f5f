"""The file of `msaccucmp.py compare -map`, which lists the dump files that would be compared with each other."""

from pathlib import Path

from msprobe.ascend.report.operator_sheet import NOT_COMPUTED, operator_pairs
from msprobe.comparison.results import Table
from msprobe.formats.tables.csv_writer import csv_text

_COLUMNS = ("Index", "OpType", "NPUDump", "GroundTruth", "TensorIndex", "NPUDumpPath", "GroundTruthPath")


def write_mapping(path: Path, table: Table) -> None:
    lines = []
    for call, pair in operator_pairs(table):
        files = [(r.target.name, r.target.file or "", (r.bench and r.bench.file) or NOT_COMPUTED) for r in pair.rows]
        for cells in files or [(NOT_COMPUTED,) * 3]:
            lines.append((call.group, call.type, call.name, call.originals_cell, *cells))
    path.write_bytes(csv_text(_COLUMNS, lines).encode(errors="backslashreplace"))
