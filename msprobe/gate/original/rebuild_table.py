"""Rebuilding the `Table` of a comparison from its saved rows."""

import math
from collections import Counter
from pathlib import Path

from msprobe.comparison.plan.dump_pairs import Place
from msprobe.comparison.results import CallPair, Row, Table
from msprobe.dump.model import Call, Content, Format, Mode, Role, Tensor, Value
from msprobe.formats.tables.headers import Cells
from msprobe.gate.original.parse_cells import NOTHING, read_content, read_deviation
from msprobe.gate.original.restore_order import is_sorted, restore_order
from msprobe.gate.original.row_names import RowName, parse_row_name
from msprobe.report.sheets.cells import parse_number
from msprobe.report.sheets.columns import CHECKSUMS, NAME


class TableBuilder:
    """Takes the rows of one table in any order."""

    def __init__(self) -> None:
        self.rows: list[Row] = []  # as they were added
        self._names: list[RowName] = []
        self._mode = Mode.STATISTICS
        self._tensors: dict[tuple[str, Tensor], Tensor] = {}
        self._across_frameworks = False

    def add_row(self, cells: Cells) -> Row:
        """Add a row that has a target. Raises `ValueError`, with the cause, if it cannot be read."""
        self._mode = Mode.CHECKSUM if CHECKSUMS[0] in cells else Mode.TENSOR if "MaxAbsErr" in cells else self._mode
        name, partner = parse_row_name(cells[NAME]), cells.get("Bench Name", cells[NAME])
        row = Row(Value(cells[NAME], name.slot, name.role, self._content(cells, "NPU")), None)
        if partner not in NOTHING:
            row.bench = Value(partner, name.slot, name.role, self._content(cells, "Bench"))
        target, bench = row.target.content, row.bench and row.bench.content
        if type(target) is Tensor and type(bench) is Tensor:
            self._across_frameworks |= target.dtype.startswith("torch.") != bench.dtype.startswith("torch.")
            if target.shape == bench.shape:
                row.deviation = read_deviation(cells, target, bench)
                row.unreadable = "its tensor files were not compared" if _lacks_metrics(row, bench, cells) else None
        self.rows.append(row)
        self._names.append(name)
        return row

    def finish(self, path: Path, place: Place) -> Table:
        formats = {name.format for name in self._names}
        kind = next((each for each in (Format.RECORDS, Format.GRAPH) if each in formats), Format.LOOSE)
        named = sorted(zip(self._names, self.rows, strict=True), key=lambda entry: entry[0].time)
        calls = _group_into_calls(named)
        if any(name.time for name in self._names):
            for pair in calls:
                pair.rows.sort(key=lambda row: (row.target.role is Role.OUTPUT, row.target.slot))
                pair.target.values = [row.target for row in pair.rows]
        elif is_sorted(calls, [row.target.name for row in self.rows]):
            calls = restore_order(calls)
        table = Table(place._replace(format=kind), path, path, self._mode, calls)
        table.across_frameworks = self._across_frameworks
        return table

    def _content(self, cells: Cells, side: str) -> Content:
        """Read one side's value. Equal tensors of one side become one object, as in a dump, but never those of two."""
        content = read_content(cells, side)
        return self._tensors.setdefault((side, content), content) if type(content) is Tensor else content


def _lacks_metrics(row: Row, bench: Tensor, cells: Cells) -> bool:
    """Say whether metrics are missing that should be there. Graph mode gives a single value none."""
    if "MaxAbsErr" not in cells or row.deviation is None or row.deviation.nonfinite_mismatches:
        return False
    return bool(bench.shape) and math.prod(bench.shape) > 0 and parse_number(cells["MaxAbsErr"]) is None


def _group_into_calls(named: list[tuple[RowName, Row]]) -> list[CallPair]:
    """Group rows by call. A slot that comes again begins the next run of its call, as in a graph's kernels."""
    calls: dict[tuple[str, int], CallPair] = {}
    seen: Counter[tuple[str, str]] = Counter()
    for name, row in named:
        run = seen[name.call, name.slot]
        seen[name.call, name.slot] += 1
        if (name.call, run) not in calls:
            count = len(calls) if name.format is Format.GRAPH else name.number
            calls[name.call, run] = CallPair(Call(name.call, name.operator, count, name.phase, []), None, [], [])
        pair = calls[name.call, run]
        pair.rows.append(row)
        pair.target.values.append(row.target)
        if row.bench:
            pair.bench = pair.bench or Call(*parse_row_name(row.bench.name)[:4], [])
            pair.bench.values.append(row.bench)
    return list(calls.values())
