"""The pickle inside a `.pt` file, read through an allow-list: no global that a file names is ever imported."""

import io
import pickle
import pickletools
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

from msprobe.core.dtypes import find_dtype
from msprobe.core.errors import TensorFileError

MAX_PICKLE_BYTES = 1 << 20  # it describes the tensors and holds none of their elements
_MAX_OPCODES = 20_000  # a tensor takes about 50; hashing a tuple nested much deeper overflows the C stack
_MAX_REUSES = 8  # of anything but a name; a tensor needs none, and each can double the work of hashing or copying
_MAX_NAME_LENGTH = 200


class Storage(NamedTuple):
    key: str
    dtype: str


class View(NamedTuple):
    """A tensor as the pickle describes it. Nothing in it has been checked yet."""

    storage: Storage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugated: bool = False
    negated: bool = False
    quantization: tuple[float, int] | None = None


class _Dict(dict[Any, Any]):
    """Stands in for `OrderedDict`; unlike `dict` it takes the attributes that a state dict carries."""


_STORAGE_DTYPES = {
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ShortStorage": "int16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "BFloat16Storage": "bfloat16",
    "HalfStorage": "float16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
    "QUInt8Storage": "uint8",
    "QInt8Storage": "int8",
    "QInt32Storage": "int32",
    "UntypedStorage": "uint8",
}
_STORAGE_MODULES = {"torch", "torch.storage", "torch.cuda", "torch.npu", "torch_npu.npu"}


def _view(storage: Storage, offset: int, shape: Any, strides: Any, flags: Any = None) -> View:
    flags = flags or {}
    conjugated, negated = bool(flags.get("conj")), bool(flags.get("neg"))
    return View(storage, storage.dtype, offset, tuple(shape), tuple(strides), conjugated, negated)


def _quantized_view(storage: Storage, offset: int, shape: Any, strides: Any, quantizer: Any, *_: Any) -> View:
    _, scale, zero_point = quantizer
    return _view(storage, offset, shape, strides)._replace(quantization=(float(scale), int(zero_point)))


# After the first four arguments of a rebuild function come requires_grad and the hooks, which do not matter here.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _Dict,
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor": lambda *a: _view(*a[:4]),
    "torch._utils._rebuild_tensor_v2": lambda *a: _view(*a[:4], *a[6:7]),
    "torch._utils._rebuild_tensor_v3": lambda *a: _view(*a[:4], *a[7:8])._replace(dtype=a[6]),
    "torch._utils._rebuild_qtensor": _quantized_view,
    "torch._utils._rebuild_parameter": lambda view, *_: view,
    "torch._utils._rebuild_parameter_with_state": lambda view, *_: view,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _type, arguments, _state: rebuild(*arguments),
    "torch_npu.utils.storage._rebuild_npu_tensor": lambda *a: _view(*a[:4]),
}
_MARKERS = {"torch.Tensor", "torch.nn.parameter.Parameter", "torch.per_tensor_affine"}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Only strings and throwaway functions go out: a pickle can set attributes on whatever it is given.
        full_name = f"{module}.{name}"
        if function := _FUNCTIONS.get(full_name):
            return lambda *arguments: function(*arguments)
        if module in _STORAGE_MODULES and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        if full_name in _MARKERS or (module == "torch" and find_dtype(name)):
            return name
        raise TensorFileError(
            f"its pickle names {full_name:.{_MAX_NAME_LENGTH}}, which is no part of a dense tensor and was not loaded",
            remedy="save plain tensors",
        )

    def persistent_load(self, identifier: Any) -> Storage:
        _, dtype, key, *_ = identifier  # then the device, such as npu:0, which does not change the bytes
        if type(key) is not str or type(dtype) is not str:
            raise ValueError("bad storage")
        return Storage(key, dtype)


def load_pickle(file: BinaryIO) -> Any:
    """The next pickle in `file`, with a `View` for each tensor."""
    start = file.tell()
    _rehearse(file)
    length = file.tell() - start
    file.seek(start)
    return _Unpickler(io.BytesIO(file.read(length))).load()


def _rehearse(file: BinaryIO) -> None:
    """A dry run, because the unpickler allocates whatever a length or a memo index claims before it checks anything."""
    memo_holds_name: dict[Any, bool] = {}
    after_name, reuses = False, 0
    for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        if opcode.name in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
            index = len(memo_holds_name) if argument is None else argument
            if index > _MAX_OPCODES:
                raise ValueError("a memo index is out of range")
            memo_holds_name[index] = after_name
        elif opcode.name in ("GET", "BINGET", "LONG_BINGET", "DUP"):
            reuses += not memo_holds_name.get(argument)
        if count > _MAX_OPCODES or reuses > _MAX_REUSES:
            raise TensorFileError("its pickle describes far more than a tensor", remedy="save one tensor in each file")
        is_short_text = type(argument) is str and len(argument) <= _MAX_NAME_LENGTH
        after_name = opcode.name == "STACK_GLOBAL" or (is_short_text and opcode.name != "INST")  # INST makes a call
