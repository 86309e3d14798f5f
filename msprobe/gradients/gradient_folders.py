"""The paths of the files that `grad_probe` writes for one rank."""

import re
from pathlib import Path

NAME = "param_name"
SUMMARY = re.compile(r"grad_summary_([0-9]{1,9})\.csv")


def summary_file(rank: Path, step: int) -> Path:
    return rank / f"grad_summary_{step}.csv"


def directions_file(rank: Path, step: int, parameter: str) -> Path:
    return rank / f"step{step}" / f"{file_stem(parameter)}.npy"


def file_stem(parameter: str) -> str:
    return re.sub(r"[/\\\x00-\x1f]", "_", parameter)
