"""Recognising the folder of a monitored run, and opening its ranks."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from msprobe.core.errors import UserError

if TYPE_CHECKING:
    from msprobe.dump.curves.model import Ranks

_RANK = re.compile(r"rank([0-9]+)")


def is_monitored_run(path: Path) -> bool:
    """Say whether a folder holds a monitored run, or one rank of it. This does not import NumPy."""
    return any(path.glob("part*.steps")) or any(path.glob("rank*/part*.steps"))


def open_run(path: Path) -> "tuple[Ranks, list[int]]":
    """Return the ranks that have a step, and the numbers of the job's other ranks."""
    from msprobe.dump.curves.read_parts import PartCurves, open_parts

    is_one_rank = any(path.glob("part*.steps"))
    folders = [path] if is_one_rank else [folder for folder in path.glob("rank*") if _RANK.fullmatch(folder.name)]
    try:
        ranks = {_rank_of(folder): PartCurves(folder, parts) for folder in folders if (parts := open_parts(folder))}
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}", "check its permissions") from None
    if not ranks:
        raise UserError(f"{path} holds no step yet", "wait for the first update, and check that the monitor sees it")
    if is_one_rank:
        return dict(ranks), []
    # Higher ranks are left over from an earlier run in this folder.
    job = range(max(ranks[min(ranks)].world_size, min(ranks) + 1))
    return {rank: ranks[rank] for rank in job if rank in ranks}, [rank for rank in job if rank not in ranks]


def _rank_of(folder: Path) -> int:
    match = _RANK.fullmatch(folder.absolute().name)
    return int(match[1]) if match else 0
