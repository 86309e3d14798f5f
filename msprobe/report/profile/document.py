"""A profile report, before it has a format. Times are in microseconds, and shares in percent."""

from collections.abc import Sequence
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


class Column(NamedTuple):
    key: str  # in JSON
    title: str
    unit: Unit = Unit.TEXT

    @property
    def heading(self) -> str:
        """For files that hold bare numbers."""
        return self.title + {Unit.TIME: " (us)", Unit.CHANGE: " (us)", Unit.PERCENT: " (%)"}.get(self.unit, "")

    def spell(self, value: Value) -> str:
        if value is None or isinstance(value, str) or self.unit is Unit.TEXT:
            return "" if value is None else str(value)
        if self.unit is Unit.COUNT:
            return f"{value:,.1f}".removesuffix(".0")
        if self.unit is Unit.PERCENT:
            return f"{value:.1f}%"
        return "+" * (self.unit is Unit.CHANGE and value > 0) + duration(value)


@dataclass(frozen=True, slots=True)
class Section:
    key: str
    title: str
    columns: tuple[Column, ...]
    rows: Sequence[tuple[Value, ...]]
    bars: tuple[str, ...] = ()  # the keys of the columns to draw
    is_stacked: bool = False


@dataclass(slots=True)
class Document:
    stem: str
    headline: str
    tone: Verdict
    facts: list[tuple[str, str]]
    shown: list[Section]  # on the terminal and the page
    data: list[Section]  # in the workbook and the JSON file; the first is also the CSV file
    incomplete: list[str]
    notes: list[str]
    extra: dict[str, object] = field(default_factory=dict)  # for the JSON file


def duration(microseconds: float) -> str:
    size = abs(microseconds)
    unit, scale = ("s", 1e6) if size >= 1e7 else ("ms", 1e3) if size >= 1e4 else ("us", 1)
    return f"{microseconds / scale:,.1f} {unit}"
