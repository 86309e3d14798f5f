"""A tensor in a file, whatever the format, and reading it in blocks so that memory does not grow with its size."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from msprobe.core.dtypes import HIFLOAT8, UNSIGNED_E5M3, Dtype
from msprobe.core.errors import TensorFileError
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.sums import BLOCK

Box = tuple[range, ...]  # the indices to take along each axis

MAX_DIMENSIONS = 32
MAX_EXPANDED_ELEMENTS = 2**34  # a view can repeat one stored element without end
_SLAB_BYTES = 24 << 20  # of a strided tensor: how much is gathered, and how much of the file is mapped, at a time
_RUN_BYTES = 4096


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """Where and how a tensor's elements lie in a file. Every reader in `tensor_files/` returns these."""

    path: str
    dtype: Dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    start: int  # the first element's place in the file, in bytes
    end: int  # where the bytes that it may use end
    swapped: bool = False  # in the other byte order than this machine's
    conjugated: bool = False  # PyTorch's lazy views store the values from before the operation
    negated: bool = False
    quantization: tuple[float, int] | None = None  # scale and zero point
    compressed: tuple[zipfile.ZipInfo, int] | None = None  # a zip member and its place; `start` then counts inside it

    def __post_init__(self) -> None:
        if len(self.shape) > MAX_DIMENSIONS:
            raise TensorFileError(f"it has {len(self.shape)} dimensions, and the limit is {MAX_DIMENSIONS}")
        if len(self.shape) != len(self.strides) or not all(
            type(number) is int and 0 <= number < 2**63 for number in (*self.shape, *self.strides, self.start)
        ):
            raise TensorFileError("its shape, strides or offset make no sense")
        if not self.count and math.prod(filter(None, self.shape)) >= 2**59:  # NumPy cannot even describe it
            raise TensorFileError("its shape makes no sense")
        extent = _extent(self.shape, self.strides)
        if self.count and self.start + extent * self.dtype.size > self.end:
            raise TensorFileError(f"it is cut short: it holds too few bytes for shape {list(self.shape)}")
        if self.count > max(extent, MAX_EXPANDED_ELEMENTS):
            raise TensorFileError(f"it expands to {self.count:,} elements, and the limit is {MAX_EXPANDED_ELEMENTS:,}")

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def blocks(self, length: int = BLOCK) -> Iterator[Array]:
        """Yield the elements in C order, `length` at a time. The next block may overwrite the last."""
        if not self.count:
            return
        axes = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size > 1]
        shape, strides = tuple(size for size, _ in axes), tuple(stride for _, stride in axes)
        with open(self.path, "rb", buffering=0) as file:
            if self.compressed:
                raw_blocks = self._inflate(file, length, shape, strides)
            elif strides == contiguous_strides(shape):
                raw_blocks = self._read_in_order(file, length, self.count)
            else:
                raw_blocks = regroup(self._gather_slabs(file, self.start, shape, strides), length)
            yield from map(self._decode, raw_blocks)

    def read(self) -> Array:
        """Read the whole tensor into memory."""
        whole = next(self.blocks(self.count), None)
        return (self._decode(np.empty(0, self._raw)) if whole is None else whole).reshape(self.shape)

    def read_box(self, box: Box) -> Array:
        """Read the elements at the given indices along each axis."""
        rising = [indices if indices.step > 0 else indices[::-1] for indices in box]
        axes = list(zip(rising, self.strides, strict=True))
        part = replace(
            self,
            shape=tuple(map(len, box)),
            strides=tuple(indices.step * stride if len(indices) > 1 else 0 for indices, stride in axes),
            start=self.start + self.dtype.size * sum(indices[0] * stride for indices, stride in axes if indices),
        )
        falling = tuple(axis for axis, indices in enumerate(box) if indices.step < 0)
        return np.flip(part.read(), falling) if falling else part.read()

    @property
    def _raw(self) -> np.dtype[Any]:
        return np.dtype(np.complex128 if self.dtype.size == 16 else f"u{self.dtype.size}")

    def _read_in_order(self, file: BinaryIO, length: int, count: int) -> Iterator[Array]:
        buffer = np.empty(min(length, count), self._raw)
        file.seek(self.start)
        for done in range(0, count, length):
            block = buffer[: count - done]
            _fill(file, block.data.cast("B") if self.dtype.size < 16 else block.view(np.uint8).data)
            yield block

    def _inflate(
        self, file: BinaryIO, length: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Iterator[Array]:
        assert self.compressed
        member, place = self.compressed
        file.seek(place)
        stream: Any = zipfile.ZipExtFile(file, "r", member)  # `ZipFile.open` would read the whole directory each time
        try:
            if strides == contiguous_strides(shape):
                yield from self._read_in_order(stream, length, self.count)
            else:  # a stream cannot be read out of order, so all that the view spans is held
                extent = _extent(shape, strides)
                whole = next(self._read_in_order(stream, extent, extent))
                view = as_strided(whole, shape, [stride * self.dtype.size for stride in strides])
                yield from regroup(iter([view.reshape(-1)]), length)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise TensorFileError(f"it is cut short or damaged ({error})") from None

    def _gather_slabs(
        self, file: BinaryIO, start: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> Iterator[Array]:
        """Yield the elements of a strided tensor in C order, as flat arrays of at most `_SLAB_BYTES`."""
        if math.prod(shape) * self.dtype.size <= _SLAB_BYTES:
            slab = np.empty(shape, self._raw)
            if not self._read_runs(file, start, strides, slab):
                self._gather(file, start, strides, slab)
            yield slab.reshape(-1)
            return
        axis = next(axis for axis, size in enumerate(shape) if size > 1)
        half = shape[axis] // 2
        for skipped, size in ((0, half), (half, shape[axis] - half)):
            part = (*shape[:axis], size, *shape[axis + 1 :])
            yield from self._gather_slabs(file, start + skipped * strides[axis] * self.dtype.size, part, strides)

    def _read_runs(self, file: BinaryIO, start: int, strides: tuple[int, ...], into: Array) -> bool:
        """Fill `into` with one read for each contiguous run, or return False if runs are too short to beat mmap."""
        in_order = contiguous_strides(into.shape)
        outer = next(axis for axis in range(into.ndim + 1) if strides[axis:] == in_order[axis:])
        run = math.prod(into.shape[outer:]) * self.dtype.size
        if run < _RUN_BYTES:
            return False
        places = [start]
        for size, stride in zip(into.shape[:outer], strides, strict=False):
            places = [place + index * stride * self.dtype.size for place in places for index in range(size)]
        unfilled = into.reshape(-1).view(np.uint8).data
        for index, place in enumerate(places):
            file.seek(place)
            _fill(file, unfilled[index * run : (index + 1) * run])
        return True

    def _gather(self, file: BinaryIO, start: int, strides: tuple[int, ...], into: Array) -> None:
        # Mapped pages count as this process's memory, so a view that spans much of the file is copied in pieces.
        extent = _extent(into.shape, strides)
        if extent * self.dtype.size <= _SLAB_BYTES:
            try:
                window = np.memmap(file, self._raw, "r", start, extent)
            except ValueError:
                raise TensorFileError("it was cut short while it was being read") from None
            into[...] = as_strided(window, into.shape, [stride * self.dtype.size for stride in strides])
            return
        axis = max(range(into.ndim), key=lambda axis: strides[axis] if into.shape[axis] > 1 else -1)
        first, second = np.array_split(into, 2, axis)
        self._gather(file, start, strides, first)
        self._gather(file, start + first.shape[axis] * strides[axis] * self.dtype.size, strides, second)

    def _decode(self, raw: Array) -> Array:
        if self.swapped:
            raw = raw.view(f"u{self.dtype.size // (2 if self.dtype.kind == 'complex' else 1)}").byteswap()
        block: Array
        if self.dtype.name.endswith("complex32"):
            halves = raw.view(numpy_dtype(self.dtype.name.replace("complex32", "float16")))
            block = halves.astype(np.float32).view(np.complex64)
        elif self.dtype.kind == "bool":
            block = raw != 0
        elif self.dtype.name in (HIFLOAT8.name, UNSIGNED_E5M3.name):
            from msprobe.formats.byte_floats import VALUES

            block = VALUES[self.dtype.name].take(raw)
        else:
            block = raw.view(numpy_dtype(self.dtype.name))
        if self.quantization:
            scale, zero_point = self.quantization
            block = (block.astype(np.float32) - zero_point) * np.float32(scale)
        if self.conjugated:
            block = block.conj()
        return -block if self.negated else block


class NotLoaded(NamedTuple):
    """Something in a file that is neither a tensor nor a plain value, and was not loaded."""

    reason: str


# What a file holds, by key. The key is None where the whole file is one tensor.
Members = dict[str | None, StoredTensor | NotLoaded | bool | int | float | str]


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if not name.startswith(("bfloat", "float8")):
        return np.dtype(name)
    import ml_dtypes  # takes most of a second

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def widened(array: Array) -> Array:
    """Return bfloat16 and float8 arrays as float32, which plain NumPy has, and any other array as it is."""
    return array.astype(np.float32) if array.dtype.name.startswith(("bfloat", "float8")) else array


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _fill(file: BinaryIO, unfilled: memoryview) -> None:
    while unfilled:
        filled = file.readinto(unfilled)  # type: ignore[attr-defined]
        if not filled:
            raise TensorFileError("it was cut short while it was being read")
        unfilled = unfilled[filled:]


def _extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """Return how many stored elements a view spans, from its first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def regroup(runs: Iterator[Array], length: int) -> Iterator[Array]:
    """Cut arrays of any length into blocks of one length, since the two sides' blocks must line up."""
    rest: Array | None = None
    for run in runs:
        if rest is not None and rest.size:
            run = np.concatenate([rest, run])
        whole = run.size - run.size % length
        yield from run[:whole].reshape(-1, length)
        rest = run[whole:].copy()
    if rest is not None and rest.size:
        yield rest
