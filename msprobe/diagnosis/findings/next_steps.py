"""The commands for the experiment that would decide what two dumps could not."""

import os
import shlex
from collections.abc import Iterator

from msprobe.comparison.request import Request
from msprobe.comparison.results import Row, Table
from msprobe.core.dtypes import coarser
from msprobe.dump.frames import parse_frame
from msprobe.dump.model import Dump, Format, Mode, Tensor, dtype_of

_JITTERS = ("bfloat16", "float16", "float32")


def describe_next_steps(table: Table, dumps: tuple[Dump, Dump] | None, request: Request) -> list[str]:
    """Return a sentence for a control run and one for isolation, as far as these are still to be tried."""
    row = next((row for row in table.rows() if row.is_undecided), None)
    if row is None or dumps is None or table.place.format is not Format.RECORDS or table.summary.layouts:
        return []
    target, bench = dumps
    if target.is_isolated or "pytorch" not in (target.framework, bench.framework) or table.across_frameworks:
        return []
    steps = f"0-{table.place.step}" if table.place.step else "0"
    script, paths = _script_of(table), [os.fspath(request.target), os.fspath(request.bench)]
    return [
        *([] if request.controls else _control(row, bench, paths, steps, script)),
        _isolation(bench, paths, steps, script),
    ]


def _control(row: Row, bench: Dump, paths: list[str], steps: str, script: list[str]) -> Iterator[str]:
    tensors = [value.content for value in (row.target, row.bench) if value and type(value.content) is Tensor]
    dtype = coarser(*map(dtype_of, tensors)).name
    if dtype in _JITTERS:
        task = "tensor" if bench.mode is Mode.TENSOR else "statistics"
        options = "--jitter", dtype, "--task", task, "--level", bench.level or "mix", "--step", steps
        record = _command("record", *options, "-o", "control_dump", "--", *script)
        compare = _command("compare", *paths, "--control", "control_dump")
        yield f"to measure the noise, run the bench's script as {record}, and then {compare}"


def _isolation(bench: Dump, paths: list[str], steps: str, script: list[str]) -> str:
    has_inputs = bench.mode is Mode.TENSOR and bench.level in ("L0", "mix")
    source, options = (
        paths[1] if has_inputs else "bench_tensors",
        ("--task", "tensor", "--level", "L0", "--step", steps),
    )
    first = f"the bench's script as {_command('record', *options, '-o', source, '--', *script)}, " * (not has_inputs)
    record = _command("record", "--isolate", source, *options, "-o", "isolated_dump", "--", *script)
    compare = _command("compare", "isolated_dump", source)
    return f"to judge each module alone, run {first}the target's script as {record}, and then {compare}"


def _script_of(table: Table) -> list[str]:
    """Return the command that starts the script, as far as the stacks show it, and without its arguments."""
    stack = next((pair.target.stack for pair in table.calls if pair.target.stack), ())
    frames = [frame for frame in map(parse_frame, stack) if frame and frame.function == "<module>"]
    return ["python", os.path.basename(frames[-1].file) if frames else "train.py"]


def _command(*words: str) -> str:
    return f"`{shlex.join(['msprobe', *words])}`"
