"""A profile report, before it has a format. Times are in microseconds, and shares in percent."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from msprobe.comparison.results import Verdict

Value = str | int | float | None


class Unit(Enum):
    TEXT = ""
    COUNT = "count"
    TIME = "us"
    CHANGE = "us gained or lost"
    PERCENT = "%"


class TimeFormat(NamedTuple):
    """One unit and one number of decimals, for times that are read side by side."""

    unit: str
    microseconds: float
    decimals: int

    @classmethod
    def for_times(cls, times: Iterable[Value]) -> "TimeFormat":
        """Choose the unit by the longest time, and the decimals by the shortest."""
        sizes = [abs(time) for time in times if isinstance(time, int | float) and time]
        longest, shortest = max(sizes, default=0), min(sizes, default=0)
        if longest < 1e4:
            return cls("us", 1, 1)
        unit, size = ("s", 1e6) if longest >= 1e7 and shortest >= 1e5 else ("ms", 1e3)
        return cls(unit, size, 1 if shortest >= 10 * size else 3)

    def spell(self, time: float) -> str:
        return f"{time / self.microseconds:,.{self.decimals}f} {self.unit}"


class Column(NamedTuple):
    key: str  # in JSON
    title: str
    unit: Unit = Unit.TEXT
    has_own_format: bool = False  # its times are far shorter than the others of its table

    @property
    def heading(self) -> str:
        """The title with its unit, for files that hold bare numbers."""
        return self.title + {Unit.TIME: " (us)", Unit.CHANGE: " (us)", Unit.PERCENT: " (%)"}.get(self.unit, "")

    def spell(self, value: Value, times: TimeFormat) -> str:
        if value is None or isinstance(value, str) or self.unit is Unit.TEXT:
            return "" if value is None else str(value)
        if self.unit is Unit.COUNT:
            return f"{value:,.1f}".removesuffix(".0")
        if self.unit is Unit.PERCENT:
            return f"{value:.1f}%"
        return f"+{times.spell(value)}" if self.unit is Unit.CHANGE and value > 0 else times.spell(value)


@dataclass(frozen=True, slots=True)
class Section:
    key: str
    title: str
    columns: tuple[Column, ...]
    rows: Sequence[tuple[Value, ...]]
    bars: tuple[str, ...] = ()  # the keys of the columns to draw
    is_stacked: bool = False

    def spell_rows(self, count: int) -> list[list[str]]:
        """Return the first rows as text. A column has one unit, which it shares with the others where it can."""
        rows = self.rows[:count]
        timed = [n for n, column in enumerate(self.columns) if column.unit in (Unit.TIME, Unit.CHANGE)]
        shared = TimeFormat.for_times(row[n] for row in rows for n in timed if not self.columns[n].has_own_format)
        formats = [
            TimeFormat.for_times(row[n] for row in rows) if column.has_own_format else shared
            for n, column in enumerate(self.columns)
        ]
        return [list(map(Column.spell, self.columns, row, formats)) for row in rows]


@dataclass(slots=True)
class Document:
    stem: str  # of the files' names
    headline: str
    tone: Verdict  # colours the headline
    facts: list[tuple[str, str]]
    shown: list[Section]  # on the terminal and the page
    data: list[Section]  # in the workbook and the JSON file; the first is also the CSV file
    incomplete: list[str]
    notes: list[str]
    extra: dict[str, object] = field(default_factory=dict)  # for the JSON file

    @property
    def labelled_lines(self) -> list[tuple[str, str]]:
        """The facts, the reasons why the report is incomplete, and the notes."""
        return [*self.facts, *(("Incomplete", text) for text in self.incomplete), *(("Note", n) for n in self.notes)]
