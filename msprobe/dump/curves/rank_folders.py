"""The folders of a monitored run: one for each rank. This does not import NumPy."""

import re
from pathlib import Path

NO_STEPS_FILE = "no_steps.txt"  # says why the latest training wrote nothing here
_RANK = re.compile(r"rank([0-9]+)")


def rank_folder(run: Path, rank: int) -> Path:
    return run / f"rank{rank}"


def rank_folders(run: Path) -> dict[int, Path]:
    return {rank: folder for folder in run.glob("rank*/") if (rank := rank_of(folder)) is not None and folder.is_dir()}


def rank_of(folder: Path) -> int | None:
    match = _RANK.fullmatch(folder.absolute().name)
    return int(match[1]) if match else None


def is_rank_of_monitored_run(folder: Path) -> bool:
    return any(folder.glob("part*.steps")) or any(folder.glob(NO_STEPS_FILE))
