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
_STRETCH = 1 << 13  # characters: a dozen calls, so that one with a NaN slows down few others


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
        """Parse the value that starts here."""
        value, self._position = self._decode(self._text, self._position)
        return value

    def items(self) -> Iterator[tuple[str, Any]]:
        """Yield the keys and values of the object that starts here. A key that occurs twice is yielded twice."""
        retry_at = 0
        for key in self.keys():
            separator = f',{self._indent}"'
            yield key, self.value()
            if "\n" in separator and self._position >= retry_at:
                while members := self._next_stretch(separator):
                    yield from members.items()
                retry_at = self._position + _STRETCH

    def _next_stretch(self, separator: str) -> dict[str, Any] | None:
        """Parse the next members at once, or return None if the standard library must take them one by one.

        msgspec is the faster parser, but must be told where to end. Both recorders begin a line with each call, so
        a key of the same indent marks such a place. A wrong guess is no valid JSON, nor is a dump's bare NaN.
        """
        text, start = self._text, self._position
        end = text.find(separator, start + _STRETCH, start + 16 * _STRETCH)
        if end < 0 or not text.startswith(separator, start):
            return None
        stretch = text[start + 1 : end]
        try:
            members: dict[str, Any] = self._decode_quickly(f"{{{stretch}}}")
        except (ValueError, msgspec.DecodeError):
            return None
        if len(members) != stretch.count(separator) + 1:  # a key may occur twice
            return None
        self._position = end
        return members

    def is_at_object(self) -> bool:
        return self._text.startswith("{", self._position)

    def expect_end(self) -> None:
        if self._text[self._position :].strip():
            raise json.JSONDecodeError("Extra data", self._text, self._position)

    def _expect(self, pattern: re.Pattern[str], complaint: str) -> re.Match[str]:
        match = pattern.match(self._text, self._position)
        if match is None:
            raise json.JSONDecodeError(complaint, self._text, self._position)
        self._position = match.end()
        return match
