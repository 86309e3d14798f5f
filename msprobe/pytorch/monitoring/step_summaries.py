"""Summarising what the hooks see in one step, channel by channel."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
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
from msprobe.dump.curves.part_format import NORM, SKETCH
from msprobe.pytorch.monitoring.arguments import name_arguments, tensors_in
from msprobe.pytorch.monitoring.autograd_graph import GraphReader
from msprobe.pytorch.monitoring.parameters import ModelParameters, WatchedParameter, gradient_scale
from msprobe.pytorch.monitoring.summaries import Row, Summaries, number_in
from msprobe.pytorch.record.bare_names import BareModule, unwrapped
from msprobe.pytorch.record.storages import local_part

log = logging.getLogger("msprobe")

_MAX_BATCH_TENSORS = 32  # in the whole run, since a batch's keys may differ from step to step
_MAX_CHANGES = 8  # of one channel's dtype, group or place. Each begins a new file
_LOSS = ChannelKey(Quantity.LOSS, "loss")


class StepSummary(NamedTuple):
    rows: dict[ChannelKey, Row]
    settings: dict[Setting, float]
    passes: int
    weights_after: list[NDArray[np.float64]]  # their sketches


class StepSummaries:
    def __init__(self, parameters: ModelParameters, optimizers: Mapping[Optimizer, int], watched: Collection[Quantity]):
        """`optimizers` has the place of each, by which their groups are counted."""
        self.channels: dict[ChannelKey, Channel] = {}  # all that were seen so far
        self.graph = GraphReader()
        self.omissions: list[str] = []
        self._parameters, self._optimizers, self._watched = parameters, optimizers, watched
        self._batch_names: set[str] = set()
        self._changes = Counter[ChannelKey]()
        self._group_counts: dict[int, int] = {}  # by place, also of optimizers that are gone
        # The keys of numbers that may lie on a device are settings, and optimizers for their gradients' scales.
        self._sums = Summaries[ChannelKey | Setting | Optimizer]()
        self._clear_step()

    def _clear_step(self) -> None:
        self._first_called: nn.Module | None = None
        self._passes = 0
        self._settings: dict[Setting, float] = {}
        self._is_readable: dict[ChannelKey, bool] = {}  # for the channels that this step has had
        self._before_update: dict[Optimizer, list[ChannelKey]] = {}  # what was added ahead of its latest update
        self._updating: set[Optimizer] = set()

    def model_called(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The batch is what the step's first model gets. Later ones, such as pipeline chunks, get its results."""
        if self._first_called is None:
            self._first_called = model
        if model is not self._first_called:
            return
        self._passes += 1
        if Quantity.BATCH not in self._watched:
            return
        for name, tensor in islice(tensors_in(name_arguments(unwrapped(model), args, kwargs)), _MAX_BATCH_TENSORS):
            if len(self._batch_names) < _MAX_BATCH_TENSORS:
                self._batch_names.add(name)
            if name in self._batch_names and tensor.grad_fn is None:  # or else it was computed from weights
                self._add(Channel(ChannelKey(Quantity.BATCH, name)), local_part(tensor))

    def module_returned(self, module: BareModule, output: object) -> None:
        floats = (tensor for _, tensor in tensors_in(output) if tensor.is_floating_point() or tensor.is_complex())
        if (tensor := next(floats, None)) is not None:
            self.graph.add_output(module.path, tensor)
            self._add(
                Channel(ChannelKey(Quantity.OUTPUT, module.path), class_name=module.class_name), local_part(tensor)
            )

    def backward_called(self, loss: torch.Tensor) -> None:
        self.graph.read(loss, self._parameters.modules.values())
        if loss.numel() == 1:  # anything else is the output of a pipeline stage
            self._add(Channel(_LOSS), local_part(loss).reshape(()), start=0)

    def before_update(self, optimizer: Optimizer) -> None:
        if optimizer in self._updating:  # its last attempt has raised
            for key in self._before_update[optimizer]:
                self._sums.discard(key)
        self._updating.add(optimizer)
        self._add_settings(optimizer)
        first_group = self._first_group(optimizer)
        added = self._before_update[optimizer] = []
        for each in self._parameters.of_optimizer(optimizer):
            if Quantity.UPDATE in self._watched:
                added.append(self._add_part(Quantity.WEIGHT, each, each.weight, first_group))
            if Quantity.GRADIENT in self._watched and each.gradient is not None:
                added.append(self._add_part(Quantity.GRADIENT, each, each.gradient, first_group))
        if (scale := gradient_scale(optimizer)) is not None:
            self._set_number(optimizer, scale)
        if count := self._parameters.count_foreign(optimizer):
            self.omit(
                f"{count} of the tensors that {type(optimizer).__name__} updates are no parameters of the model, "
                "so their gradients and updates are not watched"
            )

    def after_update(self, optimizer: Optimizer) -> None:
        self._updating.discard(optimizer)
        first_group = self._first_group(optimizer)
        for each in self._parameters.of_optimizer(optimizer):
            if Quantity.STATE in self._watched:
                for name, tensor in each.state.items():
                    self._add_part(Quantity.STATE, each, tensor, first_group, name)
            if Quantity.UPDATE in self._watched:  # `take` subtracts the earlier sketch, so no weights are copied
                self._add_part(Quantity.UPDATE, each, each.weight, first_group)

    def take(self, loss_scale: float) -> StepSummary:
        """Return the step, and begin the next. This waits for the device."""
        taken = self._sums.take()
        rows = {key: row for key, row in taken.items() if isinstance(key, ChannelKey)}
        settings = self._settings | {key: number_in(row) for key, row in taken.items() if isinstance(key, Setting)}
        with np.errstate(all="ignore"):  # a step that overflows has infinities
            for optimizer, keys in self._before_update.items():
                for key in keys if optimizer in taken else ():
                    if key.quantity is Quantity.GRADIENT and key in rows:
                        rows[key][NORM:] /= number_in(taken[optimizer])
            if _LOSS in rows:
                loss = np.divide(number_in(rows[_LOSS]), loss_scale)
                rows[_LOSS] = np.array([1, abs(loss), loss, *[0] * (BUCKETS - 1)])
            for key, row in rows.items():
                if not _is_float(self.channels[key].dtype):
                    row[SKETCH] %= INTEGER_MODULUS
            weights_after = _subtract_earlier_weights(rows)
        summary = StepSummary(rows, settings, self._passes, weights_after)
        self._clear_step()
        return summary

    def _add_settings(self, optimizer: Optimizer) -> None:
        for index, group in enumerate(optimizer.param_groups, self._first_group(optimizer)):
            for name, value in _numbers_in(group):
                if isinstance(value, torch.Tensor):
                    self._set_number(Setting(index, name), value)
                else:
                    self._settings[Setting(index, name)] = value

    def _set_number(self, key: Setting | Optimizer, number: torch.Tensor) -> None:
        self._sums.discard(key)
        self._sums.add_number(key, number)

    def _add_part(
        self, quantity: Quantity, parameter: WatchedParameter, tensor: torch.Tensor, first_group: int, state: str = ""
    ) -> ChannelKey:
        key, group = ChannelKey(quantity, parameter.name, state), first_group + parameter.group
        channel = Channel(key, "", parameter.class_name, parameter.shape, group, parameter.start)
        self._add(channel, tensor, parameter.start or 0)
        return key

    def _add(self, channel: Channel, tensor: torch.Tensor, start: int | None = None) -> None:
        """Add a tensor to its channel. One that cannot be read leaves the channel empty for this step."""
        key = channel.key
        if self._is_readable.get(key) is False:
            return
        try:
            self._sums.add(key, tensor, start)
            if key not in self._is_readable:
                self._describe(channel, tensor)
            self._is_readable[key] = True
        except Exception as error:  # a tensor subclass can raise anything
            self._sums.discard(key)
            self._is_readable[key] = False
            self.omit(
                f"the {key.quantity.value} of {key.name!r} is left out where reading it raises {type(error).__name__}"
            )

    def _describe(self, channel: Channel, tensor: torch.Tensor) -> None:
        """List a channel, or bring it up to date, from its first tensor in a step."""
        known = self.channels.get(channel.key)
        if channel.group is None:  # it is no parameter's, and its shape may vary
            channel = channel._replace(shape=known.shape if known else () if tensor.is_nested else tuple(tensor.shape))
        channel = channel._replace(dtype=str(tensor.dtype).removeprefix("torch."))
        if channel != known and self._changes[channel.key] <= _MAX_CHANGES:
            self.channels[channel.key] = channel
            self._changes[channel.key] += 1

    def omit(self, omission: str) -> None:
        if omission not in self.omissions:
            self.omissions.append(omission)
            log.warning("%s", omission)

    def _first_group(self, optimizer: Optimizer) -> int:
        self._group_counts |= {place: len(each.param_groups) for each, place in self._optimizers.items()}
        return sum(count for place, count in self._group_counts.items() if place < self._optimizers[optimizer])


def _subtract_earlier_weights(rows: dict[ChannelKey, Row]) -> list[NDArray[np.float64]]:
    """Turn the rows of the weights after the update into those of the update, and return their former sketches."""
    weights_after = []
    for key in [key for key in rows if key.quantity is Quantity.UPDATE]:
        if (before := rows.get(key._replace(quantity=Quantity.WEIGHT))) is None:
            del rows[key]
            continue
        weights_after.append(rows[key][SKETCH].copy())
        rows[key][SKETCH] -= before[SKETCH]
        rows[key][NORM] = np.linalg.norm(rows[key][SKETCH])
    return weights_after


def _numbers_in(group: dict[str, Any]) -> Iterator[tuple[str, float | torch.Tensor]]:
    for name, value in group.items():
        if isinstance(value, list | tuple) and name != "params":
            yield from _numbers_in({f"{name}.{index}": item for index, item in enumerate(value[:4])})
        elif isinstance(value, Real):
            yield str(name), float(value)
        elif isinstance(value, torch.Tensor) and value.numel() == 1:
            yield str(name), value


def _is_float(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype
