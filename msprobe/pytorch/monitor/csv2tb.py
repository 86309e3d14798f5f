"""Converting `TrainerMon`'s CSV files into TensorBoard's events."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from msprobe.capture.log_setup import show_messages
from msprobe.config.config_json.fields import suggest_choice
from msprobe.core.errors import UserError
from msprobe.core.files.reading import PathLike, require_existing, user_path
from msprobe.core.text import printable
from msprobe.formats.monitor_folders import KINDS, Stamp, list_rank_folders, list_tables, parse_stamp, stamp_now
from msprobe.formats.monitor_rows import read_monitor_rows
from msprobe.report.tensorboard_events import write_scalar_events

log = logging.getLogger("msprobe")


def csv2tensorboard_by_step(
    monitor_path: PathLike,
    time_start: str | None = None,
    time_end: str | None = None,
    process_num: int = 1,
    data_type_list: Sequence[str] | None = None,
    output_dirpath: PathLike | None = None,
) -> Path:
    """Write the curves of the ranks' folders in `monitor_path` as events under `rankR/KIND/`, and return where.

    The two times are stamps of folders, such as `Dec03_21-34-40`, and are included. `data_type_list` chooses kinds
    of file, such as `grad_reduced`. `process_num` has no effect.
    """
    require_existing(root := user_path(monitor_path))
    if unknown := [kind for kind in data_type_list or () if kind not in KINDS]:
        raise UserError(f"data_type_list holds {unknown[0]!r}", suggest_choice(unknown[0], KINDS))
    first, last = _stamp(time_start), _stamp(time_end)
    tables: dict[tuple[int, str], list[Path]] = {}
    for folder in (folder for folder in list_rank_folders(root) if folder.stamp and folder.is_between(first, last)):
        for table in (table for table in list_tables(folder.path) if table.kind in (data_type_list or KINDS)):
            tables.setdefault((folder.rank, table.kind), []).append(table.path)
    if not tables:
        cause = f"{root} holds no table of TrainerMon that these times and kinds select"
        raise UserError(cause, remedy="name the folder of MONITOR_OUTPUT_DIR, and check the other arguments")
    output = user_path(output_dirpath) if output_dirpath else root / f"{stamp_now()}-csv2tensorboard_by_step"
    for (rank, kind), paths in tables.items():
        write_scalar_events(output / f"rank{rank}" / kind, _points(paths))
    show_messages()
    log.info("the events are in %s", printable(str(output)))
    return output


def _stamp(text: str | None) -> Stamp | None:
    if text and not parse_stamp(text):
        raise UserError(f"{text!r} is no stamp of a folder", remedy="write it as in Dec03_21-34-40")
    return parse_stamp(text or "")


def _points(paths: list[Path]) -> Iterator[tuple[str, int, float]]:
    for path in paths:
        for row in read_monitor_rows(path):
            name = f"vp{row.chunk}:{row.name}{'' if row.micro_step is None else f':micro{row.micro_step}'}"
            yield from ((f"{name}/{op}", row.step, value) for op, value in row.values.items())
