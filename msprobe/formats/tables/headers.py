"""The lines of a CSV file or a sheet, the columns that a kind of table has, and where a header line puts them."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

Cells = dict[str, str]  # one row, by the caller's name for each column
MAX_TITLE_LINES = 100  # the header is looked for in this many
SUM_LABEL = re.compile(r"(grand |sub)?(total|sum)s?:?|合计|总计", re.IGNORECASE)  # of a row that a user added


class Line(NamedTuple):
    number: int  # in the file; the last, for a row whose cells hold line breaks
    cells: list[str]
    has_end: bool = True  # false for a file's last line without a line end, which may have been cut off
    fault: str = ""  # why it could not be split into cells


class Columns:
    """What to look for in a header. Titles match whatever their letter case, spaces and punctuation.

    Args:
        titles: The columns to read: their titles, or for each of the caller's names the titles that it may have.
        needed: The header is the first line that has all the columns of one of these groups.
        numbers: The columns whose numbers are returned with a decimal point and without thousands separators.
        may_end_early: The columns that a whole line may leave out at its end, as some programs do with empty cells.
        keeps_others: Whether columns with other titles are returned too, under those titles.
    """

    def __init__(
        self,
        titles: Iterable[str] | Mapping[str, Sequence[str]],
        needed: Sequence[Sequence[str]],
        numbers: Collection[str] = (),
        may_end_early: Collection[str] = (),
        keeps_others: bool = False,
    ) -> None:
        self._titles = titles if isinstance(titles, Mapping) else {title: (title,) for title in titles}
        self._names = {simplified(title): name for name, own in self._titles.items() for title in own}
        self._needed, self._may_end_early, self._keeps_others = needed, may_end_early, keeps_others
        self.numbers = numbers

    def known(self, line: Iterable[str]) -> set[str]:
        """Return the columns whose titles stand in this line."""
        return {name for cell in line if (name := self._names.get(simplified(cell)))}

    def lacking(self, line: Iterable[str]) -> list[str]:
        """Return the fewest titles that this line would need to be a header."""
        known = self.known(line)
        return min(([self._titles[name][0] for name in group if name not in known] for group in self._needed), key=len)

    def locate(self, line: Sequence[str]) -> "Header":
        """Find each column's position in a header line."""
        titles = [simplified(cell) for cell in line]
        places: dict[str, int] = {}
        copies = []
        for place, title in enumerate(titles):
            if name := self._names.get(title):
                first = places.setdefault(name, place)
                if first != place and titles[first] == title:
                    copies.append((first, place))
        fewest = 1 + max((place for name, place in places.items() if name not in self._may_end_early), default=0)
        if self._keeps_others:
            places |= {line[place]: place for place, title in enumerate(titles) if title and title not in self._names}
        width = 1 + max(place for place, cell in enumerate(line) if cell.strip())
        return Header([cell.strip() for cell in line], places, copies, width, fewest)


class Header(NamedTuple):
    titles: list[str]
    places: dict[str, int]
    copies: list[tuple[int, int]]  # the places of a title that stands twice
    width: int  # up to the last title
    fewest_cells: int  # in a line that has its line end


def simplified(title: str) -> str:
    """Return a title in lower case, without spaces and punctuation."""
    # NFKC turns full-width letters into plain ones, and the micro sign into the Greek letter.
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", title).lower().replace("\u03bc", "u"))
