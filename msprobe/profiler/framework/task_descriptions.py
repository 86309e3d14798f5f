"""Parsing one device's `Framework.*` files: its tasks, its operators and its step-trace points."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msprobe.core.errors import UserError
from msprobe.core.files.reading import read_bytes
from msprobe.formats.cann_codes import LAYOUTS
from msprobe.profiler.framework.sliced_files import GRAPH, POINT, TASK, DeviceFiles, Slices, binary_file_error

_MAX_SLICE_BYTES = 1 << 30
_SUBGRAPHS = ("Default", "Gradients")
_FIRST_UNIQUE_TASK = 25_000  # smaller ids repeat across streams
_TENSOR_FIELD = re.compile("(?:input|output)_(format|data_type|shape)")
_NUMBER = re.compile("[0-9]{1,20}")

# The names of the numbers by which the two back ends give dtypes and layouts.
_VM = """BEGIN BOOL INT INT8 INT16 INT32 INT64 UINT UINT8 UINT16 UINT32 UINT64 FLOAT FLOAT16 FLOAT32 FLOAT64 END"""
_GE = """FLOAT FLOAT16 INT8 INT32 UINT8 - INT16 UINT16 UINT32 INT64 UINT64 DOUBLE BOOL STRING DUAL_SUB_INT8
    DUAL_SUB_UINT8 COMPLEX64 COMPLEX128 QINT8 QINT16 QINT32 QUINT8 QUINT16 RESOURCE STRING_REF DUAL UNDEFINED"""

# Later releases moved every code up by 3. Their float16 and float32 lie beyond the last real code of the early table.
VM_DTYPES = {
    release: {str(code): f"NUMBER_TYPE_{name}" for code, name in enumerate(_VM.split(), first)}
    for release, first in (("early", 26), ("late", 29))
}
ONLY_LATE = frozenset({"42", "43", "44", "45"})
GE_DTYPES = {str(code): f"DT_{name}" for code, name in enumerate(_GE.split()) if name != "-"}

_GE_SPELLINGS = {15: "FRACTAL_DECONV_SP_STRIDE8_TRANS", 38: "RESERVED", 39: "ALL"}
_GE_SPELLINGS |= {code: f"HASHTABLE_{LAYOUTS[code]}" for code in range(20, 25)}
GE_LAYOUTS = {str(code): f"FORMAT_{_GE_SPELLINGS.get(code, LAYOUTS[code]).upper()}" for code in range(40)}


class DeviceTask(NamedTuple):
    task_id: str
    stream_id: str
    block_dim: str
    full_name: str


class Operator(NamedTuple):
    full_name: str
    name: str
    type: str
    subgraph: str
    tensors: dict[str, dict[str, str]]  # by `input_0`: `format`, `data_type` and `shape`


@dataclass(slots=True)
class Framework:
    """What MindSpore's `Framework.*` files say of one device."""

    device: int
    points: dict[int, str] = field(default_factory=dict)  # the operator at each step-trace point
    problems: list[str] = field(default_factory=list)  # the lines and slices that could not be read
    tasks: list[DeviceTask] = field(default_factory=list, repr=False)
    operators: list[Operator] = field(default_factory=list, repr=False)

    @property
    def task_map(self) -> dict[str, str]:
        """Each task's full operator name, by `STREAM_TASK`, or by `TASK` alone from 25000 on."""
        return {task_key(int(task.task_id), int(task.stream_id)): task.full_name for task in self.tasks}

    def has_operator(self, name: str, is_prefix: bool = True) -> bool:
        """Tell whether any task's full operator name starts with `name`, or without `is_prefix`, equals it."""
        if not name:
            raise UserError("the operator's name is empty", remedy='give one such as "Default/Cast"')
        return any(task.full_name.startswith(name) if is_prefix else task.full_name == name for task in self.tasks)


def task_key(task: int, stream: int) -> str:
    return f"{stream}_{task}" if task < _FIRST_UNIQUE_TASK else str(task)


