"""Reading a script or a log line by line, however it was saved."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from msprobe.core.files.reading import reading_from, regular_file_size

_MAX_LINE = 1 << 20  # a progress bar may never end its line


def read_lines(path: Path) -> Iterator[str]:
    """Yield a file's lines without their ends. Bytes that are not UTF-8, as in a comment in GBK, are escaped."""
    with reading_from(path):
        regular_file_size(path)
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))  # by its byte order mark: PowerShell writes UTF-16
        with path.open(encoding=encoding, errors="backslashreplace") as text:
            for line in iter(partial(text.readline, _MAX_LINE), ""):
                yield line.rstrip("\n").replace("\xa0", " ")  # as in text that was copied from a web page
