"""Splitting a CSV file into cells, whichever separator it has."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from msprobe.core.errors import UserError
from msprobe.core.files.reading import reading_from, regular_file_size
from msprobe.formats.tables.headers import MAX_TITLE_LINES, Columns, Line

SEPARATORS = ",;\t|"
_MAX_HEADER = 1 << 16
_MAX_LINE = 1 << 26  # a call stack can take megabytes
_FIRST_SEPARATOR = re.compile(rf'(?:"[^"]*"|[^"{SEPARATORS}])*([{SEPARATORS}])')


def split_csv(path: Path, columns: Columns) -> Iterator[Line]:
    """Yield every line, split at the separator of the header, or of the line that comes closest to being one.

    A `sep=` line is ignored: a program that saves the file again may keep it and change the separator.
    """
    texts = _read_lines(path)
    head: list[str] = []
    most, separator = 0, SEPARATORS[0]
    for text in islice(texts, MAX_TITLE_LINES):
        head.append(text)
        for candidate in SEPARATORS:
            cells = text[:_MAX_HEADER].split(candidate)
            if not columns.lacking(cells):
                return _split(chain(head, texts), candidate)
            if (count := len(columns.known(cells))) > most:
                most, separator = count, candidate
    return _split(chain(head, texts), separator)


def split_each_line(path: Path) -> Iterator[Line]:
    """Yield the lines of a file without a header, each split at its first separator. Skips lines that have none."""
    for number, text in enumerate(_read_lines(path), 1):
        if found := _FIRST_SEPARATOR.match(text[:_MAX_HEADER]):
            yield from (line._replace(number=number) for line in _split([text], found[1]))


def _read_lines(path: Path) -> Iterator[str]:
    with reading_from(path):
        regular_file_size(path)  # a pipe would block for ever
        with (
            path.open("rb") as raw,
            io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "replace", newline="") as file,
        ):
            while text := file.readline(_MAX_LINE):
                if len(text) == _MAX_LINE:
                    raise UserError(f"{path} has a line of over {_MAX_LINE:,} characters", "name a table")
                yield text.replace("\0", "")


def _split(texts: Iterable[str], separator: str) -> Iterator[Line]:
    last = ""

    def remembered() -> Iterator[str]:
        nonlocal last
        for text in texts:
            last = text
            yield text

    csv.field_size_limit(max(csv.field_size_limit(), _MAX_LINE))
    # Without `strict`, a quote that is not closed takes the next row into its cell, and that row is lost unnoticed.
    reader = csv.reader(remembered(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        try:
            for cells in reader:
                yield Line(reader.line_num, cells, last.endswith(("\n", "\r")))
            return
        except csv.Error:
            yield Line(reader.line_num, [], fault="it is cut off inside a quoted cell, or has a stray quote")
