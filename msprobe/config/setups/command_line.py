"""Turning the words of a command line into settings, without knowing the program's parser."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msprobe.config.setups.model import Settings, flatten

FOLDER = "folder"
_FLAG = re.compile(r"(--?(?!inf$)[A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w./-]*)=(.*)", re.DOTALL)  # as Hydra takes them


def parse_arguments(words: Sequence[str]) -> Settings:
    """Return the value of each `--flag` and `name=value`. A flag without one is true, and one with several has a list.

    The words must not include the script. Those that follow no flag are named `argument 1`, `folder 1` and so on. A
    flag that is given twice keeps both values, since only the program knows whether the second replaces the first.
    """
    given: list[tuple[str, list[str]]] = []
    takes_values, counts = False, Counter[str]()
    for word in words:
        if named := _FLAG.fullmatch(word) or _OVERRIDE.fullmatch(word):
            takes_values = named[2] is None
            given.append((named[1], [] if takes_values else [named[2]]))
        elif word == "--":
            takes_values = False
        elif takes_values:
            given[-1][1].append(word)
        else:
            kind = FOLDER if _is_folder(word) else "argument"
            counts[kind] += 1
            given.append((f"{kind} {counts[kind]}", [word]))
    values: dict[str, list[Any]] = {}
    for name, texts in given:
        value = _one_or_all([tree_or_text(text) for text in texts] or [True])
        if value not in values.setdefault(name, []):
            values[name].append(value)
    return flatten({name: _one_or_all(each) for name, each in values.items()})


def _is_folder(word: str) -> bool:
    """Say whether a word is a path without a file's extension. Without a flag, that is mostly the output's."""
    return "/" in word and "." not in word.rpartition("/")[2]


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values


def tree_or_text(text: str) -> Any:
    """Return the mapping that a text holds as JSON, or else the text."""
    if text.startswith("{") and text.count("{") + text.count("[") < 100:
        with suppress(ValueError):
            return json.loads(text)
    return text
