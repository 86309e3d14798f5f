"""Tensor files that no `dump.json` describes: MindSpore's graph kernels, or whatever the user saved."""

import os
import re
from pathlib import Path

from msprobe.formats.long_names import SHORT_NAMES_FILE

STATISTICS_FILE = "statistic.csv"
KERNEL_FILE = re.compile(
    r"(?P<type>[^.]+)\.(?P<name>.+)\.(?P<task>[0-9]+)\.[0-9]+\.(?P<time>[0-9]{1,24})"
    r"\.(?P<side>input|output)\.(?P<slot>[0-9]{1,9})\.[^.]+(\.(?P<dtype>[^.]+))?\.npy"
)
_NUMBER = re.compile("[0-9]{1,18}")
_RANK = re.compile("rank_([0-9]{1,18})")


def holds_kernels(folder: Path, names: list[str]) -> bool:
    """Say whether a folder is part of a MindSpore graph dump."""
    if STATISTICS_FILE in names or any(map(KERNEL_FILE.fullmatch, names)):
        return True
    return SHORT_NAMES_FILE in names and graph_step_and_rank(folder)[1] is not None


def graph_step_and_rank(folder: Path) -> tuple[int | None, int | None]:
    """Parse a path of the form `rank_R/NET/GRAPH/STEP`, `R/NET/GRAPH/STEP` or `R/GRAPH/STEP`."""
    *above, last = Path(os.path.abspath(folder)).parts
    if not _NUMBER.fullmatch(last):
        return None, None
    near = above[-3:-1]
    ranks = [match[1] for part in near if (match := _RANK.fullmatch(part))] or list(filter(_NUMBER.fullmatch, near))
    return int(last), int(ranks[-1]) if ranks else None
