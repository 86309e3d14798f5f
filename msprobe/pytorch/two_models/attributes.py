"""Saving and restoring what a model holds in its attributes, beside the values of tensors."""

import operator
import random
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

_CONTAINERS = (dict, list, set, deque, tuple)


def held_by(model: nn.Module) -> Iterator[Any]:
    """Yield each module's `vars`, and all that lies in the containers there, at any depth."""
    waiting: list[Any] = [vars(module) for module in model.modules()]
    seen: set[int] = set()
    while waiting:
        value = waiting.pop()
        if id(value) not in seen:
            seen.add(id(value))
            yield value
            if isinstance(value, _CONTAINERS):
                waiting += value.values() if isinstance(value, dict) else value


def save(value: Any) -> Callable[[], object] | None:
    """Return a function that puts a container or a generator back as it is now, or None for any other value."""
    if isinstance(value, dict | list | set | deque):
        return partial(_refill, value, _content(value))
    if isinstance(value, torch.Generator):
        return partial(value.set_state, value.get_state())
    if isinstance(value, np.random.RandomState):
        return partial(value.set_state, value.get_state(legacy=False))
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return partial(value.setstate, value.getstate())
    return None


def _content(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, content: list[Any]) -> None:
    now = _content(container)
    if len(now) == len(content) and all(map(operator.is_, now, content)):
        return  # it may be of a class that refuses writes
    container.clear()
    if isinstance(container, dict):
        count = len(content) // 2
        for key, value in zip(content[:count], content[count:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(content)
    else:
        container.extend(content)
