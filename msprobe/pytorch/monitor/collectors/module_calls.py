"""Seeing the calls of chosen modules without putting anything on them.

Hooks on a module would be copied and pickled with it, and would turn off PyTorch's fast paths for evaluation.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from msprobe.pytorch.monitor.collectors.samples import StepSamples
from msprobe.pytorch.monitoring.wrappers import Function, Wrappers
from msprobe.pytorch.record import compiled


class ModuleCall(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


OnResult = Callable[[object], None]
OnCall = Callable[[ModuleCall], OnResult | None]  # runs before the call, and may return what is to get its result


class ModuleCalls:
    def __init__(self, samples: StepSamples) -> None:
        self._samples, self._wrappers = samples, Wrappers()
        self._listeners: dict[int, list[OnCall]] = defaultdict(list)  # by the id of a module that the caller keeps

    def listen(self, module: nn.Module, on_call: OnCall) -> None:
        self._wrappers.wrap(nn.Module, "__call__", self._call_wrapper)
        self._listeners[id(module)].append(on_call)

    def clear(self) -> None:
        """Drop the listeners. The wrapper stays, since each new one would make compiled code compile again."""
        self._listeners.clear()

    def remove(self) -> None:
        self.clear()
        self._wrappers.remove()

    def _call_wrapper(self, call: Function) -> Function:
        begin, end = self._samples.guarded(self._begin), self._samples.guarded(_end)

        @compiled.never_compiled
        def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if compiled.is_tracing() or id(module) not in self._listeners or compiled.is_running():
                return call(module, *args, **kwargs)
            waiting: list[OnResult] = []
            begin(ModuleCall(module, args, kwargs), waiting)
            result = call(module, *args, **kwargs)
            end(waiting, result)
            return result

        return call_module

    def _begin(self, call: ModuleCall, waiting: list[OnResult]) -> None:
        waiting += filter(None, (on_call(call) for on_call in self._listeners[id(call.module)]))


def _end(waiting: list[OnResult], result: object) -> None:
    for on_result in waiting:
        on_result(result)
