"""Turning the words of a command line into settings, without knowing the program's parser."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from msprobe.config.setups.model import Settings, flatten

_FLAG = re.compile(r"(--?(?!inf$)[A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w./-]*)=(.*)", re.DOTALL)  # as Hydra takes them


def parse_arguments(words: Sequence[str]) -> Settings:
    """Return the value of each `--flag` and `name=value`. A flag without one is true, and one with several has a list.

    Other words are named `argument 1` and so on. A flag that is given twice keeps both values, since only the program
    knows whether the second replaces the first.
    """
    given: list[tuple[str, list[str]]] = []
    takes_values, positions = False, 0
    for word in words:
        if named := _FLAG.fullmatch(word) or _OVERRIDE.fullmatch(word):
            takes_values = named[2] is None
            given.append((named[1], [] if takes_values else [named[2]]))
        elif word == "--" or (word.endswith(".py") and not (takes_values and not given[-1][1])):
            takes_values = False  # the script follows its launcher's flags
        elif takes_values:
            given[-1][1].append(word)
        elif not _is_folder(word):
            positions += 1
            given.append((f"argument {positions}", [word]))
    values: dict[str, list[Any]] = {}
    for name, texts in given:
        value = _one_or_all([tree_or_text(text) for text in texts] or [True])
        if value not in values.setdefault(name, []):
            values[name].append(value)
    return flatten({name: _one_or_all(each) for name, each in values.items()})


def _is_folder(word: str) -> bool:
    """Say whether a word is a path without a file's extension. Without a flag, that is where the output goes."""
    return "/" in word and "." not in word.rpartition("/")[2]


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values


def tree_or_text(text: str) -> Any:
    """Return the mapping that a text holds as JSON, or else the text."""
    if text.startswith("{") and text.count("{") + text.count("[") < 100:
        with suppress(ValueError):
            return json.loads(text)
    return text
