"""What a cell may hold in a table that is to be written."""

from enum import Enum


class Flag(Enum):
    """A boolean cell. `True` itself equals 1, and would share its entry in the writers' caches."""

    TRUE = True
    FALSE = False

    __hash__ = object.__hash__

    def __str__(self) -> str:
        return str(self.value)


Cell = str | int | float | Flag  # numbers are finite; the empty string is an empty cell


class Span:
    """Neighbouring cells that many rows share. It hashes by identity, so a writer formats it only once."""

    __slots__ = ("cells",)

    def __init__(self, *cells: Cell) -> None:
        self.cells = cells


CellRow = tuple[Cell | Span, ...]


def flatten(row: CellRow) -> list[Cell]:
    """Return the row with each span replaced by its cells."""
    return [cell for part in row for cell in (part.cells if type(part) is Span else (part,))]  # type: ignore[misc]
