"""Noticing that a newer recording exists. The recorder keeps the first, and puts later ones into `run2/`, `run3/`..."""

import os
import re
from pathlib import Path

_RUN = re.compile(r"run([2-9]|[1-9][0-9]{1,17})")
_RECORDED = re.compile(r"(step|rank_?)[0-9]+")


def describe_later_run(root: Path, other: Path | None = None) -> str | None:
    """Say that the recording in `root`, a dump path or one of its `runN`, is not the latest, or return None.

    `other` is what it is compared with. If that is another recording of the same dump path, the user means both.
    """
    # Without a first recording beside them, `run2` and `run3` are folders that the user has named so.
    dump_path = root.parent if _RUN.fullmatch(root.name) and _holds_recording(root.parent) else root
    runs = {int(found[1]): run for run in dump_path.glob("run*") if (found := _RUN.fullmatch(run.name))}
    own = _run_number(root, dump_path, runs) or 1
    latest = max((number for number, run in runs.items() if _holds_recording(run)), default=1)
    if own >= latest or (other and _run_number(other, dump_path, runs) not in (None, own)):
        return None
    return f"{runs[latest]} holds a later recording than {root}: name that folder, or record into an empty one"


def _run_number(path: Path, dump_path: Path, runs: dict[int, Path]) -> int | None:
    """Return which recording of `dump_path` holds `path`, counted from 1, or None if none does."""
    real = Path(os.path.realpath(path))
    for number, run in runs.items():
        if real.is_relative_to(os.path.realpath(run)):
            return number
    home = Path(os.path.realpath(dump_path))
    if real.is_relative_to(home) and all(map(_RECORDED.fullmatch, real.relative_to(home).parts[:1])):
        return 1
    return None


def _holds_recording(folder: Path) -> bool:
    return any(_RECORDED.fullmatch(entry.name) for entry in folder.glob("*"))
