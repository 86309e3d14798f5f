"""Numbers as spreadsheet programs spell them: `1,234.5`, `1.234,5` or `1 234,5`."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path

from msprobe.core.errors import UserError

_SPELLED = re.compile(
    r"[-+]?(?:[0-9]*|[1-9][0-9]{0,2}(?P<group>[., '_])[0-9]{3}(?:(?P=group)[0-9]{3})*)"
    r"(?:(?!(?P=group))(?P<point>[.,])[0-9]*)?(?:[eE][-+]?[0-9]+)?(?: ?%)?"
)
_AMBIGUOUS = re.compile(r"[-+]?[1-9][0-9]{0,2}([.,])[0-9]{3}")
_UNSIGNED = re.compile(r"\+?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?")
_OTHER_SEPARATOR, _GROUPED_BY_POINTS = re.compile(r"[, '_]"), re.compile(r"\.[0-9]{3}\.")  # faster apart than as one
_TYPOGRAPHIC = str.maketrans("\u2212\u2019", "-'")
_OTHER_MARK = {".": ",", ",": "."}


class NumberReader:
    """Reads the numbers of one file. Its `samples` settle what `1,234` and `1.234` mean.

    A file may have both decimal marks: a cell that a spreadsheet program took for text keeps its point.
    """

    def __init__(self, samples: Iterable[str], path: Path) -> None:
        texts = set(map(_in_ascii, samples))
        clear = [found for text in texts if not _AMBIGUOUS.fullmatch(text) and (found := _match_number(text))]
        shown = {found["point"] for found in clear if found["point"]}
        implied = {_OTHER_MARK[found["group"]] for found in clear if found["group"] in _OTHER_MARK}
        self._decimal_marks, self._path = shown or implied, path
        self._groups_by_points = self._decimal_marks == {","}

    def are_plain(self, texts: Iterable[str]) -> bool:
        """Say, quickly, whether `plain` would surely leave all these texts as they are."""
        joined = "|".join(texts)
        if self._groups_by_points or not joined.isascii():
            return False
        return not (_OTHER_SEPARATOR.search(joined) or _GROUPED_BY_POINTS.search(joined))

    def plain(self, cell: str, line: int | None = None) -> str:
        """Return a number as Python spells it, and any other text as it is."""
        text = _in_ascii(cell)
        if ambiguous := _AMBIGUOUS.fullmatch(text):
            mark = ambiguous[1]
            if mark == "," and not self._decimal_marks:
                raise self._error(text, line, "may have a decimal comma or a thousands separator")
            group = mark if self._decimal_marks == {_OTHER_MARK[mark]} else None
        elif found := _match_number(text):
            group = found["group"]
            # Where the comma is the decimal mark, a spreadsheet program opens 1.976110 as 1.976.110.
            if group in self._decimal_marks and not found["point"]:
                raise self._error(text, line, f'groups its digits by "{group}", the decimal mark of other numbers')
        else:
            return cell
        return (text.replace(group, "") if group else text).replace(" ", "").replace(",", ".")

    def read(self, text: str) -> Decimal:
        """Parse a number that is 0 or more. Raises `ValueError` for anything else."""
        if self._groups_by_points or not _UNSIGNED.fullmatch(text):
            text = self.plain(text)
            if not _UNSIGNED.fullmatch(text):
                raise ValueError(text)
        return Decimal(text)

    def _error(self, text: str, line: int | None, cause: str) -> UserError:
        place = self._path if line is None else f"{self._path}, line {line}"
        remedy = "use the file as it was written, or save it with a decimal point and no thousands separators"
        return UserError(f"in {place}, {text:.40} {cause}", remedy)


def is_number(text: str) -> bool:
    return _match_number(text) is not None


def _in_ascii(text: str) -> str:
    """Replace full-width, no-break and typographic digits, spaces and signs with plain ones."""
    return text if text.isascii() else unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHIC)


def _match_number(text: str) -> re.Match[str] | None:
    found = _SPELLED.fullmatch(text)
    return found if found and any(map(str.isdigit, text[:3])) else None
