"""Recording API calls, through a torch function mode."""

import sys
from collections.abc import Callable, Sequence
from itertools import compress
from types import FrameType
from typing import Any, NamedTuple

import torch

from msprobe.capture.stacks import frame_text
from msprobe.dump.model import OPTIMIZER_OMISSION, UNINITIALIZED
from msprobe.operators.risk import Risk
from msprobe.pytorch.record import api_names, compiled
from msprobe.pytorch.record.api_names import Api, Handling
from msprobe.pytorch.record.as_typed import NEGATION, Arguments, find_caller, typed_arguments, typed_operator
from msprobe.pytorch.record.collectives import Collectives, sent_arguments
from msprobe.pytorch.record.forward import Forward, differentiable_inputs
from msprobe.pytorch.record.function_mode import QuietMode
from msprobe.pytorch.record.gradients import Node, next_node_number, watch_node
from msprobe.pytorch.record.observer import Observer, is_in_backward
from msprobe.pytorch.record.storages import address_of, version_of
from msprobe.pytorch.record.values import tensors_in
from msprobe.pytorch.record.writes import Write, effects_of, with_written

_UNSEEN: Any = object()
# They make placeholders, the first gradient, and seeds for workers, none of which is the model's work.
_NOT_THE_MODEL = ("torch.autograd", "torch.utils.checkpoint", "torch.utils.data.dataloader", "torch.utils.data.sampler")
_MAY_NOT_BLOCK = frozenset({"copy_", "to", "type", "_to_copy"})


class _Begun(NamedTuple):
    forward: Forward
    writes: Sequence[Write]
    versions: Sequence[tuple[torch.Tensor, int]]  # of a custom operator's arguments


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
        if (is_in_backward() or (api.is_added and api.is_custom)) and _is_inside_a_kernel():
            return func(*args, **kwargs)
        if api.handling is Handling.LOOK_INSIDE:
            if api.name != "__rdiv__":
                self._observer.run(_watch_custom_functions, self._observer, args[0])
            return self.run_inside(func, types, args, kwargs)
        if api.handling in (Handling.RECORD, Handling.COLLECTIVE):
            return self._record(api, func, (args, kwargs), find_caller(), is_typed=False)
        first_node = next_node_number()
        result = func(*args, **kwargs)
        self._observer.run(self._after_call, api, func, (args, kwargs), result, first_node)
        return result

    def wanted(self, function: Any) -> Api | None:
        """Return how a function is named and handled, or None if it needs nothing at this risk level."""
        api = api_names.identify(function, self._namespaces)
        return api and api_names.at_risk_level(api, self._risk)

    @compiled.never_compiled
    def call_wrapped(self, api: Api, function: Callable[..., Any], arguments: Arguments) -> Any:
        """Run and record a function that no mode sees, and that has therefore been wrapped."""
        if self._observer.position.hidden or not self._observer.is_on or compiled.is_running():
            return function(*arguments[0], **arguments[1])
        return self._record(api, function, arguments, sys._getframe(2), is_typed=True)

    def _record(self, api: Api, function: Any, arguments: Arguments, caller: FrameType, is_typed: bool) -> Any:
        observer, (args, kwargs) = self._observer, arguments
        begun = observer.run(self._begin, api, function, arguments, caller, is_typed)
        forward = begun and begun.forward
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
            observer.run(self.collectives.end_or_await, api, forward, typed, result)
        elif begun:
            if api.name in _MAY_NOT_BLOCK:
                observer.run(_await_copy_to_host, arguments, result)
            observer.run(self._end, begun, result, not is_typed)
        return result

    def _begin(self, api: Api, function: Any, arguments: Arguments, caller: FrameType, is_typed: bool) -> _Begun | None:
        operator = f"{api.prefix}.{api.name}" if is_typed else typed_operator(api, arguments[0], caller)
        if operator == NEGATION and self._risk is not Risk.ALL:
            return None
        if api.is_added and _module_of(caller) in _NOT_THE_MODEL:
            return None
        args, kwargs = arguments if is_typed else typed_arguments(api, function, arguments, caller)
        if api.handling is Handling.COLLECTIVE:
            sent = sent_arguments(api, args, kwargs)
            return _Begun(Forward.begin(self._observer, operator, *sent, caller, None), (), ())
        inputs = differentiable_inputs(operator, *arguments) if torch.is_grad_enabled() else None
        writes, only_filled, names = effects_of(api, function, *arguments)
        versions = [(tensor, version_of(tensor)) for tensor in tensors_in(arguments)] if api.is_custom else ()
        if api.prefix == api_names.TRITON:
            sources = self._observer.sources
            is_empty = [isinstance(value, torch.Tensor) and sources.peek(value) == UNINITIALIZED for value in args]
            only_filled = list(compress(range(len(args)), is_empty))
        if only_filled:
            args = tuple(None if index in only_filled else value for index, value in enumerate(args))
            kwargs = {key: None if key in only_filled else value for key, value in kwargs.items()}
        return _Begun(Forward.begin(self._observer, operator, args, kwargs, caller, inputs, names), writes, versions)

    def _end(self, begun: _Begun, result: Any, has_schema: bool) -> None:
        forward, writes, versions = begun
        if versions:  # a custom operator may also write what it was not given, such as a cache
            self._observer.summaries.forget_all()
        for tensor, version in versions:  # a custom operator may write an argument without saying so
            # A kernel outside PyTorch leaves the version alone. It is given memory from `empty` to fill.
            is_filled = not has_schema and self._observer.sources.peek(tensor) == UNINITIALIZED
            is_written = is_filled or version_of(tensor) != version
            if is_written and not any(tensor is write.tensor for write in writes):
                writes = [*writes, Write(tensor)]
        forward.end(with_written(result, writes) if writes else result, writes=writes)

    def _after_call(self, api: Api, function: Any, arguments: Arguments, result: Any, first_node: int) -> None:
        """Record a call whose inputs were not recorded before it ran, or update the sources of what it wrote."""
        sources = self._observer.sources
        if api.handling is Handling.RECORD_IF_NEW:
            self._record_if_new(api, function, arguments, result, first_node)
        elif api.handling is Handling.ALLOCATE:
            sources.write(result, UNINITIALIZED)
        else:
            sources.end(write.tensor for write in effects_of(api, function, *arguments).writes)
        if api.handling is Handling.MULTI_TENSOR and _module_of(find_caller()).startswith("torch.optim."):
            self._observer.step.omit(OPTIMIZER_OMISSION)

    def _record_if_new(self, api: Api, function: Any, arguments: Arguments, result: Any, first_node: int) -> None:
        observer, operator = self._observer, f"{api.prefix}.{api.name}"
        if _has_new_memory(result, arguments) and not _is_from_outside(api, arguments):
            if api.name in _MAY_NOT_BLOCK:
                _await_copy_to_host(arguments, result)
            caller = find_caller()
            args, kwargs = typed_arguments(api, function, arguments, caller)
            inputs = differentiable_inputs(operator, *arguments) if torch.is_grad_enabled() else None
            forward = Forward.begin(observer, operator, args, kwargs, caller, inputs)
            if forward.inputs:
                forward.inputs.first_node = first_node
            forward.end(result)
            return
        observer.step.identify(operator)  # another run may have to copy here, and later numbers are to agree
        if api.name.endswith("_") and not api.name.endswith("__"):
            observer.sources.keep(result)


