"""Counting the calls that draw random numbers by their stacks, and noting the seeds that a script sets."""

import functools
import os
import random
import re
import sys
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from msprobe.capture.replacements import Replacements
from msprobe.capture.stacks import Stacks
from msprobe.config.setups.plain_data import plain_data
from msprobe.dump.frames import parse_frame
from msprobe.pytorch.random_calls import random_functions

_PREFIXES = {random: "random", np.random: "np.random", torch: "torch", torch.Tensor: "torch.Tensor"}
_SEEDING = ((random, "seed"), (np.random, "seed"), (torch, "manual_seed"))
_is_drawing = ContextVar("is_drawing", default=False)


class RandomCounts:
    """Counts from its creation until `finish`."""

    def __init__(self) -> None:
        self.seeds: dict[str, object] = {}  # the latest that each function was given
        self._counts: Counter[tuple[str, tuple[str, ...]]] = Counter()
        self._stacks: Stacks | None = Stacks()
        replaced = Replacements()  # never restored, since others may have wrapped the wrappers by then
        for owner, name in (*random_functions(), *_SEEDING):
            wrapper = functools.partial(self._counting_wrapper, f"{_PREFIXES[owner]}.{name}", (owner, name) in _SEEDING)
            replaced.wrap(owner, name, wrapper)

    def finish(self) -> dict[str, list[dict[str, Any]]]:
        """Stop counting, and return the content of the pack's `random/rankR.json`."""
        self._stacks = None
        calls: dict[str, list[dict[str, Any]]] = {}
        for (name, stack), count in self._counts.items():
            frames = filter(None, map(parse_frame, reversed(stack)))
            texts = [f"File {_short_path(f.file)}, line {f.line}, in {f.function}, {f.code}" for f in frames]
            calls.setdefault(name, []).append({"count": count, "stack": texts})
        return calls

    def _counting_wrapper(self, name: str, is_seeding: bool, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def counted(*args: Any, **kwargs: Any) -> Any:
            # A torch function mode, such as the recorder's, calls a method's wrapper again.
            if self._stacks is None or _is_drawing.get():
                return function(*args, **kwargs)
            self._counts[name, self._stacks.current(sys._getframe(1))] += 1
            if is_seeding:
                self.seeds[name] = plain_data(next(iter((*args, *kwargs.values())), None))
            token = _is_drawing.set(True)
            try:
                return function(*args, **kwargs)
            finally:
                _is_drawing.reset(token)

        # `seed_all` finds a generator's methods by this attribute.
        vars(counted)["__self__"] = getattr(function, "__self__", None)
        return counted


def _short_path(file: str) -> str:
    """Leave out the user's folders. A library's are kept, since they tell its frames from the script's."""
    library = re.search(r"(site|dist)-packages/.*", file)
    return library[0] if library else os.path.basename(file)
