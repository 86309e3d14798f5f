"""Printing to a terminal or to a log."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, TextIO

from msprobe.comparison.results import Verdict
from msprobe.core.errors import MsprobeError
from msprobe.core.text import printable
from msprobe.report.summary_text import LABEL_WIDTH, Line, as_text

_COLOURS = {Verdict.PASS: "bold green", Verdict.WARNING: "yellow", Verdict.ERROR: "bold red"}
_MIN_LINE, _MAX_LINE = 60, 400  # columns


def show(lines: Iterable[Line]) -> None:
    """Print labelled lines. On a terminal they are coloured, and shortened to fit the screen."""
    shown = [line._replace(text=printable(line.text)) for line in lines]
    if not sys.stdout.isatty():
        echo(as_text(_shorten(shown, _MAX_LINE)))
        return
    from rich.console import Console  # it honours NO_COLOR
    from rich.text import Text

    console = Console(soft_wrap=True)
    for label, text, tone, _ in _fit_to_screen(shown, console.width, console.height):
        console.print(Text.assemble((f"{label:<{LABEL_WIDTH}}", "bold"), (text, _COLOURS[tone] if tone else "")))


def labelled(label: str, texts: Iterable[str], tone: Verdict | None = None, most: int | None = None) -> list[Line]:
    """Return a line for each text, with the label on the first. Beyond `most` lines, the last one counts the rest."""
    shown = list(texts)
    if most is not None and len(shown) > most:
        shown[most - 1 :] = [f"and {len(shown) - most + 1:,} more"]
    return [Line("" if index else label, text, tone) for index, text in enumerate(shown)]


def file_lines(files: Iterable[Path]) -> list[Line]:
    return [Line("" if number else "Files", str(file), is_path=True) for number, file in enumerate(files)]


def echo(text: str, stream: TextIO | None = None) -> None:
    with contextlib.suppress(BrokenPipeError):  # `| head` must not cost the result files or the exit status
        print(text, file=stream, flush=True)


def echo_escaped(*lines: str) -> None:
    echo("\n".join(map(printable, lines)))


def echo_error(error: MsprobeError) -> None:
    echo(f"msprobe: {printable(error.cause)}\n  try: {printable(error.remedy)}", sys.stderr)


def format_columns(rows: Sequence[Sequence[str]], left: Collection[int] = ()) -> str:
    """Lay rows out as a table, aligned to the right except for the columns in `left`."""
    shown = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*shown, fillvalue="")]
    padded = (
        (cell.ljust(widths[i]) if i in left else cell.rjust(widths[i]) for i, cell in enumerate(row)) for row in shown
    )
    return "\n".join(f"  {'  '.join(row)}".rstrip() for row in padded)


class ProgressMeter:
    """A bar on a terminal, and otherwise a plain line now and then. Both go to standard error."""

    def __init__(self, seconds_between_lines: float = 10.0, verb: str = "comparing", unit: str = "B") -> None:
        self._interval, self._verb, self._unit = seconds_between_lines, verb, unit
        self._is_terminal = sys.stderr.isatty()
        self._bar: Any = None
        self._last_line = time.monotonic()

    def __call__(self, label: str, done: int, total: int) -> None:
        what = f"{self._verb} {label}".strip()
        if self._is_terminal:
            if self._bar is None:
                from tqdm import tqdm

                self._bar = tqdm(desc=what, total=total, unit=self._unit, unit_scale=True, leave=False)
            self._bar.update(done - self._bar.n)
            if done == total:
                self.close()
        elif time.monotonic() - self._last_line >= self._interval:
            self._last_line = time.monotonic()
            scale, unit = (1e9, "GB") if total >= 1e9 else (1e6, "MB")
            in_bytes = f"{done / scale:.1f} of {total / scale:.1f} {unit}"
            echo(f"{what}: {in_bytes if self._unit == 'B' else f'{done:,} of {total:,} {self._unit}'}", sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _fit_to_screen(lines: list[Line], width: int, height: int) -> list[Line]:
    """Shorten the longest lines until the verdict no longer scrolls away. The result files hold the whole text."""
    from rich.cells import cell_len  # a Chinese character takes two columns

    for limit in (_MAX_LINE, *(rows * width - LABEL_WIDTH for rows in (3, 2, 1))):
        fitted = _shorten(lines, max(min(limit, _MAX_LINE), _MIN_LINE), cell_len)
        if sum(math.ceil((LABEL_WIDTH + cell_len(line.text)) / width) for line in fitted) < height:
            break
    return fitted


def _shorten(lines: list[Line], limit: int, columns: Callable[[str], int] = len) -> list[Line]:
    """Cut the middle out of lines longer than `limit`. Paths stay whole, so that they can be copied."""

    def cut(text: str) -> str:
        kept, half = text, limit // 2
        while columns(kept) > limit:
            kept, half = f"{text[:half]} ... {text[-half:]}", half - 1
        return kept

    return [line if line.is_path else line._replace(text=cut(line.text)) for line in lines]
