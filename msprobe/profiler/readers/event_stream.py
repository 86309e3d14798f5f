"""Reading the events of a Chrome trace in batches, skipping those that are damaged.

msgspec parses all whole events of a window of the file at once. It refuses the window for a single bad event, and for
the bare NaN that profilers write. The standard library's decoder then parses that window one event at a time.
"""

import codecs
import contextlib
import gzip
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from msprobe.core.errors import UserError
from msprobe.core.files.reading import reading_from
from msprobe.core.text import counted
from msprobe.profiler.readers.event_fields import Event, event_from

_MAX_EVENT = 16 << 20  # characters; also of what stands ahead of the events
_WINDOW = 32 << 10  # the objects of a larger one do not stay in the processor's cache
_SNIFFED = 256 << 10  # characters, in which a list must show an event to count as a trace
_LISTED = 5
_OPENING = re.compile(r'\A\s*\[|"traceEvents"\s*:\s*\[')
_BETWEEN = re.compile(r"[\s,]*")
_NEXT_EVENT = re.compile(r'\{\s*"')
_RANK = re.compile(r'"distributedInfo"\s*:\s*\{[^{}]*?"rank"\s*:\s*([0-9]{1,9})\b')
_CLOSED = re.compile(r'\}\s*\]\s*(\}|,\s*"\w+"\s*:.*\})?\s*\Z', re.DOTALL)
_UP_TO_LAST_EVENT = re.compile(r'.*\}(?=\s*,\s*\{\s*")', re.DOTALL)
_decode_many = msgspec.json.Decoder(list[Event]).decode
# `int` refuses thousands of digits, which msgspec skips in a field that is not used. A list is unusable in all others.
_decode = json.JSONDecoder(strict=False, parse_int=lambda text: int(text) if len(text) <= 4300 else [text]).raw_decode


class Place(NamedTuple):
    """How much of a file lies ahead of a place in it."""

    bytes: int = 0
    characters: int = 0
    lines: int = 0


_BEGINNING = Place()


