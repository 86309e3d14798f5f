"""The one place that reads a JSON file that a person has typed."""

import json
from pathlib import Path
from typing import Any

from msprobe.core.errors import UserError
from msprobe.core.files.reading import read_bytes

MAX_JSON_BYTES = 1 << 20


def load_json(path: Path, example: str) -> object:
    """Read a JSON file, and refuse a key with two values. `example` is suggested if the file is empty."""

    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content: dict[str, Any] = {}
        for key, value in pairs:
            if key in content and content[key] != value:
                raise UserError(f'{path} gives "{key}" twice, with different values', remedy="remove one of them")
            content[key] = value
        return content

    raw = read_bytes(path, MAX_JSON_BYTES)
    if not raw.strip():
        raise UserError(f"{path} is empty", remedy=f"write {example}")
    try:
        return json.loads(raw, object_pairs_hook=refuse_repeats)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (byte {error.start})", remedy="save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is not valid JSON: {error}",
            remedy="use straight double quotes, no comments, no comma before a closing bracket, and / in paths",
        ) from None
