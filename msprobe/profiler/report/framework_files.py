"""The files that MindSpore's own parser wrote from its raw profiler files, byte for byte."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal

from msprobe.formats.tables.csv_writer import csv_text
from msprobe.profiler.framework.hwts import Mark, OperatorTime, operator_times, pair_marks
from msprobe.profiler.framework.task_descriptions import DeviceTask, Framework

_COLUMNS = ("task_id", "stream_id", "block_dim", "full_op_name", "op_name", "op_type", "subgraph", "op_info")
_RULE = "=" * 20


def framework_files(framework: Framework, marks: Sequence[Mark] | None) -> dict[str, str]:
    """Return the text of each file, by its name. `marks` is None if the job has no scheduler's log."""
    device = framework.device
    texts = {f"framework_raw_{device}.csv": csv_text(_COLUMNS, _framework_rows(framework))}
    if marks is None:
        return texts
    times = operator_times(pair_marks(marks, framework))
    details = ((name, str(time.milliseconds)) for name, time in times.items())
    type_columns = ("op_type", "execution_time", "execution_frequency", "percent")
    return texts | {
        f"output_format_data_hwts_{device}.txt": "".join(f"{line}\n" for line in _log_lines(marks)),
        f"output_op_compute_time_{device}.txt": "\n".join(_time_lines(times)) + "\n",
        f"aicore_intermediate_{device}_detail.csv": csv_text(("full_op_name", "execution_time"), details),
        f"aicore_intermediate_{device}_type.csv": csv_text(type_columns, _type_rows(framework, times)),
    }


def _framework_rows(framework: Framework) -> Iterator[tuple[str, ...]]:
    """Yield a row for each task of each operator, and then for the tasks that have no operator."""
    tasks: defaultdict[str, list[DeviceTask]] = defaultdict(list)
    for task in dict.fromkeys(framework.tasks):
        tasks[task.full_name].append(task)
    for full_name, name, kind, subgraph, tensors in framework.operators:
        for task in tasks.get(full_name) or [DeviceTask("", "", "", full_name)]:
            yield *task, name, kind, subgraph, json.dumps(tensors)
    described = {operator.full_name for operator in framework.operators}
    yield from ((*task, "", "", "", "") for task in dict.fromkeys(framework.tasks) if task.full_name not in described)


def _log_lines(marks: Sequence[Mark]) -> Iterator[str]:
    line = "{:<14} {:<4} {:<8} {:<9} {:<8} {:<15} {}".format
    yield f"{_RULE}45 HWTS data{_RULE}"
    yield line("Type", "cnt", "Core_ID", "Block_ID", "Task_ID", "Cycle_counter", "Stream_ID")
    yield from (line("End of task" if is_end else "Start of task", *rest) for is_end, *rest in marks)
    yield ""


def _time_lines(times: dict[str, OperatorTime]) -> Iterator[str]:
    yield f"{_RULE}op compute time{_RULE}"
    yield "op_name       compute_time(ms) stream_id"
    yield "------------  ---------------  ---------"
    yield from (f"{name} {milliseconds}  {stream}" for name, (milliseconds, stream) in times.items())
    yield f"total op  {sum(time.milliseconds for time in times.values())} 0"


def _type_rows(framework: Framework, times: dict[str, OperatorTime]) -> Iterator[tuple[str, str, int, str]]:
    """Yield each operator type's time, summed from the printed decimals so that the two tables agree exactly."""
    types = {operator.full_name: operator.type for operator in framework.operators}
    by_type: defaultdict[str, list[Decimal]] = defaultdict(list)
    for name, time in times.items():
        by_type[types.get(name, "")].append(Decimal(str(time.milliseconds)))
    whole = sum(sum(own) for own in by_type.values()) or 1
    for kind, own in by_type.items():
        yield kind, str(sum(own)), len(own), str(round(Decimal(sum(own)) / whole * 100, 2))
