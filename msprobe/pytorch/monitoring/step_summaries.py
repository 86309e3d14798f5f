"""Summarising what the hooks see in one step, channel by channel."""

import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.optim import Optimizer

from msprobe.core.statistics.short_sketch import BUCKETS, INTEGER_MODULUS
from msprobe.dump.curves.model import Channel, ChannelKey, Quantity, Setting
from msprobe.pytorch.monitoring.parameters import ModelParameters, WatchedParameter, gradient_scale, local_part
from msprobe.pytorch.monitoring.pass_hooks import backward_node_names
from msprobe.pytorch.monitoring.summaries import SKETCH, SQUARES, Summaries
from msprobe.pytorch.record.bare_names import unwrapped

_MAX_BATCH_TENSORS = 32
_LOSS = ChannelKey(Quantity.LOSS, "loss")


class StepSummary(NamedTuple):
    rows: dict[ChannelKey, NDArray[np.float64]]  # elements, norm and sketch
    settings: dict[Setting, float]
    passes: int
    weights_after: list[NDArray[np.float64]]  # their sketches


class StepSummaries:
    def __init__(self, parameters: ModelParameters, optimizers: Sequence[Optimizer], watched: Collection[Quantity]):
        self.channels: dict[ChannelKey, Channel] = {}  # all that were seen so far
        self.backward_nodes: set[str] | None = None
        self._parameters, self._optimizers, self._watched = parameters, optimizers, watched
        self._sums = Summaries[ChannelKey]()
        self._settings: dict[Setting, float | torch.Tensor] = {}
        self._losses: list[torch.Tensor] = []
        self._gradient_scales: dict[ChannelKey, torch.Tensor] = {}
        self._passes = 0

    def model_called(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._passes += 1
        if Quantity.BATCH in self._watched:
            names = _argument_names(unwrapped(model), len(args))
            arguments = dict(zip(names, args, strict=True)) | kwargs
            for name, tensor in islice(_tensors_in(arguments, ""), _MAX_BATCH_TENSORS):
                self._add(ChannelKey(Quantity.BATCH, name), local_part(tensor), "")

    def module_returned(self, module: nn.Module, output: object) -> None:
        floats = (tensor for _, tensor in _tensors_in(output, "") if tensor.is_floating_point() or tensor.is_complex())
        if (tensor := next(floats, None)) is not None:
            bare = self._parameters.modules[id(unwrapped(module))]
            self._add(ChannelKey(Quantity.OUTPUT, bare.path), local_part(tensor), bare.class_name)

    def backward_called(self, loss: torch.Tensor) -> None:
        if self.backward_nodes is None:
            self.backward_nodes = backward_node_names(loss)
        if loss.numel() == 1:  # anything else is the output of a pipeline stage
            self.channels.setdefault(_LOSS, Channel(_LOSS, _dtype_name(loss)))
            self._losses.append(local_part(loss).detach().clone())

    def before_update(self, optimizer: Optimizer) -> None:
        first_group, scale = self._first_group(optimizer), gradient_scale(optimizer)
        for index, group in enumerate(optimizer.param_groups, first_group):
            self._settings |= {Setting(index, name): value for name, value in _numbers_in(group)}
        for parameter in self._parameters.of_optimizer(optimizer):
            if Quantity.UPDATE in self._watched:
                self._add_part(ChannelKey(Quantity.WEIGHT, parameter.name), parameter.weight, parameter, first_group)
            if Quantity.GRADIENT in self._watched and parameter.gradient is not None:
                key = ChannelKey(Quantity.GRADIENT, parameter.name)
                self._add_part(key, parameter.gradient, parameter, first_group)
                if scale is not None:
                    self._gradient_scales[key] = scale

    def after_update(self, optimizer: Optimizer) -> None:
        first_group = self._first_group(optimizer)
        for parameter in self._parameters.of_optimizer(optimizer):
            if Quantity.STATE in self._watched:
                for name, tensor in parameter.state.items():
                    self._add_part(ChannelKey(Quantity.STATE, parameter.name, name), tensor, parameter, first_group)
            if Quantity.UPDATE in self._watched:  # `take` subtracts the earlier sketch, so no weights are copied
                self._add_part(ChannelKey(Quantity.UPDATE, parameter.name), parameter.weight, parameter, first_group)

    def take(self, loss_scale: float) -> StepSummary:
        """Return the step, and begin the next. This waits for the device."""
        rows, weights_after = self._sums.take(), []
        for key, row in rows.items():
            row[SQUARES] **= 0.5
            if (
                key.quantity is Quantity.UPDATE
                and (before := rows.get(key._replace(quantity=Quantity.WEIGHT))) is not None
            ):
                weights_after.append(row[SKETCH].copy())
                row[SKETCH] -= before[SKETCH]
                row[SQUARES] = np.linalg.norm(row[SKETCH])
            elif key.quantity is Quantity.BATCH and not _is_float(self.channels[key].dtype):
                row[SKETCH] %= INTEGER_MODULUS
        scales = {id(scale): scale for scale in self._gradient_scales.values()}
        factors = {key: float(scale) for key, scale in scales.items()}
        for key, scale in self._gradient_scales.items():
            rows[key][SQUARES:] /= factors[id(scale)]
        if self._losses:
            loss = sum(map(float, self._losses)) / loss_scale
            rows[_LOSS] = np.array([1, abs(loss), loss, *[0] * (BUCKETS - 1)])
        summary = StepSummary(
            rows, {key: float(value) for key, value in self._settings.items()}, self._passes, weights_after
        )
        self._settings, self._losses, self._gradient_scales, self._passes = {}, [], {}, 0
        return summary

    def _add(self, key: ChannelKey, tensor: torch.Tensor, class_name: str) -> None:
        if key not in self.channels:
            shape = () if tensor.is_nested else tuple(tensor.shape)
            self.channels[key] = Channel(key, _dtype_name(tensor), class_name, shape)
        self._sums.add(key, tensor)

    def _add_part(self, key: ChannelKey, tensor: torch.Tensor, parameter: WatchedParameter, first_group: int) -> None:
        if key not in self.channels:
            place = parameter.shape, first_group + parameter.group, parameter.start
            self.channels[key] = Channel(key, _dtype_name(tensor), parameter.class_name, *place)
        self._sums.add(key, tensor, parameter.start or 0)

    def _first_group(self, optimizer: Optimizer) -> int:
        return sum(len(earlier.param_groups) for earlier in self._optimizers[: self._optimizers.index(optimizer)])


def _argument_names(model: nn.Module, count: int) -> list[str]:
    """Name positional arguments as `forward` does, so that a side which passes them by keyword has the same names."""
    declared = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in declared if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return [names[index] if index < len(names) else str(index) for index in range(count)]


def _tensors_in(value: object, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_in(item, f"{name}.{key}" if name else str(key))


def _numbers_in(group: dict[str, Any]) -> Iterator[tuple[str, float | torch.Tensor]]:
    for name, value in group.items():
        if isinstance(value, list | tuple) and name != "params":
            yield from _numbers_in({f"{name}.{index}": item for index, item in enumerate(value[:4])})
        elif isinstance(value, Real):
            yield name, float(value)
        elif isinstance(value, torch.Tensor) and value.numel() == 1:
            yield name, value.clone()  # a scheduler writes into it


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _is_float(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype
