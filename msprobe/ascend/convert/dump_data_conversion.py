"""The deprecated `dump_data_conversion.py`, which turns dumps into NumPy files and back, and changes no layout."""

import re
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from msprobe.ascend.convert.batch import record_long_names
from msprobe.ascend.convert.conversion_options import ConversionResult
from msprobe.ascend.convert.one_file import FileJob
from msprobe.ascend.files.device_tensor import Payload
from msprobe.ascend.files.dump_names import list_folder, long_name, parse_dump_name, parse_truth_name
from msprobe.ascend.files.header_messages import header_class
from msprobe.ascend.files.layout_conversion import as_stored
from msprobe.ascend.files.slices import read_operator
from msprobe.core.dtypes import DTYPES
from msprobe.core.errors import TensorFileError, UserError
from msprobe.core.files.output import writing_into
from msprobe.core.files.reading import regular_file_size, require_existing
from msprobe.formats.cann_codes import DUMP_DTYPES, LAYOUTS
from msprobe.formats.lazy import Readable, from_array
from msprobe.formats.tensor_files.npy import locate_npy
from msprobe.formats.tensor_files.writers import write_bytes, write_npy

_SUFFIXES = {"caffe": ".pb", "tf": ".pb", "quant": ".quant"}
_OFFLINE_OUTPUT = re.compile(r"(.+)\.([0-9]{1,4})\.(npy|data|bin|txt)")
_DTYPE_CODES = {name: code for code, name in reversed(DUMP_DTYPES.items())}
_RESERVED = next(code for code, name in LAYOUTS.items() if name == "RESERVED")


def convert_dump_data(source: Path, output: Path, kind: str, to_numpy: bool) -> ConversionResult:
    """Convert a file or a folder. `kind` is `caffe`, `tf`, `quant` or `offline`."""
    require_existing(source)
    names = list_folder(source) if source.is_dir() else {source: long_name(source)}
    results = _plan_numpy_files(names, kind) if to_numpy else _plan_dump_files(names, kind)
    if not results:
        raise UserError(f"{source} holds no file named like {_name_pattern(kind, to_numpy)}", "check -type and -target")
    converted = ConversionResult()
    with writing_into(output):
        for stem, paths in results.items():
            job = FileJob(paths[0], output)
            with job.attempt(""):
                if to_numpy:
                    _write_numpy_files(job, stem, names[paths[0]], is_offline=kind == "offline")
                else:
                    job.write(stem, partial(_write_dump, tensors=list(map(_read_output, paths))))
            converted.add(job.result)
        record_long_names(converted.long_names)
    used = {path for paths in results.values() for path in paths}
    reason = "it has another kind of name, or a later file has the same name"
    converted.remarks += [f"{path} was skipped: {reason}" for path in names if path not in used]
    return converted


def _name_pattern(kind: str, to_numpy: bool) -> str:
    if kind == "offline":
        return "TYPE.OPERATOR.TASK.TIME" + ("" if to_numpy else ".OUTPUT.npy")
    return "OPERATOR.OUTPUT.TIME" + (_SUFFIXES[kind] if to_numpy else ".npy")


def _plan_numpy_files(names: dict[Path, str], kind: str) -> dict[str, list[Path]]:
    """Return the source of each result, by the result's name. That has no time in it, so the latest file wins."""
    found: list[tuple[int, str, Path]] = []
    for path, name in names.items():
        if kind == "offline" and (dump := parse_dump_name(name)):
            found.append((dump.time, dump.operator, path))
        elif kind != "offline" and name.endswith(_SUFFIXES[kind]) and (truth := parse_truth_name(name)):
            found.append((truth.time, f"{truth.operator}.{truth.output}", path))
    return {stem: [path] for _, stem, path in sorted(found)}


def _plan_dump_files(names: dict[Path, str], kind: str) -> dict[str, list[Path]]:
    if kind != "offline":
        truths = {path: name for path, name in names.items() if name.endswith(".npy") and parse_truth_name(name)}
        return {name.removesuffix(".npy") + _SUFFIXES[kind]: [path] for path, name in truths.items()}
    outputs: defaultdict[str, list[tuple[int, Path]]] = defaultdict(list)
    for path, name in names.items():
        if (match := _OFFLINE_OUTPUT.fullmatch(name)) and parse_dump_name(match[1]):
            outputs[match[1]].append((int(match[2]), path))
    for stem, numbered in outputs.items():
        if (numbers := sorted(number for number, _ in numbered)) != list(range(len(numbers))):
            raise UserError(f"the outputs of {stem} are numbered {numbers}", "give one file for each of 0, 1, 2 ...")
    return {stem: [path for _, path in sorted(numbered)] for stem, numbered in outputs.items()}


def _write_numpy_files(job: FileJob, stem: str, name: str, is_offline: bool) -> None:
    dump = read_operator(str(job.source), parse_dump_name(name))
    if not is_offline:
        job.write(f"{stem}.npy", partial(write_npy, tensor=as_stored(dump.only_output()).open()))
        return
    for slot, tensor in dump.tensors().items():
        with job.attempt(slot):
            job.write(f"{stem}.{slot}.npy", partial(write_npy, tensor=as_stored(tensor).open()))
    for kind, payloads in (("buffer", dump.buffers), ("space", dump.workspaces)):
        for index, payload in enumerate(payloads):
            job.write(f"{stem}.{kind}.{index}.npy", partial(write_npy, tensor=payload.as_bytes()))


def _read_output(path: Path) -> Readable:
    """Read `.npy` as it is, `.txt` as float32 numbers, and `.data` and `.bin` as plain bytes."""
    size = regular_file_size(path)
    if path.suffix == ".npy":
        return locate_npy(str(path))
    if path.suffix != ".txt":
        return Payload(str(path), 0, size, size).as_bytes()
    try:
        return from_array(np.loadtxt(path, np.float32, encoding="utf-8-sig"), DTYPES["float32"])
    except ValueError as error:
        raise TensorFileError(f"it is not a table of numbers: {error!s:.200}", "save it with numpy.savetxt") from None


def _write_dump(file: IO[bytes], tensors: list[Readable]) -> None:
    header = header_class()(version=b"2.0", dump_time=time.time_ns() // 1000)
    for tensor in tensors:
        if tensor.dtype.name not in _DTYPE_CODES:
            raise TensorFileError(f"a dump cannot hold {tensor.dtype.name}", remedy="save it as float32")
        code, size = _DTYPE_CODES[tensor.dtype.name], tensor.count * tensor.dtype.size
        header.output.add(data_type=code, format=_RESERVED, size=size).shape.dim.extend(tensor.shape)
    raw = header.SerializeToString()
    file.write(len(raw).to_bytes(8, "little") + raw)
    for tensor in tensors:
        write_bytes(file, tensor)
