"""`SingleSave`, which writes `data/NAME/stepN/rankR/micro_stepM/NAME.npy`, and the statistics beside it."""

import importlib
import json
import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from msprobe.capture.array_files import Folders, arrays_in, file_stem, write_array
from msprobe.capture.log_setup import show_messages
from msprobe.core.dtypes import DTYPES
from msprobe.core.errors import UserError
from msprobe.core.files.output import replacing
from msprobe.core.files.reading import PathLike, user_path
from msprobe.core.statistics.numpy_kernel import Array
from msprobe.dump.read.describe_files import statistics_of
from msprobe.formats.lazy import from_array

log = logging.getLogger("msprobe")


class SingleSave:
    """Saves chosen tensors of a training run, such as its responses and its loss, for `SingleComparator`.

    There is one in a process, so the methods may be called on the class as well.
    """

    _instance: ClassVar["SingleSave | None"] = None

    def __new__(cls, *_args: Any, **_kwargs: Any) -> "SingleSave":
        return cls._instance or super().__new__(cls)

    def __init__(self, dump_path: PathLike, fmk: str = "pytorch") -> None:
        root = user_path(dump_path).absolute()
        if SingleSave._instance is self:
            if root != self._root:
                log.warning("a SingleSave exists already, and goes on saving into %s", self._root)
            return
        if fmk not in ("pytorch", "mindspore"):
            raise UserError(f"fmk is {fmk!r}", remedy='give "pytorch" or "mindspore"')
        show_messages()
        self._root: Path = root
        self._framework = importlib.import_module(f"msprobe.{fmk}.host_copies")
        self._folders = Folders(root)
        self._step = 0
        self._saves: Counter[tuple[str, int | None]] = Counter()  # in this step, by name and micro step
        self._micro_steps: Counter[str] = Counter()
        self._warned: set[str] = set()
        SingleSave._instance = self

    @classmethod
    def save(cls, data: Mapping[str, object]) -> None:
        """Save each tensor, or nest of tensors, under its name. Each save of a name in a step is a micro step."""
        saver = cls._existing("save")
        for name, value in _named_values(data):
            saver._save(name, value, saver._micro_steps[name])
            saver._micro_steps[name] += 1

    @classmethod
    def save_ex(cls, data: Mapping[str, object], micro_batch: int | None = None) -> None:
        """Save as `save` does, but into the micro step that `micro_batch` names, or into none."""
        if micro_batch is not None and (type(micro_batch) is not int or micro_batch < 0):
            raise UserError(f"micro_batch is {micro_batch!r}", remedy="give a whole number from 0 up")
        for name, value in _named_values(data):
            cls._existing("save_ex")._save(name, value, micro_batch)

    @classmethod
    def save_config(cls, data: Mapping[str, object]) -> None:
        """Write the run's settings into `configurations.json`. What JSON cannot hold is written as text."""
        saver = cls._existing("save_config")
        with saver._logging_write_errors():
            saver._root.mkdir(parents=True, exist_ok=True)
            _write_json(saver._root / "configurations.json", data)

    @classmethod
    def step(cls) -> None:
        """End this step. The next one has folders of its own, and counts its micro steps from 0."""
        saver = cls._existing("step")
        saver._step += 1
        saver._saves.clear()
        saver._micro_steps.clear()

    @classmethod
    def _existing(cls, method: str) -> "SingleSave":
        if cls._instance is None:
            raise UserError(f"{method}() needs a saver", remedy='first call SingleSave("dump")')
        return cls._instance

    def _save(self, name: str, value: object, micro_step: int | None) -> None:
        arrays = list(arrays_in(value, self._framework.to_array))
        if not arrays:
            self._log_once(logging.WARNING, f"{name} was not saved, as it holds no tensor and no number")
            return
        self._saves[name, micro_step] += 1
        stem = name if (count := self._saves[name, micro_step]) == 1 else f"{name}~{count}"
        place = Path("data", name, f"step{self._step}", f"rank{self._framework.current_rank() or 0}")
        with self._logging_write_errors():
            folder = self._folders.claim(place) / ("" if micro_step is None else f"micro_step{micro_step}")
            folder.mkdir(exist_ok=True)
            for keys, array in arrays:
                write_array(folder, ".".join((stem, *keys)), array)
            statistics = {".".join(keys): _statistics(array) for keys, array in arrays}
            content = list(statistics.values()) if isinstance(value, list | tuple) else statistics.get("", statistics)
            _write_json(folder / f"{stem}.json", {"data": content})

    @contextmanager
    def _logging_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"cannot write into {self._root}: {error.strerror or error}"
            self._log_once(logging.ERROR, f"{cause}\n  Some values are not saved. The training goes on.")

    def _log_once(self, level: int, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.log(level, "%s", text)


def _named_values(data: object) -> list[tuple[str, object]]:
    if not isinstance(data, Mapping):
        raise UserError(f"the data to save is a {type(data).__name__}", remedy='give a dictionary: {"loss": loss}')
    return [(file_stem(name), value) for name, value in data.items()]


def _statistics(array: Array) -> dict[str, object]:
    dtype = DTYPES["complex128" if np.iscomplexobj(array) else "float64"]  # the one that they are computed in
    numbers = statistics_of(from_array(array, dtype)) if array.size else (None,) * 4
    return {**dict(zip(("max", "min", "mean", "norm"), numbers, strict=True)), "shape": array.shape}


def _write_json(path: Path, content: object) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, indent=4, default=str).encode())
