"""The rows and numbers of a profiler's CSV file, also after a spreadsheet program has saved it again."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import islice, tee
from pathlib import Path

from msprobe.core.errors import UserError

Cells = dict[str, str]  # by our name for each column

_MAX_TITLE_LINES = 20
_MAX_LINE = 1 << 20
_ABSENT = ("", "n/a", "na", "#n/a", "-", "null", "none")
_GROUPING = "[ '\u00a0\u202f_{}]"


def simplified(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower().replace("\u00b5", "u").replace("\u03bc", "u"))


def read_sheet(
    path: Path, columns: Mapping[str, str], needed: Iterable[set[str]]
) -> Iterator[tuple[int, Cells | None]]:
    """Each row with its line, or None for one that does not fit the header. Nothing comes without a header.

    `columns` gives our name for each simplified title. The header is the first line that has one of the `needed` sets.
    """
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        with path.open(encoding=encoding, errors="replace", newline="") as file:
            lines = iter(lambda: file.readline(_MAX_LINE).replace("\0", ""), "")
            for number, line in enumerate(islice(lines, _MAX_TITLE_LINES), 1):
                for delimiter in ",;\t|":
                    titles = [simplified(cell) for cell in line.split(delimiter)]
                    if any(keys <= set(map(columns.get, titles)) for keys in needed):
                        yield from _rows(lines, delimiter, titles, columns, number)
                        return
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}", "check the path and its permissions") from None
    except csv.Error as error:
        raise UserError(f"cannot read {path}: {error}", remedy="look for a quote that is not closed") from None


def _rows(
    lines: Iterator[str], delimiter: str, titles: list[str], columns: Mapping[str, str], skipped: int
) -> Iterator[tuple[int, Cells | None]]:
    places = {columns[title]: place for place, title in reversed(list(enumerate(titles))) if title in columns}
    width = max(place for place, title in enumerate(titles) if title) + 1
    first, last = min(places.values()), max(places.values())
    lines, copies = tee(lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t")
    seen = 0
    for row in reader:
        *_, line = islice(copies, reader.line_num - seen)
        seen, is_cut_off = reader.line_num, len(row) < width and not line.endswith(("\n", "\r"))
        if is_cut_off or len(row) <= last or any(map(str.strip, row[width:])):
            if any(map(str.strip, row)):
                yield skipped + reader.line_num, None
            continue
        cells = {key: row[place].strip() for key, place in places.items()}
        if any(cells.values()) and not (row[first][:1].isalpha() and simplified(row[first]) == titles[first]):
            yield skipped + reader.line_num, {key: cell for key, cell in cells.items() if cell.lower() not in _ABSENT}


class Numbers:
    """Reads numbers by one column's convention: `1,234.5` or `1.234,5`."""

    def __init__(self, samples: Sequence[str], path: Path) -> None:
        marks = (mark for text in samples for mark in ".," if self._is_decimal_mark(mark, text))
        point = next(marks, None) or ("." if any(text.count(",") > 1 for text in samples) else None)
        if point is None and (unclear := next((text for text in samples if "," in text), None)):
            raise UserError(
                f"in {path}, {unclear} may have a decimal comma or a thousands separator",
                remedy="use the file as the profiler wrote it, or save it with a decimal point",
            )
        self._point = point or "."
        self._grouping = re.compile(_GROUPING.format("," if self._point == "." else "."))
        digits = rf"[0-9]*|[0-9]{{1,3}}({self._grouping.pattern}[0-9]{{3}})+"
        self._number = re.compile(rf"\+?({digits})({re.escape(self._point)}[0-9]*)?([eE][-+]?[0-9]{{1,2}})?")

    def read(self, text: str) -> Decimal:
        """Raises `ValueError` for anything but a number from 0 up."""
        if not (self._number.fullmatch(text) and any(map(str.isdigit, text[:2]))):
            raise ValueError(text)
        return Decimal(self._grouping.sub("", text).replace(",", "."))

    @staticmethod
    def _is_decimal_mark(mark: str, text: str) -> bool:
        before, found, after = text.rpartition(mark)
        could_group = re.fullmatch(r"[1-9][0-9]{0,2}", before) and re.fullmatch(r"[0-9]{3}", after)
        return bool(found and mark not in before and re.fullmatch(r"[0-9]+([eE].*)?", after) and not could_group)
