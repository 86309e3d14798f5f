"""Finding the recording whose tensors an isolated run gives to its modules."""

from pathlib import Path

from msprobe.config.config_json.fields import NumberRanges
from msprobe.config.config_json.schema import Load
from msprobe.core.errors import UserError
from msprobe.dump.model import Dump, Format
from msprobe.dump.read.dump_json import read_dump, read_settings
from msprobe.dump.read.find_dumps import find_dumps

_RECORD_THE_BENCH = "record the bench with: msprobe record --task tensor --level L0 -o BENCH_DUMP -- COMMAND"


def require_module_tensors(path: Path) -> None:
    """Raise `UserError` unless the path holds a recording of the tensors of modules."""
    file = find_dumps(path).files[0]
    settings = read_settings(file.path) if file.format is Format.RECORDS else {}
    task, level = settings.get("task"), settings.get("level")
    if task != "tensor" or level not in ("L0", "mix"):
        recorded = f"it has the task {task!s:.20} and the level {level!s:.20}" if settings else "it is no dump.json"
        raise UserError(f"{path} holds no inputs of modules: {recorded}", _RECORD_THE_BENCH)


def read_bench(load: Load, step: int, rank: int | None) -> Dump:
    """Read the bench's dump for a step and a rank of the target. Raises `UserError` if there is none."""
    step, rank = _chosen(load.step, step), _chosen(load.rank, rank or 0)
    for file in find_dumps(Path(load.path)).files:
        if file.step in (None, step) and (file.rank or 0) == rank and file.path.name != "debug.json":
            return read_dump(file.path)
    raise UserError(f"the bench has no step {step} of rank {rank}", _RECORD_THE_BENCH)


def _chosen(listed: NumberRanges, current: int) -> int:
    return current if listed.selects(current) else listed.ranges[0].start
