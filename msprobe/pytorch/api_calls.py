"""Recording API calls, through a torch function mode."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from msprobe.capture.risk import Risk
from msprobe.pytorch import api_names, compiled
from msprobe.pytorch.api_names import Api, Handling
from msprobe.pytorch.collectives import Collectives
from msprobe.pytorch.custom_functions import watch_custom_functions
from msprobe.pytorch.forward import Forward, differentiable_inputs
from msprobe.pytorch.function_mode import QuietMode
from msprobe.pytorch.observer import Observer, is_in_backward
from msprobe.pytorch.spelling import Arguments, find_caller, typed_arguments, typed_operator

_UNSEEN: Any = object()


class ApiCalls(QuietMode):
    def __init__(self, observer: Observer, risk: Risk, namespaces: tuple[str, ...]) -> None:
        super().__init__()
        self.collectives = Collectives(observer)
        self._observer, self._risk, self._namespaces = observer, risk, namespaces
        self._apis: dict[Any, Api | None] = {}

    @compiled.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if compiled.is_tracing():
            return func(*args, **kwargs)
        api = self._apis.get(func, _UNSEEN)
        if api is _UNSEEN:
            api = self._apis[func] = self.wanted(func)
        if api is None or self._observer.position.hidden or not self._observer.is_on:
            return func(*args, **kwargs)
        if compiled.is_running():
            self._observer.step.omit(compiled.OMISSION)
            return func(*args, **kwargs)
        if is_in_backward() and _is_inside_a_kernel():
            return func(*args, **kwargs)
        if api.handling is Handling.MULTI_TENSOR:
            if find_caller().f_globals.get("__name__", "").startswith("torch.optim."):
                self._observer.step.omit("an optimizer's foreach or fused kernels are not recorded")
            return func(*args, **kwargs)
        if api.handling is Handling.LOOK_INSIDE:
            if api.name != "__rdiv__":
                self._observer.run(watch_custom_functions, self._observer, args[0])
            return self.run_inside(func, types, args, kwargs)
        return self._record(api, func, (args, kwargs), find_caller(), is_typed=False)

    def wanted(self, function: Any) -> Api | None:
        api = api_names.identify(function, self._namespaces)
        return api if api and api.risk >= self._risk else None

    @compiled.never_compiled
    def call_wrapped(self, api: Api, function: Callable[..., Any], arguments: Arguments) -> Any:
        """For a function that no mode sees, and so has been wrapped."""
        if self._observer.position.hidden or not self._observer.is_on or compiled.is_running():
            return function(*arguments[0], **arguments[1])
        return self._record(api, function, arguments, sys._getframe(2), is_typed=True)

    def _record(self, api: Api, function: Any, arguments: Arguments, caller: FrameType, is_typed: bool) -> Any:
        observer, (args, kwargs) = self._observer, arguments
        forward = observer.run(self._begin, api, function, arguments, caller, is_typed)
        observer.position.hidden += 1
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            if forward:
                observer.run(forward.abort, error)
            raise
        finally:
            observer.position.hidden -= 1
        if forward and api.handling is Handling.COLLECTIVE:
            typed = arguments if is_typed else typed_arguments(api, function, arguments, caller)
            observer.run(self.collectives.launched, forward, typed, result)
        elif forward:
            observer.run(forward.end, result)
        return result

    def _begin(
        self, api: Api, function: Any, arguments: Arguments, caller: FrameType, is_typed: bool
    ) -> Forward | None:
        operator = f"{api.prefix}.{api.name}" if is_typed else typed_operator(api, arguments[0], caller)
        if operator is None:
            return None
        args, kwargs = arguments if is_typed else typed_arguments(api, function, arguments, caller)
        if api.handling is Handling.COLLECTIVE:
            return Forward.begin(self._observer, operator, *self.collectives.sent(api, args, kwargs), caller, None)
        inputs = differentiable_inputs(operator, *arguments) if torch.is_grad_enabled() else None
        if "out" in kwargs:  # it holds leftovers
            kwargs = {**kwargs, "out": None}
        return Forward.begin(self._observer, operator, args, kwargs, caller, inputs)


def _is_inside_a_kernel() -> bool:
    """Dispatch modes and tensor subclasses run Python code for an autograd node's operators. It is part of the node."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != "__torch_dispatch__":
        frame = frame.f_back
    return frame is not None
