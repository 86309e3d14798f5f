"""The work that runs in a worker process: from two file names to a `Difference`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from msprobe.core.dtypes import Dtype, find_dtype
from msprobe.core.errors import TensorFileError
from msprobe.core.statistics.difference import Difference
from msprobe.core.statistics.kernel import measure_blocks
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.core.statistics.sums import BLOCK
from msprobe.dump.names import tensor_path
from msprobe.formats.lazy import Opener, Readable
from msprobe.formats.tensor_files.registry import locate_tensor

# Folder, file name, the dtype and shape that the dump records, and the key in the file or what opens it.
# Without a folder, the name is a path that the user gave, and not one that a dump claims.
Source = tuple[str | None, str, str, tuple[int, ...], str | Opener | None]


class Side(NamedTuple):
    """One tensor of a pair. Its errors name its side and its file."""

    label: str
    stored: Readable
    dtype: Dtype  # the one it was computed in: MindSpore stores bfloat16 as float32

    def blocks(self, length: int = BLOCK) -> Iterator[Array]:
        with _errors_naming(self.label):
            yield from self.stored.blocks(length)


def open_pair(target: Source, bench: Source) -> tuple[Side, Side]:
    return open_side("target", *target), open_side("bench", *bench)


def measure_pair(target_source: Source, bench_source: Source) -> Difference:
    target, bench = open_pair(target_source, bench_source)
    return measure_blocks(target.blocks(), bench.blocks(), target.dtype, bench.dtype)


def open_side(
    side: str, folder: str | None, name: str, dtype: str, shape: tuple[int, ...], key: str | Opener | None
) -> Side:
    """Open a tensor from the fields of its `Source`, and check its shape. `side` names it in errors."""
    label = f"the {side}'s {name}"
    declared = find_dtype(dtype)
    with _errors_naming(label):
        path = name if folder is None else tensor_path(folder, name)
        stored = key() if callable(key) else locate_tensor(path, declared, key)
        if _squeezed(stored.shape) != _squeezed(shape):
            raise TensorFileError(f"it has shape {list(stored.shape)}, but the dump records {list(shape)}")
    return Side(label, stored, declared or stored.dtype)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


@contextmanager
def _errors_naming(label: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise TensorFileError(f"{label} is missing") from None
    except OSError as error:
        raise TensorFileError(f"cannot read {label}: {error.strerror or error}") from None
    except TensorFileError as error:
        raise TensorFileError(f"cannot read {label}: {error.cause}", error.remedy) from None