def read_description(device: int, files: DeviceFiles, type_codes: str | None = None) -> Framework:
    """Parse one device's files. `type_codes`, `early` or `late`, overrides the guess at the vm dtype table."""
    if len(files.back_ends) > 1:
        raise UserError(f"device {device} has files of both the vm and the ge back end", "keep one job in each folder")
    if type_codes not in (None, *VM_DTYPES):
        raise UserError(f"type_codes is {type_codes!r}", remedy='give "early" or "late", or leave it out')
    framework, is_vm = Framework(device), "vm" in files.back_ends
    readers: dict[str, Callable[[list[str]], None]] = {
        TASK: lambda words: framework.tasks.append(_parse_task(words)),
        POINT: lambda words: framework.points.update([_parse_point(words)]),
        GRAPH: lambda words: framework.operators.append(_parse_operator(words, is_vm)),
    }
    for kind, read in readers.items():
        for path, number, line in _read_lines(files.by_kind[kind], framework.problems):
            try:
                read(line.split())
            except ValueError:
                framework.problems.append(f"{path}, line {number}: this is no {kind} line: {line.strip():.100}")
    tensors = [tensor for operator in framework.operators for tensor in operator.tensors.values()]
    is_late = any(tensor.get("data_type") in ONLY_LATE for tensor in tensors)
    vm_tables = {"data_type": VM_DTYPES[type_codes or ("late" if is_late else "early")]}
    tables = vm_tables if is_vm else {"data_type": GE_DTYPES, "format": GE_LAYOUTS}
    for tensor in tensors:
        tensor.update({key: table.get(tensor[key], "UNKNOWN") for key, table in tables.items() if key in tensor})
    return framework


def read_slices(sequences: list[Slices], problems: list[str]) -> Iterator[list[tuple[Path, bytes]]]:
    """Yield each unbroken run of slices with their bytes. A copy in a second folder is left out."""
    seen: list[list[bytes]] = []
    for slices in sequences:
        contents = {number: read_bytes(path, _MAX_SLICE_BYTES) for number, path in slices.items()}
        if list(contents.values()) in seen:
            continue
        seen.append(list(contents.values()))
        run: list[tuple[Path, bytes]] = []
        for number, path in slices.items():
            if number and not any(number - 1 in others for others in sequences):
                problems.append(f"the slice before {path} is missing")
                yield run
                run = []
            run.append((path, contents[number]))
        yield run


def _read_lines(sequences: list[Slices], problems: list[str]) -> Iterator[tuple[Path, int, str]]:
    """Yield each line with its file and number. A line that is split between slices counts where it ends."""
    for run in read_slices(sequences, problems):
        begun = b""
        for path, content in run:
            if b"\0" in content[:4096]:
                raise binary_file_error(path)
            lines = (begun + content).splitlines(keepends=True)
            begun = lines.pop() if lines and path is not run[-1][0] and not lines[-1].endswith(b"\n") else b""
            texts = (line.decode("utf-8-sig", "replace") for line in lines)
            yield from ((path, number, text) for number, text in enumerate(texts, 1) if text.strip())


def _parse_task(words: list[str]) -> DeviceTask:
    name, block_dim, task, stream = words[1:] if len(words) == 5 else words  # the first of five is the model
    if not all(map(_NUMBER.fullmatch, (block_dim, task, stream))):
        raise ValueError
    return DeviceTask(task, stream, block_dim, name)


def _parse_point(words: list[str]) -> tuple[int, str]:
    number, name = words
    return int(number), name


def _parse_operator(words: list[str], is_vm: bool) -> Operator:
    facts: dict[str, str] = {}
    tensors: dict[str, dict[str, str]] = {}
    tensor: dict[str, str] | None = None
    for word in words:
        key, value = word.split(":", 1)
        if key in ("input_id", "output_id"):
            tensor = tensors[f"{key.removesuffix('id')}{value}"] = {}
        elif match := _TENSOR_FIELD.fullmatch(key):
            if tensor is None or value.count('"') == 1:
                raise ValueError
            tensor[match[1]] = value.strip('"')
        elif key == "op_name" and key in facts:  # two lines that ran together
            raise ValueError
        else:
            facts[key] = value
    if not (full_name := facts.get("op_name")):
        raise ValueError
    subgraph = next((name for name in _SUBGRAPHS if full_name.partition("/")[0] == name), "")
    # The ge back end glues the full names of fused operators together.
    parts = [full_name] if is_vm or not subgraph else filter(None, full_name.split(f"{subgraph}/"))
    name = "+".join(part.rpartition("/")[2] for part in parts) if subgraph else full_name
    return Operator(full_name, name, facts.get("op_type", ""), subgraph, tensors)
