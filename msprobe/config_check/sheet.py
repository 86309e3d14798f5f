"""One sheet of `result.xlsx`, before it is written."""

from typing import NamedTuple

from msprobe.comparison.results import Verdict, worst
from msprobe.formats.tables.cell_types import CellRow


class Entry(NamedTuple):
    cells: CellRow
    verdict: Verdict
    sentence: str  # for the terminal, unless the verdict is `pass`


class Sheet(NamedTuple):
    name: str
    columns: str  # separated by commas
    entries: list[Entry]

    @property
    def verdict(self) -> Verdict:
        return worst(entry.verdict for entry in self.entries)
