"""Recognising the folder of a monitored run, and opening its ranks."""

from pathlib import Path
from typing import TYPE_CHECKING

from msprobe.core.errors import UserError
from msprobe.dump.curves.rank_folders import NO_STEPS_FILE, is_rank_of_monitored_run, rank_folders, rank_of
from msprobe.formats.monitor_folders import find_rank_folders

if TYPE_CHECKING:
    from msprobe.dump.curves.model import Ranks


def is_monitored_run(path: Path) -> bool:
    """Say whether a folder holds a monitored run, or one rank of it. This does not import NumPy."""
    return _has_parts(path) or bool(find_rank_folders(path))


def _has_parts(path: Path) -> bool:
    """Say whether `msprobe.pytorch.monitor` has written here. `TrainerMon` and `TrainerMonitorV2` write CSV files."""
    return is_rank_of_monitored_run(path) or any(map(is_rank_of_monitored_run, rank_folders(path).values()))


def open_run(path: Path) -> "tuple[Ranks, list[int]]":
    """Return the ranks that have a step, and the numbers of the job's other ranks."""
    from msprobe.dump.curves.checksums import ChecksummedCurves

    ranks, missing = _open_ranks(path)
    return {rank: ChecksummedCurves(each) if len(ranks) > 1 else each for rank, each in ranks.items()}, missing


def _open_ranks(path: Path) -> "tuple[Ranks, list[int]]":
    from msprobe.dump.curves.model import Quantity
    from msprobe.dump.curves.read_parts import PartCurves, open_parts, read_reason
    from msprobe.dump.curves.read_tables import TableCurves

    if not _has_parts(path) and (tables := find_rank_folders(path)):  # they do not say how many ranks the job has
        return {rank: TableCurves(folders) for rank, folders in tables.items()}, []
    is_one_rank = is_rank_of_monitored_run(path)
    folders = {rank_of(path) or 0: path} if is_one_rank else rank_folders(path)
    try:
        for note in (note for folder in folders.values() for note in folder.glob(NO_STEPS_FILE)):
            raise UserError(
                f"the latest training wrote no step into {note.parent}: {read_reason(note)}",
                f"mend that and run it again, or remove {note.name} there to open the steps of an earlier run",
            )
        ranks = {rank: PartCurves(folder, parts) for rank, folder in folders.items() if (parts := open_parts(folder))}
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}", "check its permissions") from None
    if not ranks:
        raise UserError(f"{path} holds no step yet", "wait for the first update, and check that the monitor sees it")
    described = [curves.description for curves in ranks.values()]
    if all(channel.key.quantity is Quantity.LOSS for each in described for channel in each.channels):
        reason = "".join(f": {omission}" for omission in described[0].omissions[:1])
        raise UserError(f"{path} holds no tensor of the model{reason}", "give monitor() a model and its own optimizer")
    if is_one_rank:
        return dict(ranks), []
    # Higher ranks are left over from an earlier run in this folder.
    job = range(max(ranks[min(ranks)].world_size, min(ranks) + 1))
    return {rank: ranks[rank] for rank in job if rank in ranks}, [rank for rank in job if rank not in ranks]
