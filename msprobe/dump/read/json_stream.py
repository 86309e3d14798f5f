"""Reading a JSON object one member at a time, so that a file that was cut off still gives what came before."""

import json
import re
from collections.abc import Iterator
from typing import Any

_SPACE = r"[ \t\r\n]*"
_STRING = r'"([^"\\]*(?:\\.[^"\\]*)*)"'
_OPEN = re.compile(rf"{_SPACE}\{{")
_FIRST_KEY = re.compile(rf"{_SPACE}(?:{_STRING}{_SPACE}:{_SPACE}|\}})")
_NEXT_KEY = re.compile(rf"{_SPACE}(?:,{_SPACE}{_STRING}{_SPACE}:{_SPACE}|\}})")


class JsonStream:
    """A cursor in JSON text. Damage raises `ValueError`, and very deep nesting raises `RecursionError`."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._decode = json.JSONDecoder().raw_decode  # unlike faster parsers, it takes the bare NaN that dumps hold

    def keys(self) -> Iterator[str]:
        """Yield the keys of the object that starts here. After each, the caller must call `value` or `keys`."""
        self._expect(_OPEN, "Expecting an object")
        pattern = _FIRST_KEY
        while (key := self._expect(pattern, "Expecting a key or '}'")[1]) is not None:
            yield json.loads(f'"{key}"') if "\\" in key else key
            pattern = _NEXT_KEY

    def value(self) -> Any:
        value, self._position = self._decode(self._text, self._position)
        return value

    def expect_end(self) -> None:
        if self._text[self._position :].strip():
            raise json.JSONDecodeError("Extra data", self._text, self._position)

    def _expect(self, pattern: re.Pattern[str], complaint: str) -> re.Match[str]:
        match = pattern.match(self._text, self._position)
        if match is None:
            raise json.JSONDecodeError(complaint, self._text, self._position)
        self._position = match.end()
        return match
