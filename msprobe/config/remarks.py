"""The errors, warnings and notes that checking a settings file gives."""

import json
from enum import Enum
from itertools import islice
from typing import NamedTuple


class Severity(Enum):
    ERROR = "error"
    WARNING = "warning"  # it will run, though perhaps not as meant
    NOTE = "note"  # valid for mindstudio-probe, and it stops a recording here


class Remark(NamedTuple):
    severity: Severity
    cause: str
    remedy: str


def describe_setting(key: str, value: object) -> str:
    pieces = json.JSONEncoder(ensure_ascii=False, default=str).iterencode(value)
    text = "".join(islice(pieces, 200))  # never all of it, which may be nested up to the limit of recursion
    return f'"{key:.100}" is {text if len(text) <= 160 else text[:157] + "..."}'