class EventStream:
    def __init__(self, path: Path, start: Place = _BEGINNING, end: int | None = None) -> None:
        """Prepare to read a file, or the stretch of it from `start` up to the byte `end`.

        A stretch lies between two events, in a file that is plain UTF-8. A bracket is added to close it.
        """
        self.path = path
        self.rank: int | None = None
        self.size: tuple[int, int] | None = None  # in characters and lines, if a last bracket has closed the events
        self._is_at_beginning = not start.bytes
        self._pieces = _read_pieces(path, start.bytes, end)
        self._text, self._at = "", 0
        self._is_window_new = False  # msgspec tries each window once
        self._dropped_characters, self._dropped_lines = start.characters, start.lines
        self._cut: str | None = None
        self._bad_count = 0
        self._bad_places: list[str] = []

    def is_trace(self) -> bool:
        """Tell from its beginning whether the file is a Chrome trace."""
        try:
            self._open()
        except UserError:
            return False
        self._read_more(_SNIFFED)
        return not self._text.lstrip().startswith("[") or bool(re.search(r'"ph"\s*:', self._text))

    def __iter__(self) -> Iterator[list[Event]]:
        """Yield batches of events that follow each other in the file. A batch is valid until the next is asked for."""
        if self._is_at_beginning:
            self._open()
        while True:
            self._at = _skip_commas(self._text, self._at)
            events, end = self._parse_at_once()
            if events:
                yield events
                events.clear()  # the next batch takes the same memory, which is still in the processor's cache
                self._at = end
                self._read_more()
                continue
            events, end, error = _parse_one_by_one(self._text, self._at)
            if events:
                yield events
            self._at = end
            if error is None:  # a value that is no object
                self._note_bad_event()
                self._at = _decode(self._text, end)[1]
            elif self._text.startswith("]", end):
                self._read_trailer()
                return
            else:
                may_go_on = _may_need_more_text(error, self._text) and len(self._text) - end < _MAX_EVENT
                if not (may_go_on and self._read_more()) and not self._skip_bad_event():
                    return

    def reject(self, indices: Sequence[int]) -> None:
        """Count these events of the current batch as unusable, and note where they are. The indices must ascend."""
        listed, passed = indices[: _LISTED - len(self._bad_places)], 0
        for index in listed:
            for _ in range(index - passed):
                self._at = _skip_commas(self._text, _decode(self._text, self._at)[1])
            passed = index
            self._note_bad_event()
        self._bad_count += len(indices) - len(listed)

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

    def _parse_at_once(self) -> tuple[list[Event], int]:
        """Return the events ahead of the window's last one, and where they end. Return none if msgspec refuses them.

        The end is a guess. If it lies inside an event, brackets or quotes stay open, and so that is refused too.
        """
        is_new, self._is_window_new = self._is_window_new, False
        if is_new and (stretch := _UP_TO_LAST_EVENT.match(self._text, self._at)):
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                return _decode_many(f"[{stretch[0]}]"), stretch.end()
        return [], self._at

    def _note_bad_event(self) -> None:
        self._bad_count += 1
        if len(self._bad_places) < _LISTED:
            self._bad_places.append(self._place())

    def _read_more(self, least: int = 0) -> bool:
        """Read on, and drop the text that has been used. Return False at the end of the file."""
        used, self._text = self._text[: self._at], self._text[self._at :]
        self._dropped_characters += len(used)
        self._dropped_lines += int(np.count_nonzero(np.frombuffer(used.encode(), np.uint8) == 10))  # `count` is slower
        self._at, pieces, wanted = 0, [], max(least, _WINDOW, len(self._text))
        with reading_from(self.path):
            try:
                for piece in self._pieces:
                    pieces.append(piece)
                    if (wanted := wanted - len(piece)) <= 0:
                        break
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                self._cut = f"its compression is cut off or damaged ({error})"
        self._text += "".join(pieces)
        self._is_window_new = any(pieces)
        return any(pieces)

    def _skip_bad_event(self) -> bool:
        """Move on to the next good event. Return False if there is none."""
        place, is_begun = self._place(), self._at < len(self._text)
        if is_begun:
            self._note_bad_event()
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
                    self._note_bad_event()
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
        if self._text == "]":
            self.size = self._dropped_characters, self._dropped_lines
        self._note_rank(self._text)
        if re.search(r'"ph"\s*:', self._text):
            self._cut = f"more events follow the end of its list at {self._place()}, and were left out"

    def _note_rank(self, text: str) -> None:
        if match := _RANK.search(text):
            self.rank = int(match[1])

    def _place(self) -> str:
        line = self._dropped_lines + self._text.count("\n", 0, self._at) + 1
        return f"line {line:,}, offset {self._dropped_characters + self._at:,}"


def _parse_one_by_one(text: str, at: int) -> tuple[list[Event], int, Exception | None]:
    """Return the events up to the first thing that is none, where that begins, and the error if it is no JSON."""
    events: list[Event] = []
    while True:
        try:
            fields, end = _decode(text, at)
        except (ValueError, RecursionError) as error:
            return events, at, error.with_traceback(None)  # the traceback would hold the window in a cycle
        if type(fields) is not dict:
            return events, at, None
        events.append(event_from(fields))
        at = _skip_commas(text, end)


def _skip_commas(text: str, at: int) -> int:
    return _BETWEEN.match(text, at).end()  # type: ignore[union-attr]


def _may_need_more_text(error: Exception, text: str) -> bool:
    """Tell whether the error may come from the end of the window, and not from damage in the file."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.pos > len(text) - 16 or error.msg.startswith("Unterminated")


def _read_pieces(path: Path, start: int, end: int | None) -> Iterator[str]:
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        decoder = codecs.getincrementaldecoder(json.detect_encoding(file.peek(4)[:4]))("replace")
        if start:
            file.seek(start)
        # Unlike `read`, `read1` loses nothing ahead of a damaged block.
        while piece := file.read1(_WINDOW if end is None else min(_WINDOW, end - file.tell())):
            yield decoder.decode(piece)
    if end is not None:
        yield "]"
