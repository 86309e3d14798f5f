"""Chooses the tables whose rows go into the page, when a run has more than a browser can hold."""

from typing import NamedTuple

from msprobe.comparison.results import Table, Verdict
from msprobe.report.page.packed_rows import pack_rows

MAX_ROWS = 1_000_000  # some 15 MB of page
MAX_TABLES = 128


class _Kept(NamedTuple):
    priority: tuple[int, ...]  # the lowest is dropped last
    number: int
    row_count: int
    packed: str


class EmbeddedTables:
    """Keeps the packed rows of the tables that matter most. The one that matters most is kept whatever its size."""

    def __init__(self) -> None:
        self._kept: list[_Kept] = []

    def offer(self, number: int, table: Table) -> None:
        """Pack and keep the table if there is room, dropping tables that matter less."""
        offered = _Kept(_priority(table), number, table.summary.rows.total(), "")
        kept: list[_Kept] = []
        room = MAX_ROWS
        for entry in sorted([*self._kept, offered])[:MAX_TABLES]:
            room -= entry.row_count
            if kept and room < 0:
                break
            kept.append(entry._replace(packed=pack_rows(table)) if entry is offered else entry)
        self._kept = kept

    def packed_by_number(self) -> dict[int, str]:
        return {entry.number: entry.packed for entry in self._kept}


def _priority(table: Table) -> tuple[int, ...]:
    """Return a sort key: tables in which an error began, the earliest first; then those that fail, warn and pass."""
    positions = [cause.position for cause in table.causes if cause.verdict is Verdict.ERROR]
    if positions:
        return 0, table.place.step or 0, min(positions)
    return (len(Verdict) - list(Verdict).index(table.summary.verdict),)
