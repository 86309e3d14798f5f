"""The tensors that the calls of `torch.distributed` send and receive."""

import functools
import logging
import re
import traceback
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from msprobe.config.monitors.schema import CollectiveOptions
from msprobe.pytorch.monitor.collectors.samples import StepSamples
from msprobe.pytorch.monitor.sample import Owner, Sample
from msprobe.pytorch.monitoring.wrappers import Wrappers
from msprobe.pytorch.record import api_names
from msprobe.pytorch.record.collectives import coalescing_group, sent_arguments, works_in, written_arguments
from msprobe.pytorch.record.values import tensors_in

log = logging.getLogger("msprobe")
_WRAPPED = api_names.COLLECTIVES - {"isend", "irecv"}  # `P2POp` knows these two by their identity


class CollectiveWrappers:
    """Adds a `collective` sample for each tensor of each call, until `remove`. Inputs are named `NAME.input`."""

    def __init__(self, options: CollectiveOptions, samples: StepSamples) -> None:
        self._options, self._samples, self._wrappers = options, samples, Wrappers()
        self._in_flight: list[tuple[list[Any], str, list[torch.Tensor]]] = []  # works, name, results
        for name in filter(functools.partial(hasattr, dist), _WRAPPED):
            self._wrappers.wrap(dist, name, functools.partial(self._collective_wrapper, api_names.collective(name)))
        self._wrappers.wrap(dist.distributed_c10d.Work, "wait", self._waiting_wrapper)

    def remove(self) -> None:
        self._wrappers.remove()

    def _collective_wrapper(self, api: api_names.Api, function: Callable[..., Any]) -> Callable[..., Any]:
        before, after = self._samples.guarded(self._before), self._samples.guarded(self._after)

        @functools.wraps(function)
        def call_and_measure(*args: Any, **kwargs: Any) -> Any:
            if not (self._wrappers.are_on and self._is_at_chosen_line()):
                return function(*args, **kwargs)
            before(api, args, kwargs)
            returned = function(*args, **kwargs)
            after(api, args, kwargs, returned)
            return returned

        return call_and_measure

    def _waiting_wrapper(self, wait: Callable[..., Any]) -> Callable[..., Any]:
        after_wait = self._samples.guarded(self._after_wait)

        def wait_and_measure(work: Any, *args: Any, **kwargs: Any) -> Any:
            outcome = wait(work, *args, **kwargs)
            after_wait(work)
            return outcome

        return wait_and_measure

    def _is_at_chosen_line(self) -> bool:
        if not self._options.cc_codeline:
            return True
        lines = _call_lines()
        return any(re.search(pattern, line) for pattern in self._options.cc_codeline for line in lines)

    def _before(self, api: api_names.Api, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._options.cc_log_only:
            log.info("%s is called at %s", api.name, ", from ".join(_call_lines()))
        elif self._options.cc_pre_hook:
            self._add(f"{api.name}.input", _tensors_of(sent_arguments(api, args, kwargs)))

    def _after(self, api: api_names.Api, args: tuple[Any, ...], kwargs: dict[str, Any], returned: object) -> None:
        if self._options.cc_log_only or coalescing_group([*args, *kwargs.values()]):  # then it has only been queued
            return
        results = [write.tensor for write in written_arguments(api, (args, kwargs))] or _tensors_of((args, kwargs))
        if works := works_in(returned):
            self._in_flight.append((works, api.name, results))
        else:
            self._add(api.name, results)

    def _after_wait(self, work: object) -> None:
        for works, name, results in self._in_flight:
            works[:] = [other for other in works if other is not work]
            if not works:
                self._add(name, results)
        self._in_flight = [call for call in self._in_flight if call[0]]

    def _add(self, name: str, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            self._samples.add(Sample("collective", Owner(0, name)), tensor)


def _tensors_of(arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> list[torch.Tensor]:
    values = [*arguments[0], *arguments[1].values()]
    listed = [item for value in values if isinstance(value, list) for item in value]
    return [*tensors_in(values), *(item.tensor for item in listed if isinstance(item, dist.P2POp))]


def _call_lines() -> list[str]:
    """Return the callers, innermost first, in the form that `cc_codeline` matches: `train.py[23]`."""
    frames = reversed(traceback.extract_stack())
    return [f"{frame.filename}[{frame.lineno}]" for frame in frames if "/msprobe/pytorch/" not in frame.filename]
