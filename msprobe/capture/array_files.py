"""Tensor files that a script saves by name, with no `dump.json` beside them. `compare` pairs them by their paths."""

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from msprobe.capture.values import members_of
from msprobe.core.dtypes import DTYPES
from msprobe.core.errors import UserError
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.dump.write.journal import claim_folder
from msprobe.formats.lazy import from_array
from msprobe.formats.stored import widened
from msprobe.formats.tensor_files.writers import write_pt

log = logging.getLogger("msprobe")

ToArray = Callable[[object], Array | None]  # copies a framework's tensor to the host, and gives None for anything else
_UNSAFE = re.compile(r"[%/\\\x00-\x1f]|^\.")
_MAX_DEPTH = 8


class Folders:
    """The folders that one process saves into below a root. They go into `runN` where an earlier run is in the way."""

    def __init__(self, root: Path) -> None:
        self._root, self._run = root, 1
        self._claimed: dict[Path, Path] = {}

    def claim(self, place: Path) -> Path:
        if place not in self._claimed:
            self._claimed[place], run = claim_folder(self._root, place, self._run)
            if run != self._run:
                log.warning("%s holds an earlier recording, which is kept. This one goes into run%d", self._root, run)
            self._run = run
        return self._claimed[place]


def file_stem(name: object) -> str:
    """Return a value's name as it is spelled in a path: `actor/loss` becomes `actor%2Floss`."""
    if not isinstance(name, str) or not name:
        raise UserError(f"a value to save is named {name!r}", remedy="give it a name, as a string")
    return _escaped(name)


def arrays_in(value: object, to_array: ToArray, keys: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Array]]:
    """Yield the tensors, arrays and numbers in nested containers, each after the keys that lead to it."""
    if isinstance(value, np.ndarray | np.generic | int | float | complex):
        if (plain := np.asarray(value)).dtype.kind in "biufc":
            yield keys, plain
    elif (array := to_array(value)) is not None:
        yield keys, array
    elif len(keys) < _MAX_DEPTH and (members := members_of(value)) is not None:
        for key, item in members.items() if isinstance(members, Mapping) else enumerate(members):
            yield from arrays_in(item, to_array, (*keys, _escaped(str(key))))


def write_array(folder: Path, stem: str, array: Array) -> None:
    """Write a new `.npy` file, or a `.pt` file for bfloat16, whose rounding would look like a fault in float32."""
    is_bfloat16 = array.dtype.name == "bfloat16"
    with (folder / f"{stem}.{'pt' if is_bfloat16 else 'npy'}").open("xb") as file:
        if is_bfloat16:
            write_pt(file, from_array(array, DTYPES["bfloat16"]), keep_bfloat16=True)
        else:
            np.save(file, widened(array))


def _escaped(text: str) -> str:
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", text)
