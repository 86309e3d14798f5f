"""Which tables the page shows row by row, when a run has more than a browser should be handed."""

from collections.abc import Callable
from typing import NamedTuple

from msprobe.comparison.results import Table, Verdict

MAX_ROWS = 1_000_000  # some 15 MB of page
MAX_TABLES = 128


class _Kept(NamedTuple):
    urgency: tuple[int, ...]  # the lowest is dropped last
    number: int
    row_count: int
    packed: str


class Shelf:
    """Keeps the packed rows of the tables that matter most. The one that matters most is kept whatever its size."""

    def __init__(self) -> None:
        self._kept: list[_Kept] = []

    def offer(self, number: int, table: Table, pack: Callable[[], str]) -> None:
        """`pack` is called only for a table that finds room."""
        newcomer = _Kept(_urgency(table), number, table.summary.rows.total(), "")
        kept: list[_Kept] = []
        room = MAX_ROWS
        for entry in sorted([*self._kept, newcomer])[:MAX_TABLES]:
            room -= entry.row_count
            if kept and room < 0:
                break
            kept.append(entry._replace(packed=pack()) if entry is newcomer else entry)
        self._kept = kept

    def packed_by_number(self) -> dict[int, str]:
        return {entry.number: entry.packed for entry in self._kept}


def _urgency(table: Table) -> tuple[int, ...]:
    """Tables in which an error began, the earliest first; then those that fail, warn and pass."""
    positions = [cause.position for cause in table.causes if cause.verdict is Verdict.ERROR]
    if positions:
        return 0, table.place.step or 0, min(positions)
    return (len(Verdict) - list(Verdict).index(table.summary.verdict),)
