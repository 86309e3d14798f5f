"""The pickle inside a `.pt` file: PyTorch's ways to rebuild a tensor, each turned into a plain record."""

from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

from msprobe.formats.pickles.pickle_machine import Instance, Name, read_pickle

MAX_PICKLE_BYTES = 32 << 20  # it describes the tensors, at about 150 bytes each, and holds none of their elements
_MAX_AXES = 64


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


STORAGE_DTYPES = {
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


def load_pickle(file: BinaryIO, storages: dict[str, Storage] | None = None) -> Any:
    """Read the next pickle in `file`, with a `View` for each tensor. Its storages are added to `storages`, by key."""

    def load_storage(identifier: Any) -> Storage | Name:
        if identifier[0] == "module":  # the plain form saves the class of a whole module so
            return Name(identifier[1].text)
        _, kind, key = identifier[:3]  # then the device, such as npu:0, which does not change the bytes
        module, _, name = kind.text.rpartition(".")
        if type(key) is not str or module not in _STORAGE_MODULES:
            raise ValueError("bad storage")
        storage = Storage(key, STORAGE_DTYPES[name])
        return storage if storages is None else storages.setdefault(key, storage)

    return read_pickle(file, _call, load_storage)


def _call(function: Name, arguments: tuple[Any, ...]) -> Any:
    known = _FUNCTIONS.get(function.text)
    return known(*arguments) if known else function


def _sizes(numbers: Any) -> tuple[int, ...]:
    if len(numbers) > _MAX_AXES or not all(type(number) is int for number in numbers):
        raise ValueError("bad shape or strides")
    return tuple(numbers)


def _view(storage: Storage, offset: int, shape: Any, strides: Any, flags: Any = None) -> View:
    flags = flags or {}
    conjugated, negated = bool(flags.get("conj")), bool(flags.get("neg"))
    return View(storage, storage.dtype, offset, _sizes(shape), _sizes(strides), conjugated, negated)


def _quantized_view(storage: Storage, offset: int, shape: Any, strides: Any, quantizer: Any, *_: Any) -> View | Name:
    scheme, scale, zero_point = quantizer[:3]
    if type(scheme) is Name and scheme.text != "torch.per_tensor_affine":
        return scheme
    return _view(storage, offset, shape, strides)._replace(quantization=(float(scale), int(zero_point)))


def _rebuild_subclass(rebuild: Name, kind: Name, arguments: tuple[Any, ...], _state: Any) -> Any:
    """Rebuild a `Tensor` or `Parameter`. Other subclasses are not loaded: what they store may not be their values."""
    is_plain = kind.text in ("torch.Tensor", "torch.nn.parameter.Parameter")
    return _call(rebuild, arguments[:8]) if is_plain else kind


# After the first four arguments of a rebuild function come requires_grad and the hooks, which do not matter here.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "argparse.Namespace": lambda: Instance("argparse.Namespace"),  # Megatron's `args`
    "collections.OrderedDict": lambda *items: Name("collections.OrderedDict") if items else {},
    "collections.defaultdict": lambda *factory: {},
    "torch.Size": _sizes,
    "torch._utils._rebuild_tensor": lambda *a: _view(*a[:4]),
    "torch._utils._rebuild_tensor_v2": lambda *a: _view(*a[:4], *a[6:7]),
    "torch._utils._rebuild_tensor_v3": lambda *a: _view(*a[:4], *a[7:8])._replace(dtype=a[6].text),
    "torch._utils._rebuild_qtensor": _quantized_view,
    "torch._utils._rebuild_parameter": lambda view, *_: view,
    "torch._utils._rebuild_parameter_with_state": lambda view, *_: view,
    "torch._tensor._rebuild_from_type_v2": _rebuild_subclass,
    "torch_npu.utils.storage._rebuild_npu_tensor": lambda *a: _view(*a[:4]),
}
