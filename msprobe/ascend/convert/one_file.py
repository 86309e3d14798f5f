"""Converting one dump, under the file names of `msaccucmp.py convert`. This may run in a worker process."""

import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

from msprobe.ascend.convert.conversion_options import ConversionOptions, ConversionResult
from msprobe.ascend.files.container import OperatorDump
from msprobe.ascend.files.device_tensor import DeviceTensor
from msprobe.ascend.files.dump_names import parse_dump_name
from msprobe.ascend.files.layout_conversion import Conversion, LayoutError, as_stored, plan_conversion
from msprobe.ascend.files.layout_scripts import find_layout_scripts
from msprobe.ascend.files.layouts import ND
from msprobe.ascend.files.overflow_records import read_record
from msprobe.ascend.files.slices import drop_shape_of_whole, read_operator
from msprobe.core.errors import UserError
from msprobe.core.files.output import replacing
from msprobe.formats.tensor_files.atb import locate_atb
from msprobe.formats.tensor_files.writers import write_bytes, write_npy, write_pt

_MAX_NAME_BYTES = 254


def convert_file(path: Path, name: str, folder: Path, options: ConversionOptions) -> ConversionResult:
    """Convert one file into `folder`. `name` is the file's name before it was shortened."""
    job = FileJob(path, folder)
    with job.attempt(""):
        if name.endswith(".bin"):
            _convert_atb(job, name.removesuffix(".bin"), options)
        else:
            _convert_operator(job, name, options)
    return job.result


class FileJob:
    """Writes the results of one source file, and collects its failures."""

    def __init__(self, source: Path, folder: Path) -> None:
        self.source, self._folder = source, folder
        self.result = ConversionResult()

    @contextmanager
    def attempt(self, part: str) -> Iterator[None]:
        """Record an error of the block as a failure of `part`, and go on."""
        try:
            yield
        except UserError as error:
            self._fail(part, error.cause, error.remedy, type(error))
        except OSError as error:
            cause = error.strerror or str(error)
            self._fail(part, cause, "check the paths, their permissions and the free space", UserError)
        except MemoryError:
            self._fail(part, "it does not fit into memory", "convert it without a layout", UserError)

    def write(self, name: str, fill: Callable[[IO[bytes]], object]) -> None:
        path = self._folder / name
        if len(os.fsencode(name)) > _MAX_NAME_BYTES:
            short = uuid.uuid3(uuid.NAMESPACE_DNS, name.encode(errors="replace").decode()).hex
            path = self._folder / f"{short}{path.suffix}"
            self.result.long_names[path] = name
        if path.exists() and path.samefile(self.source):
            raise UserError("its result would replace it", remedy="name another output folder")
        with replacing(path) as file:
            fill(file)
        self.result.files.append(path)

    def _fail(self, part: str, cause: str, remedy: str, kind: type[UserError]) -> None:
        where = f"{self.source}: {part}" if part else self.source
        self.result.failures.setdefault(self.source, []).append(kind(f"{where}: {cause}", remedy))


def _convert_atb(job: FileJob, stem: str, options: ConversionOptions) -> None:
    tensor = locate_atb(str(job.source))
    if options.file_type == "pt":
        job.write(f"{stem}.pt", partial(write_pt, tensor=tensor, keep_bfloat16=True))
    elif options.file_type == "bin":
        job.write(f"{stem}.{tensor.count}.{tensor.dtype.name}.bin", partial(write_bytes, tensor=tensor))
    else:
        job.write(f"{stem}.npy", partial(write_npy, tensor=tensor))


def _convert_operator(job: FileJob, name: str, options: ConversionOptions) -> None:
    parsed = parse_dump_name(name)
    dump = read_operator(str(job.source), parsed)
    if parsed and parsed.is_overflow_record:
        for index, record in enumerate(dump.outputs):
            text = json.dumps(read_record(record), indent=4).encode()
            job.write(f"{name}.output.{index}.json", lambda file, text=text: file.write(text))  # type: ignore[misc]
        return
    tensors = dump.tensors()
    if parsed and parsed.is_slice:
        tensors = {slot: drop_shape_of_whole(tensor) for slot, tensor in tensors.items()}
    if options.slot and options.slot not in tensors:
        raise UserError(f"it has no {options.slot}", remedy=f"choose among {', '.join(tensors) or 'other files'}")
    stem = _mindspore_name(name, dump) if options.file_type == "msnpy" else name
    for slot in [options.slot] if options.slot else tensors:
        with job.attempt(slot):
            _convert_tensor(job, f"{stem}.{slot}", slot, tensors[slot], options)
    if options.layout is None and options.slot is None:
        for kind, payloads in (("l1buffer", dump.buffers), ("space", dump.workspaces)):
            for index, payload in enumerate(payloads):
                with job.attempt(f"{kind}.{index}"):
                    job.write(f"{name}.{kind}.{index}.bin", partial(write_bytes, tensor=payload.as_bytes()))


def _convert_tensor(job: FileJob, stem: str, slot: str, tensor: DeviceTensor, options: ConversionOptions) -> None:
    conversion = _plan_layout(tensor, options)
    if conversion.remark:
        job.result.remarks.append(f"{job.source.name}: {slot}: {conversion.remark}")
    dtype = None
    if options.file_type == "bin" and tensor.dtype_name == "hifloat8" and not conversion.script:  # as bytes, undecoded
        conversion, dtype = replace(conversion, tensor=replace(tensor, dtype_name="uint8")), tensor.dtype_name
    result = conversion.open()
    # A matrix or a batch of them is in any layout of its rank.
    is_as_asked = conversion.layout == ND and len(options.layout or "") == len(result.shape) > 0
    layout = options.layout if is_as_asked else conversion.layout
    sized = f"{stem}.{'x'.join(map(str, result.shape))}" if options.layout else stem
    match options.file_type:
        case "npy":
            job.write(f"{sized}.npy", partial(write_npy, tensor=result))
        case "msnpy":
            job.write(f"{stem}.{layout}.npy", partial(write_npy, tensor=result))
        case "pt":
            job.write(f"{sized}.pt", partial(write_pt, tensor=result, keep_bfloat16=False))
        case "bin":
            size = "_".join(map(str, result.shape)) if options.layout else result.count
            job.write(f"{stem}.{size}.{dtype or result.dtype.name}.{layout}.bin", partial(write_bytes, tensor=result))


def _plan_layout(tensor: DeviceTensor, options: ConversionOptions) -> Conversion:
    if options.layout is None:
        return as_stored(tensor)
    try:
        return plan_conversion(tensor, options.layout, options.shape, find_layout_scripts(options.scripts))
    except LayoutError as error:
        if options.file_type != "msnpy":  # only these names say which layout a file is in
            raise
        return replace(as_stored(tensor), remark=f"it is saved as the device stored it, since {error.cause}")


def _mindspore_name(name: str, dump: OperatorDump) -> str:
    fields = name.split(".")
    if len(fields) == 5 and (last := dump.name.rpartition("/")[2].replace("\0", "_")):
        fields[1] = last
    return ".".join(fields)
