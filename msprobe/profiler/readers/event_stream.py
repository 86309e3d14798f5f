"""Reading the events of a Chrome trace one at a time, skipping those that are damaged.

The standard library's C decoder does the parsing, on a window of the file. Streaming parsers such as ijson cannot go on
after a bad event, nor say where it was, and they refuse the bare NaN that profilers write.
"""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msprobe.core.errors import UserError
from msprobe.core.files.reading import reading_from
from msprobe.core.text import counted

_MAX_EVENT = 16 << 20  # characters; also of what stands ahead of the events
_WINDOW = 256 << 10
_LISTED = 5
_OPENING = re.compile(r'\A\s*\[|"traceEvents"\s*:\s*\[')
_BETWEEN = re.compile(r"[\s,]*")
_NEXT_EVENT = re.compile(r'\{\s*"')
_RANK = re.compile(r'"distributedInfo"\s*:\s*\{[^{}]*?"rank"\s*:\s*([0-9]{1,9})\b')
_CLOSED = re.compile(r'\}\s*\]\s*(\}|,\s*"\w+"\s*:.*\})?\s*\Z', re.DOTALL)
_decode = json.JSONDecoder(strict=False).raw_decode


class EventStream:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.rank: int | None = None
        self._pieces = _read_pieces(path)
        self._text, self._at = "", 0
        self._dropped_characters = self._dropped_lines = 0
        self._cut: str | None = None
        self._bad_count = 0
        self._bad_places: list[str] = []

    def is_trace(self) -> bool:
        """Tell from its beginning whether the file is a Chrome trace."""
        try:
            self._open()
        except UserError:
            return False
        self._read_more()
        return not self._text.lstrip().startswith("[") or bool(re.search(r'"ph"\s*:', self._text))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._open()
        between = _BETWEEN.match
        while True:
            text = self._text
            at = self._at = between(text, self._at).end()  # type: ignore[union-attr]
            try:
                event, end = _decode(text, at)
            except (ValueError, RecursionError) as error:
                if text.startswith("]", at):
                    self._read_trailer()
                    return
                may_go_on = _may_need_more_text(error, text) and len(text) - at < _MAX_EVENT
                if not (may_go_on and self._read_more()) and not self._skip_bad_event():
                    return
                continue
            if type(event) is dict:
                yield event
            else:
                self.reject()
            self._at = end

    def reject(self) -> None:
        """Count the current event as unusable, and note where it is."""
        self._bad_count += 1
        if len(self._bad_places) < _LISTED:
            self._bad_places.append(self._place())

    @property
    def problems(self) -> list[str]:
        count, more = self._bad_count, "; ..." if self._bad_count > _LISTED else ""
        bad = f"{counted(count, 'bad event')} left out, at {'; '.join(self._bad_places)}{more}"
        return [f"{self.path}: {text}" for text in (bad if count else None, self._cut) if text]

    def _open(self) -> None:
        while not (opening := _OPENING.search(self._text)):
            if len(self._text) > _MAX_EVENT or not self._read_more() or self._text.lstrip()[:1] not in "{[":
                raise UserError(
                    f'{self.path} is not a Chrome trace: it is no list of events, and has no "traceEvents"',
                    remedy="name a file that export_chrome_trace wrote, or a trace_view.json",
                )
        self._note_rank(self._text[: opening.start()])
        self._at = opening.end()

    def _read_more(self) -> bool:
        """Read on, and drop the text that has been used. Return False at the end of the file."""
        used, self._text = self._text[: self._at], self._text[self._at :]
        self._dropped_characters += len(used)
        self._dropped_lines += used.count("\n")
        self._at, pieces, wanted = 0, [], max(_WINDOW, len(self._text))
        with reading_from(self.path):
            try:
                for piece in self._pieces:
                    pieces.append(piece)
                    if (wanted := wanted - len(piece)) <= 0:
                        break
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                self._cut = f"its compression is cut off or damaged ({error})"
        self._text += "".join(pieces)
        return any(pieces)

    def _skip_bad_event(self) -> bool:
        """Move on to the next good event. Return False if there is none."""
        place, is_begun = self._place(), self._at < len(self._text)
        if is_begun:
            self.reject()
        searched = 1
        while True:
            candidate = _NEXT_EVENT.search(self._text, self._at + searched)
            try:
                if candidate and "ph" in _decode(self._text, candidate.start())[0]:
                    self._at = candidate.start()
                    return True
            except (ValueError, RecursionError) as error:
                assert candidate
                is_short = len(self._text) - candidate.start() < _MAX_EVENT
                if is_short and _may_need_more_text(error, self._text) and self._read_more():
                    continue
                if re.search(r"\}\s*,\s*\Z", self._text[max(candidate.start() - 64, 0) : candidate.start()]):
                    self._at, searched, place = candidate.start(), 1, self._place()  # the next event is bad too
                    self.reject()
                    continue
            if candidate:
                searched = candidate.end() - self._at
                continue
            if len(self._text) - self._at > _MAX_EVENT:
                self._at, searched = len(self._text) - 64, 1
            if not self._read_more():
                if not _CLOSED.search(self._text):
                    self._cut = self._cut or f"it is cut off at {place}"
                return False

    def _read_trailer(self) -> None:
        """Read what follows the list of events. More events there mean that a stray bracket ended it early."""
        while len(self._text) < _MAX_EVENT and self._read_more():
            pass
        self._note_rank(self._text)
        if re.search(r'"ph"\s*:', self._text):
            self._cut = f"more events follow the end of its list at {self._place()}, and were left out"

    def _note_rank(self, text: str) -> None:
        if match := _RANK.search(text):
            self.rank = int(match[1])

    def _place(self) -> str:
        line = self._dropped_lines + self._text.count("\n", 0, self._at) + 1
        return f"line {line:,}, offset {self._dropped_characters + self._at:,}"


def _may_need_more_text(error: Exception, text: str) -> bool:
    """Tell whether the error may come from the end of the window, and not from damage in the file."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.pos > len(text) - 16 or error.msg.startswith("Unterminated")


def _read_pieces(path: Path) -> Iterator[str]:
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        decoder = codecs.getincrementaldecoder(json.detect_encoding(file.peek(4)[:4]))("replace")
        while piece := file.read1(_WINDOW):  # unlike `read`, it loses nothing ahead of a damaged block
            yield decoder.decode(piece)
