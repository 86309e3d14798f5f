"""Stack frames, and finding the user's own line among them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_FRAME = re.compile(r"File (.{0,4096}?), line (\d{1,9}), in ([^,]*),\s*(.*)", re.DOTALL)
_MACHINERY = re.compile(
    r"(^|/)(site|dist)-packages/(torch|torch_npu|mindspore|mindtorch|numpy)/"
    r"|/msprobe/(core|pytorch|mindspore|capture)/|^<frozen |/lib/python[\d.]+/\w+\.py$"
)
_WRAPPERS = frozenset({"wrapper", "wrapped_func", "decorate_context", "inner", "__call__"})


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.code}" if self.code else f"{self.file}:{self.line}"


def format_frame(frame: Frame) -> str:
    return f"File {frame.file}, line {frame.line}, in {frame.function}, \n {frame.code}"


def parse_frame(text: str) -> Frame | None:
    match = _FRAME.match(text)
    return match and Frame(match[1], int(match[2]), match[3], match[4].strip())


def user_frame(stack: Sequence[str]) -> Frame | None:
    """Return the innermost frame of the model's own code: outside the framework, the recorder and decorators."""
    frames = list(filter(None, map(parse_frame, stack)))
    own = [frame for frame in frames if not _MACHINERY.search(frame.file.replace("\\", "/"))]
    return next((frame for frame in own if frame.function not in _WRAPPERS), next(iter(own or frames), None))
