"""One tensor from any file that msprobe reads."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from msprobe.ascend.files.device_tensor import DeviceTensor
from msprobe.ascend.files.dump_names import long_name, parse_dump_name
from msprobe.ascend.files.layout_conversion import LayoutError, as_stored, default_layout, plan_conversion
from msprobe.ascend.files.slices import read_operator
from msprobe.core.dtypes import Dtype, find_dtype
from msprobe.core.errors import TensorFileError, UserError
from msprobe.core.files.reading import regular_file_size
from msprobe.core.text import first_few
from msprobe.dump.read.bare_files import KERNEL_FILE
from msprobe.formats.cann_codes import require_layout
from msprobe.formats.lazy import Readable
from msprobe.formats.stored import Members, NotLoaded, StoredTensor
from msprobe.formats.tensor_files.npz import list_npz
from msprobe.formats.tensor_files.pt import list_pt
from msprobe.formats.tensor_files.registry import READERS, list_members, locate_tensor

Member = TypeVar("Member")
_LISTED = 12


class Reading(NamedTuple):
    """How to read a file: which of its tensors, as which dtype, and in which layout."""

    key: str | None = None
    dtype: str | None = None
    layout: str | None = None
    default_layouts: Mapping[int, str] | None = None


class Opened(NamedTuple):
    name: str
    tensor: Readable
    remark: str | None = None
    npy_file: Path | None = None  # if the tensor is all of such a file
    stored_as: str | None = None  # on a device


def open_tensor(path: Path, reading: Reading) -> Opened:
    suffix = path.suffix.lower()
    try:
        if not regular_file_size(path):
            raise TensorFileError("it is empty")
        if suffix in (*READERS, ".bin", ".pkl"):
            return _from_plain_file(path, suffix, reading)
        if suffix[1:].isalpha() and suffix not in (".pb", ".quant"):
            remedy = "name a .npy, .npz, .pt, .safetensors or ATB .bin file, or an Ascend dump"
            raise TensorFileError(f"a {suffix} file holds no tensor", remedy)
        return _from_device(path, reading)
    except OSError as error:
        cause = "it is a folder" if path.is_dir() else error.strerror
        raise UserError(f"cannot read {path}: {cause}", remedy="check the path; put quotes round spaces") from None
    except TensorFileError as error:
        raise TensorFileError(f"cannot read {path}: {error.cause}", error.remedy) from None


def _from_plain_file(path: Path, suffix: str, reading: Reading) -> Opened:
    if reading.layout:
        raise UserError(f"{path} does not say which layout it is in", remedy="leave the layout out")
    declared = _parse_dtype(reading.dtype)
    members: Members
    if suffix == ".npy":
        kernel = KERNEL_FILE.fullmatch(path.name)  # MindSpore puts the dtype into the name
        members = {None: locate_tensor(str(path), declared or (kernel and find_dtype(kernel["dtype"] or "")))}
    elif suffix == ".npz":
        members = list_npz(str(path), declared)
    else:
        members = list_pt(str(path)) if suffix == ".pkl" else list_members(str(path))
    usable = {key: member for key, member in members.items() if key == reading.key or type(member) is StoredTensor}
    key, member = _choose_member(usable or members, reading.key)
    if not isinstance(member, StoredTensor):
        cause = member.reason if isinstance(member, NotLoaded) else f"it holds {member!r:.80}, and not a tensor"
        raise TensorFileError(cause, remedy="name a tensor; --dtype settles one of raw bytes")
    if declared and declared.size != member.dtype.size:
        cause = f"its elements are {member.dtype.name}, which is not as wide as {declared.name}"
        raise TensorFileError(cause, remedy="leave --dtype out: it reads the same bytes as another type")
    tensor = replace(member, dtype=declared) if declared else member
    return Opened(_display_name(path, key), tensor, npy_file=path if suffix == ".npy" else None)


def _from_device(path: Path, reading: Reading) -> Opened:
    if reading.dtype:
        raise UserError(f"{path} names its own dtypes", remedy="leave the dtype out")
    overrides = reading.default_layouts
    if overrides is not None and not (isinstance(overrides, Mapping) and all(type(rank) is int for rank in overrides)):
        raise UserError(f"default_layouts is {overrides!r}", remedy='give a layout for each rank: {5: "NCDHW"}')
    for name in (*filter(None, [reading.layout]), *(overrides or {}).values()):
        require_layout(name)
    dump = read_operator(str(path), parse_dump_name(long_name(path)))
    tensors: dict[str | None, DeviceTensor] = dict(dump.tensors().items())
    is_obvious = reading.key is None and len(dump.outputs) == 1
    key, tensor = _choose_member(tensors, "output.0" if is_obvious else reading.key and reading.key.replace(":", "."))
    try:
        conversion = plan_conversion(tensor, reading.layout or default_layout(tensor, overrides))
    except LayoutError as error:
        if reading.layout:
            raise
        conversion = replace(as_stored(tensor), remark=f"it is as the device stored it, since {error.cause}")
    others = ", ".join(slot for slot in dump.tensors() if slot != key)
    stored_as = f"{tensor.dtype_name} {tensor.layout} {list(tensor.shape)}, read as {conversion.layout}"
    stored_as += f"; --key chooses {others}" if is_obvious and others else ""
    return Opened(_display_name(path, key), conversion.open(), conversion.remark, stored_as=stored_as)


def _choose_member(members: Mapping[str | None, Member], key: str | None) -> tuple[str | None, Member]:
    if key in members:
        return key, members[key]
    if key is None and len(members) == 1:
        return next(iter(members.items()))
    if not members:
        raise TensorFileError("it holds no tensor", remedy="name another file")
    if None in members:
        raise TensorFileError("it holds one tensor, without a key", remedy="leave the key out")
    keys = sorted(map(str, members), key=lambda name: (key or "") not in name)
    cause = f"it holds {len(keys):,} tensors" if key is None else f"it has no tensor {key}"
    raise TensorFileError(cause, remedy=f"choose with --key among {first_few(keys, _LISTED)}")


def _parse_dtype(spelling: str | None) -> Dtype | None:
    if spelling is None:
        return None
    usual = {"bf16": "bfloat16", "fp16": "float16", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
    if dtype := find_dtype(usual.get(spelling.lower(), spelling)):
        return dtype
    raise UserError(f"there is no dtype {spelling!r}", remedy="name one such as bfloat16, float8_e4m3fn or hifloat8")


def _display_name(path: Path, key: str | None) -> str:
    return str(path) if key is None else f"{path}:{key}"
