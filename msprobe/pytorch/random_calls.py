"""`random_save`: a list of the places where a script draws random numbers. PyTorch is imported at its call."""

import functools
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any

from msprobe.capture.replacements import Replacements
from msprobe.core.files.output import writing_into
from msprobe.core.files.reading import PathLike, user_path

_replaced = Replacements()
_is_drawing = ContextVar("is_drawing", default=False)


def random_save(output_path: PathLike = "./output") -> None:
    """From here on, list each call that draws from the generators of Python, NumPy or PyTorch, with its stack.

    The list is `random_rankR_STAMP.csv` in `output_path`, or `random_procPID_STAMP.csv` without a process group.
    """
    import numpy as np
    import torch

    prefixes = {
        random: "python_random",
        np.random: "numpy_random",
        torch: "torch_random",
        torch.Tensor: "tensor_random",
    }
    calls = _CallList(user_path(output_path).absolute())
    for owner, name in random_functions():
        _replaced.wrap(owner, name, functools.partial(calls.listing_wrapper, f"{prefixes[owner]}.{name}"))


def random_functions() -> list[tuple[Any, str]]:
    """Return the owner and the name of each function that draws from the generators of Python, NumPy or PyTorch."""
    import numpy as np
    import torch

    from msprobe.operators.entry import Family
    from msprobe.operators.table import find_operator
    from msprobe.pytorch.seeding import drawing_functions

    def random_operators(owner: object) -> list[str]:
        names = [name for name, member in vars(owner).items() if callable(member) and name[0] != "_"]
        return [name for name in names if find_operator(f"Torch.{name}").family is Family.RANDOM]

    by_owner = {
        random: drawing_functions(random, random.Random),
        np.random: drawing_functions(np.random, np.random.RandomState),
        torch: random_operators(torch),
        torch.Tensor: random_operators(torch.Tensor.__base__),
    }
    return [(owner, name) for owner, names in by_owner.items() for name in names]


class _CallList:
    def __init__(self, folder: Path) -> None:
        from msprobe.capture.stacks import Stacks

        with writing_into(folder):
            self._folder, self._stamp = folder, time.strftime("%Y%m%d%H%M%S")
        self._stacks = Stacks()
        self._numbers: Counter[str] = Counter()

    def listing_wrapper(self, name: str, draw: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(draw)
        def listed(*args: Any, **kwargs: Any) -> Any:
            if _is_drawing.get():  # a torch function mode, such as the recorder's, calls a method's wrapper again
                return draw(*args, **kwargs)
            self._add(name, sys._getframe(1))
            token = _is_drawing.set(True)
            try:
                return draw(*args, **kwargs)
            finally:
                _is_drawing.reset(token)

        vars(listed)["__self__"] = getattr(draw, "__self__", None)  # by which `seed_all` finds a generator's methods
        return listed

    def _add(self, name: str, caller: FrameType) -> None:
        from msprobe.formats.tables.csv_writer import csv_text
        from msprobe.pytorch.host_copies import current_rank

        process = f"proc{os.getpid()}" if (rank := current_rank()) is None else f"rank{rank}"
        row = f"{name}.{self._numbers[name]}", "\n".join(self._stacks.current(caller))
        self._numbers[name] += 1
        # Opened for each row: a DataLoader's forked workers draw too, and end without flushing anything.
        with writing_into(self._folder), (self._folder / f"random_{process}_{self._stamp}.csv").open("ab") as file:
            text = csv_text(row, []) if file.tell() else "\ufeff" + csv_text(("api_name", "stack"), [row])
            file.write(text.encode(errors="backslashreplace"))