def _await_copy_to_host(arguments: Arguments, result: Any) -> None:
    """Wait for a copy from a device, which with `non_blocking` returns before its data has arrived."""
    if isinstance(result, torch.Tensor) and result.is_cpu:
        for device in {tensor.device for tensor in tensors_in(arguments) if not (tensor.is_cpu or tensor.is_meta)}:
            torch.empty(1, device=device).cpu()  # on any backend, this waits for the current stream alone


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _has_new_memory(result: Any, arguments: Arguments) -> bool:
    args, kwargs = arguments
    if args and result is args[0]:
        return False
    if isinstance(result, torch.Tensor) and args and isinstance(args[0], torch.Tensor):
        address = address_of(result)
        if address is not None and address == address_of(args[0]):
            return False
    given = {address_of(tensor) for tensor in tensors_in([args, kwargs])} - {None}
    return any(address_of(tensor) not in given for tensor in tensors_in(result))


def _is_from_outside(api: Api, arguments: Arguments) -> bool:
    """Say whether this is `torch.tensor` of a list or an array. A record of it would have a row for each element."""
    if api.name not in api_names.FROM_DATA:
        return False
    data = [*arguments[0], *arguments[1].values()][1 if api.prefix == "Tensor" else 0]
    return not isinstance(data, torch.Tensor | int | float)


def _is_inside_a_kernel() -> bool:
    """Say whether `__torch_dispatch__` is on the stack. The Python code that it runs is part of one operator."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != "__torch_dispatch__":
        frame = frame.f_back
    return frame is not None


def _watch_custom_functions(observer: Observer, roots: Any) -> None:
    """Hook each `torch.autograd.Function` below the `roots` of a coming backward pass. No hook sees its `apply`."""
    if not observer.step.wants_backward:
        return
    unvisited: list[Node] = [tensor.grad_fn for tensor in tensors_in(roots) if tensor.grad_fn]
    seen = set(unvisited)
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                unvisited.append(node)
    customs = [node for node in seen if isinstance(node, torch.autograd.function.BackwardCFunction)]
    for node in sorted(customs, key=lambda node: node._sequence_nr()):
        function = node._forward_cls  # type: ignore[attr-defined]
        if function.__name__ == "CompiledFunction":
            observer.step.omit(compiled.OMISSION)
        # PyTorch's own compute nothing of the model: checkpoints, module hooks, FSDP.
        if not function.__module__.startswith("torch.") and "msprobe" not in node.metadata:
            node.metadata["msprobe"] = True
            code = getattr(function.backward, "__code__", None)
            stack = (frame_text(code, code.co_firstlineno),) if code else ()
            watch_node(observer, observer.step.identify(f"Function.{function.__name__}"), node, stack)
