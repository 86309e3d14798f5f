"""Talking to a person at a terminal, or to a log."""

import contextlib
import sys
import time
from collections.abc import Iterable
from typing import Any

from msprobe.comparison.results import Table, Verdict
from msprobe.core.text import printable
from msprobe.report.story import LABEL_WIDTH, Line, as_text

_COLOURS = {Verdict.PASS: "bold green", Verdict.WARNING: "yellow", Verdict.ERROR: "bold red"}
_LOG_INTERVAL = 10.0  # seconds
_MAX_LINE = 400


def show(lines: Iterable[Line]) -> None:
    shown = [line._replace(text=_abridge(printable(line.text))) for line in lines]
    if not sys.stdout.isatty():
        say(as_text(shown))
        return
    from rich.console import Console  # it honours NO_COLOR
    from rich.text import Text

    console = Console(soft_wrap=True)
    for label, text, tone in shown:
        console.print(Text.assemble((f"{label:<{LABEL_WIDTH}}", "bold"), (text, _COLOURS[tone] if tone else "")))


def say(text: str) -> None:
    with contextlib.suppress(BrokenPipeError):  # `| head` must not cost the result files or the exit status
        print(text, flush=True)


def log_rows(table: Table) -> None:
    where = "".join(f"{part} " for part in table.place.label)
    for row in table.rows():
        error = f" {row.deviation.relative_l2:.1e}" if row.deviation else ""
        say(printable(f"{where}{row.verdict:<8}{row.target.name}{error} {row.reason}".rstrip()))


class ProgressMeter:
    """By bytes: a bar on a terminal, and otherwise a plain line now and then. Both go to standard error."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._bar: Any = None
        self._last_line = time.monotonic()

    def __call__(self, label: str, done: int, total: int) -> None:
        what = f"comparing {label}".strip()
        if self._is_terminal:
            if self._bar is None:
                from tqdm import tqdm

                self._bar = tqdm(desc=what, total=total, unit="B", unit_scale=True, leave=False)
            self._bar.update(done - self._bar.n)
            if done == total:
                self.close()
        elif time.monotonic() - self._last_line >= _LOG_INTERVAL:
            self._last_line = time.monotonic()
            print(f"{what}: {done / 1e9:.1f} of {total / 1e9:.1f} GB", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _abridge(text: str) -> str:
    return text if len(text) <= _MAX_LINE else f"{text[: _MAX_LINE // 2]} ... {text[-_MAX_LINE // 2 :]}"
