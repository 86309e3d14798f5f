"""The names of the folders, CSV files and statistics that `TrainerMon` and `TrainerMonitorV2` write."""

import os
import re
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import NamedTuple

STATISTICS = ("min", "max", "mean", "norm", "zeros", "nans")
KINDS = (
    *("actv", "actv_grad", "grad_unreduced", "grad_reduced"),
    *("param_origin", "param_updated", "exp_avg", "exp_avg_sq"),
)
_ALL_KINDS = frozenset(
    {*KINDS, "other", "attention_hook", "linear_hook", "moe_router_weight_hook", "moe_router_logit_hook"}
    | {"module", "weight_grad", "optimizer", "param", "cc"}
)
# Not from `strftime`, whose months follow the locale.
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_BEIJING = timezone(timedelta(hours=8))  # mindstudio-probe's stamps are in this time wherever the machine is
_STAMP = re.compile(rf"({'|'.join(_MONTHS)})([0-9]{{2}})_([0-9]{{2}})-([0-9]{{2}})-([0-9]{{2}})")
_RANK_FOLDER = re.compile(rf"(?P<stamp>{_STAMP.pattern})-rank(?P<rank>[0-9]{{1,9}})-\w+")
_V2_RANK_FOLDER = re.compile(r"rank_(?P<rank>[0-9]{1,9})")
_TABLE = re.compile(r"([a-z_]+?)_(?:step)?([0-9]{1,12})-([0-9]{1,12})\.(?:csv|xlsx)", re.IGNORECASE)

Stamp = tuple[int, ...]  # the month, day, hour, minute and second. It has no year


class RankFolder(NamedTuple):
    path: Path
    rank: int
    stamp: Stamp  # empty for `TrainerMonitorV2`

    def is_between(self, first: Stamp | None, last: Stamp | None) -> bool:
        """Say whether the stamp lies in this range, which may cross a new year. None leaves an end open."""
        is_after, is_before = first is None or first <= self.stamp, last is None or self.stamp <= last
        return (is_after or is_before) if first and last and first > last else (is_after and is_before)


class TableFile(NamedTuple):
    first_step: int
    last_step: int
    kind: str  # for `TrainerMonitorV2`, the monitor's name
    path: Path


def stamp_now() -> str:
    now = datetime.now(_BEIJING)
    return f"{_MONTHS[now.month - 1]}{now:%d_%H-%M-%S}"


def parse_stamp(text: str) -> Stamp | None:
    match = _STAMP.fullmatch(text)
    return (_MONTHS.index(match[1]), *map(int, match.groups()[1:])) if match else None


def new_rank_folder(root: Path, rank: int) -> Path:
    return root / f"{stamp_now()}-rank{rank}-{os.urandom(4).hex()}"


def as_rank_folder(path: Path) -> RankFolder | None:
    match = _RANK_FOLDER.fullmatch(path.name) or _V2_RANK_FOLDER.fullmatch(path.name)
    if match is None or not path.is_dir():
        return None
    return RankFolder(path, int(match["rank"]), parse_stamp(match.groupdict().get("stamp", "")) or ())


def list_rank_folders(root: Path) -> list[RankFolder]:
    """Return the ranks' folders in `root`, by rank and then from the oldest stamp to the latest."""
    folders = list(filter(None, map(as_rank_folder, root.glob("*"))))
    last_month = max((folder.stamp[0] for folder in folders if folder.stamp), default=0)

    def age(folder: RankFolder) -> tuple[int, bool, Stamp, Path]:
        is_next_year = bool(folder.stamp) and last_month - folder.stamp[0] > 6  # as January is beside December
        return folder.rank, is_next_year, folder.stamp, folder.path

    return sorted(folders, key=age)


def find_rank_folders(path: Path) -> dict[int, list[Path]]:
    """Return each rank's folders that hold tables, from the oldest on. `path` may itself be one, under any name."""
    if _holds_tables(path):
        own = as_rank_folder(path.absolute())
        return {own.rank if own else 0: [path]}
    ranks: dict[int, list[Path]] = {}
    for folder in list_rank_folders(path):
        if _holds_tables(folder.path):
            ranks.setdefault(folder.rank, []).append(folder.path)
    return ranks


def _holds_tables(folder: Path) -> bool:
    matches = (_TABLE.fullmatch(path.name) for path in folder.glob("*_*-*.*"))
    return any(match and match[1].lower() in _ALL_KINDS for match in matches)


def list_tables(folder: Path) -> list[TableFile]:
    """Return the tables in a rank's folder, by their first steps."""
    matches = ((_TABLE.fullmatch(path.name), path) for path in folder.glob("*"))
    return sorted(TableFile(int(match[2]), int(match[3]), match[1].lower(), path) for match, path in matches if match)
