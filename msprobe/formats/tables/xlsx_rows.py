"""The XML of a sheet's rows: written in C where that is compiled, and otherwise in Python."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec

from msprobe.formats.tables.cell_types import Cell, CellRow, Flag, Span

_KNOWN_CELLS = 2048
_digits = msgspec.json.Encoder().encode  # the shortest that give a float back, several times as fast as `repr`


class Style(NamedTuple):
    """All that it takes to write cells in one style. The C code reads these fields by their position."""

    known: "_KnownCells"
    opening: bytes  # of each cell's tag
    strings: dict[str, int]  # the workbook's shared strings, with their numbers
    digits: Callable[[float], bytes] = _digits
    span_type: type[Span] = Span


def make_style(number: int, strings: dict[str, int]) -> Style:
    opening = b'<c s="%d"' % number if number else b"<c"
    return Style(_KnownCells(opening, strings), opening, strings)


def rows_in_python(rows: tuple[tuple[int, CellRow], ...], first: int, styles: tuple[Style, ...], /) -> bytes:
    """Return the XML of rows, which are numbered from `first`. Each row comes with the index of its style."""
    return b"".join(
        b'<row r="%d">%b</row>' % (number, b"".join(map(styles[look].known.__getitem__, cells)))
        for number, (look, cells) in enumerate(rows, first)
    )


try:
    from msprobe.formats.tables._xlsx_rows import rows_in_c as _rows_xml
except ImportError:
    _rows_xml = rows_in_python


def rows_xml(rows: tuple[tuple[int, CellRow], ...], first: int, styles: tuple[Style, ...]) -> bytes:
    """Return what `rows_in_python` does, by the fastest means, and keep the styles' memory within bounds."""
    for style in styles:
        if len(style.known) > _KNOWN_CELLS:
            style.known.clear()
    return _rows_xml(rows, first, styles)


class _KnownCells(dict[Cell | Span, bytes]):
    """Each cell's XML. Most cells repeat, and a lookup is far cheaper than formatting."""

    def __init__(self, opening: bytes, strings: dict[str, int]) -> None:
        self._opening, self._strings = opening, strings

    def __missing__(self, cell: Cell | Span) -> bytes:
        opening = self._opening
        if type(cell) is float or type(cell) is int:  # numbers are not kept: 1 and 1.0 are one key
            return b"%b><v>%b</v></c>" % (opening, _digits(cell))
        if type(cell) is str and cell:
            xml = b'%b t="s"><v>%d</v></c>' % (opening, self._strings.setdefault(cell, len(self._strings)))
        elif isinstance(cell, Span):
            xml = b"".join(map(self.__getitem__, cell.cells))
        elif isinstance(cell, Flag):
            xml = b'%b t="b"><v>%d</v></c>' % (opening, cell.value)
        else:
            xml = self[str(cell)] if cell else opening + b"/>"  # a `Verdict` is a subclass of str
        self[cell] = xml
        return xml
