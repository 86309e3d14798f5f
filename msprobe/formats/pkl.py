"""The `.pkl` files of mindstudio-probe's predecessor, with a JSON list on each line. Real pickles are never run."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msprobe.core.errors import UserError
from msprobe.core.files.reading import reading_from, regular_file_size
from msprobe.formats.pickles.pickle_machine import Name
from msprobe.formats.pickles.torch_pickle import MAX_PICKLE_BYTES, load_pickle

_MAX_LINE_BYTES = 16 << 20


def read_records(path: Path) -> Iterator[Any]:
    """Yield a file's records one by one, so that those ahead of a damaged line are not lost."""
    with reading_from(path):
        size = regular_file_size(path)
        if not size:
            raise UserError(f"{path} is empty", remedy="copy the file again")
        with path.open("rb") as file:
            if file.peek(2).startswith((b"\x80", b"PK")):
                yield from _pickled_records(path, file, size)
                return
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_BYTES), b""), 1):
                try:
                    yield json.loads(line) if line.strip() else None
                except (ValueError, RecursionError):
                    cause = f"{path}, line {number}, is not UTF-8 JSON: {line.decode(errors='replace').strip():.200}"
                    raise UserError(cause, "copy the file again; a run that was killed cuts its last line") from None


def _pickled_records(path: Path, file: Any, size: int) -> Iterator[Any]:
    remedy = "pk takes lists of records; for tensors that torch.save wrote, use pt"
    if size > MAX_PICKLE_BYTES:
        raise UserError(f"{path} is a real pickle of more than {MAX_PICKLE_BYTES:,} bytes", remedy)
    while file.peek(1):
        try:
            content = load_pickle(file)
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise UserError(f"{path} is not a pickle of plain values ({error!s:.200})", remedy) from None
        if type(content) is dict:
            content = [[name, *rest] if type(rest) in (list, tuple) else rest for name, rest in content.items()]
        is_one_record = type(content) in (list, tuple) and content and type(content[0]) is str
        for record in content if type(content) in (list, tuple) and not is_one_record else [content]:
            if type(record) is Name:
                raise UserError(f"{path} is a real pickle that names {record.text}, which was not loaded", remedy)
            if type(record) not in (list, tuple):
                raise UserError(f"{path} is a real pickle that holds a {type(record).__name__}, not a record", remedy)
            yield record
