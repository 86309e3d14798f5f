"""The stack of the current call, as text. Each distinct stack is formatted once."""

import linecache
import os
from types import CodeType, FrameType

import msprobe
from msprobe.core.credentials import mask_source
from msprobe.dump.frames import Frame, format_frame

_OWN_FOLDER = os.path.dirname(msprobe.__file__) + os.sep
_MAX_DEPTH = 200


class Stacks:
    def __init__(self) -> None:
        # By id, since a code object is slow to hash. The values keep the code alive, so no id is used again.
        self._stacks: dict[tuple[int, ...], tuple[str, ...]] = {}
        self._frames: dict[tuple[int, int], tuple[CodeType, str]] = {}

    def current(self, start: FrameType) -> tuple[str, ...]:
        frames: list[FrameType] = []
        key: list[int] = []
        frame: FrameType | None = start
        while frame is not None and len(frames) < _MAX_DEPTH:
            frames.append(frame)
            key += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        known = self._stacks.get(tuple(key))
        if known is None:
            known = self._stacks[tuple(key)] = tuple(filter(None, map(self._format, frames)))
        return known

    def _format(self, frame: FrameType) -> str:
        code, key = frame.f_code, (id(frame.f_code), frame.f_lasti)
        if key not in self._frames:
            is_own = code.co_filename.startswith(_OWN_FOLDER)
            self._frames[key] = code, "" if is_own else frame_text(code, frame.f_lineno or code.co_firstlineno)
        return self._frames[key][1]


def frame_text(code: CodeType, line: int) -> str:
    source = mask_source(linecache.getline(code.co_filename, line).strip())
    return format_frame(Frame(code.co_filename, line, code.co_name, source))
