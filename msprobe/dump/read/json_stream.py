"""Reading a JSON object one member at a time, so that a file that was cut off still gives what came before."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

_SPACE = r"[ \t\r\n]*"
_STRING = r'"([^"\\]*(?:\\.[^"\\]*)*)"'
_OPEN = re.compile(rf"{_SPACE}\{{")
_FIRST_KEY = re.compile(rf"({_SPACE})(?:{_STRING}{_SPACE}:{_SPACE}|\}})")
_NEXT_KEY = re.compile(rf"{_SPACE}(?:,({_SPACE}){_STRING}{_SPACE}:{_SPACE}|\}})")
_LOOKAHEAD = 1 << 16  # characters, for the end of a value


class JsonStream:
    """A cursor in JSON text. Damage raises `ValueError`, and very deep nesting raises `RecursionError`."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._indent = ""  # the white space before the latest key
        self._decode = json.JSONDecoder().raw_decode
        self._decode_quickly = msgspec.json.Decoder().decode

    def keys(self) -> Iterator[str]:
        """Yield the keys of the object that starts here. After each, the caller must call `value` or `keys`."""
        self._expect(_OPEN, "Expecting an object")
        pattern = _FIRST_KEY
        while True:
            self._indent, key = self._expect(pattern, "Expecting a key or '}'").groups("")
            if self._text[self._position - 1] == "}":
                return
            yield json.loads(f'"{key}"') if "\\" in key else key
            pattern = _NEXT_KEY

    def value(self) -> Any:
        """Parse the value that starts here.

        msgspec is the faster parser, but must be told where the value ends. Both recorders begin a line with each
        call, so that is mostly before the next key of the same indent. A wrong guess is no valid JSON. The standard
        library then takes over, as it does for the bare NaN that dumps hold, and for damage.
        """
        if "\n" in self._indent:
            end = self._text.find(f',{self._indent}"', self._position, self._position + _LOOKAHEAD)
            try:
                value = self._decode_quickly(self._text[self._position : end] if end > 0 else "")
            except (ValueError, msgspec.DecodeError):
                pass
            else:
                self._position = end
                return value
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
