"""Telling that a recording is stale: the recorder keeps an earlier one, and puts the next into `run2/`, `run3/`..."""

import os
import re
from pathlib import Path

_RUN = re.compile(r"run([2-9]|[1-9][0-9]{1,17})")
_RECORDED = re.compile(r"(step|rank)[0-9]+")


def describe_later_run(root: Path, other: Path | None = None) -> str | None:
    """Say that the dump path `root` holds a later recording than its first, or return None.

    `other` is what it is compared with. If that is one of the later recordings, the user means the first.
    """
    runs = _later_runs(root)
    if not runs or (other and any(Path(os.path.realpath(other)).is_relative_to(run.resolve()) for run in runs)):
        return None
    return f"{runs[-1]} holds a later recording than {root}: name that folder, or record into an empty one"


def _later_runs(root: Path) -> list[Path]:
    runs = [run for run in root.glob("run*") if _RUN.fullmatch(run.name) and _holds_recording(run)]
    return sorted(runs, key=lambda run: int(run.name.removeprefix("run")))


def _holds_recording(folder: Path) -> bool:
    return any(_RECORDED.fullmatch(entry.name) for entry in folder.glob("*"))
