"""Recording module calls, through PyTorch's global forward hooks.

Hooks on the modules themselves would travel into copies and checkpoints of the model, and would turn off the fused
inference path of `nn.TransformerEncoderLayer`.
"""

import inspect
import itertools
import sys
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from msprobe.capture.layout import Pass
from msprobe.capture.selection import CallId
from msprobe.capture.step import PendingRecord
from msprobe.pytorch.isolation.isolator import IsolatedCall, Isolator
from msprobe.pytorch.record import compiled
from msprobe.pytorch.record.api_calls import ApiCalls
from msprobe.pytorch.record.forward import Forward, differentiable_inputs
from msprobe.pytorch.record.layout.facts import LayoutFacts
from msprobe.pytorch.record.module_spans import Span
from msprobe.pytorch.record.named_model import NamedModel
from msprobe.pytorch.record.observer import Observer, is_in_backward
from msprobe.pytorch.record.parameter_gradients import ParameterGradients
from msprobe.pytorch.record.sources import Sources
from msprobe.pytorch.record.storages import local_part, version_of

_Arguments = tuple[Any, ...] | None
_MAY_FUSE = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_GLOBAL_HOOKS: tuple[dict[Any, Any], ...] = (
    nn.modules.module._global_forward_pre_hooks,
    nn.modules.module._global_forward_hooks,
    nn.modules.module._global_forward_hooks_always_called,
)


class _Running(NamedTuple):
    module: nn.Module
    forward: Forward | None  # as a module
    whole: Forward | None  # as one API call, where the calls inside cannot be seen
    enclosing: CallId | None
    has_left_mode: bool
    earlier_error: BaseException | None
    buffers: dict[str, object]
    span: Span | None
    is_compiled: bool
    begun_pass: tuple[Pass, PendingRecord] | None
    isolated: IsolatedCall | None


class _Stack(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Running] = []
        self.has_mode = False


class ModuleCalls:
    def __init__(
        self, observer: Observer, api_calls: ApiCalls | None, facts: LayoutFacts, isolator: Isolator | None
    ) -> None:
        self._observer, self._api_calls, self._facts, self._isolator = observer, api_calls, facts, isolator
        self._gradients = defaultdict[str, ParameterGradients](lambda: ParameterGradients(observer))  # by operator
        self._operators: dict[int, tuple[nn.Module, str]] = {}  # by id, since modules may define `==`
        self._if_compiled: dict[int, tuple[nn.Module, str]] = {}
        self._roots: dict[int, NamedModel] = {}
        self._token_range: range | None = None
        self._tokens = 0
        self._stack = _Stack()
        self._hook_key: int | None = None

    def attach(self, models: Sequence[NamedModel], token_range: range | None) -> None:
        self._roots = {id(model.called): model for model in models}
        self._token_range, self._tokens = token_range, 0
        self._observer.in_token_range = token_range is None
        self._stack.calls, self._stack.has_mode = [], True
        self._observer.position.module = None
        for gradients in self._gradients.values():  # a backward pass may come after a later start() than its forward
            gradients.hook()
        if self._hook_key is None:
            # Compiled code guards on the hooks' keys. With PyTorch's own, which are never used again, each step would
            # be compiled anew, until Dynamo gives up and runs the model eagerly.
            self._hook_key = next(key for key in itertools.count(-1, -1) if key not in _GLOBAL_HOOKS[0])
            for table, entry in zip(_GLOBAL_HOOKS, (self._before, self._after, True), strict=True):
                table[self._hook_key] = entry

    def detach(self) -> None:
        for table in _GLOBAL_HOOKS:
            table.pop(self._hook_key, None)
        for gradients in self._gradients.values():
            gradients.unhook()
        self._hook_key, self._operators, self._if_compiled, self._roots = None, {}, {}, {}

    def include(self, module: nn.Module, path: str, class_name: str | None = None) -> None:
        """Record the module's calls, under the name that they have if nothing is compiled."""
        if not compiled.is_path_of_wrapped(path):
            self._operators.setdefault(id(compiled.unwrapped(module)), (module, _operator(module, path, class_name)))

    def include_if_compiled(self, module: nn.Module, path: str) -> None:
        self._if_compiled[id(compiled.unwrapped(module))] = module, _operator(module, path)

    @compiled.never_compiled
    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> _Arguments:
        """Begin the module's record. Return the arguments that it gets in place of its own, if it is isolated."""
        if compiled.is_tracing():
            return None
        observer = self._observer
        if self._token_range is not None and id(module) in self._roots and not observer.is_paused:
            observer.in_token_range = self._tokens in self._token_range
            self._tokens += 1
        if not observer.is_on:
            return None
        own_runners = int(module.__dict__.get("_compiled_call_impl") is not None)
        if compiled.is_running(own_runners):
            observer.step.omit(compiled.OMISSION)
            return None
        if own_runners:
            return compiled.outside_dynamo(self._enter, module, args, sys._getframe(1))
        return self._enter(module, args, sys._getframe(1))

    def _enter(self, module: nn.Module, args: tuple[Any, ...], caller: FrameType) -> _Arguments:
        observer = self._observer
        if self._api_calls and not (self._stack.has_mode or is_in_backward()):
            observer.step.omit("the API calls of threads that have not called start() are not recorded")
        return observer.run(self._begin, module, args, caller)

    def _begin(self, module: nn.Module, args: tuple[Any, ...], caller: FrameType) -> _Arguments:
        observer, position = self._observer, self._observer.position
        prefix, key = self._opaque_prefix(module), id(compiled.unwrapped(module))
        is_compiled, known = prefix == "Compiled", self._operators.get(key)
        has_span = self._api_calls is not None and not (known or position.hidden)
        if not (known or prefix or has_span or id(module) in self._roots):
            return None
        kwargs = caller.f_locals.get("kwargs", {})  # a global hook is not given them
        begun_pass = self._begin_pass(module, args, kwargs, caller) if id(module) in self._roots else None
        enclosing, forward, whole, span, has_left_mode = position.module, None, None, None, False
        if has_span:
            around = next((running.span for running in reversed(self._stack.calls) if running.span), None)
            span = Span.begin(observer, compiled.class_name(module), around, (args, kwargs))
        buffers: dict[str, object] = {}
        isolated = None
        if known := known or (self._if_compiled.get(key) if is_compiled else None):
            inner = compiled.unwrapped(module)
            if self._isolator and (isolated := self._isolator.begin(inner, known[1], args, kwargs)):
                args = isolated.args
            inputs = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
            if span:  # a twin that is made of API calls has its gradients in their order
                inputs = differentiable_inputs("", args, kwargs)
            names = _argument_names(getattr(inner.forward, "__func__", None))[: len(args)]
            forward = Forward.begin(observer, known[1], args, kwargs, caller, inputs, names)
            if isolated and forward.record:
                forward.record.data |= isolated.marks
            if inner._buffers:
                forward.describe_buffers(_without_none(inner._buffers))
                buffers = _buffer_states(inner, observer.sources)
            position.module = forward.call
        if prefix and not (is_compiled and forward):
            inputs = differentiable_inputs("", args, kwargs) + (list(module.parameters()) if is_compiled else [])
            whole = Forward.begin(observer, f"{prefix}.{compiled.class_name(module)}", args, kwargs, caller, inputs)
        if is_compiled and (begun := forward or whole) and begun.record:
            begun.record.data["is_compiled"] = True
        if prefix:
            position.hidden += 1
            has_left_mode = self._api_calls is not None and self._api_calls.leave()
        error = sys.exc_info()[1]
        isolated = isolated if isolated and isolated.is_isolated else None
        state = enclosing, has_left_mode, error, buffers, span, is_compiled, begun_pass, isolated
        self._stack.calls.append(_Running(module, forward, whole, *state))
        return args if isolated else None

    def _begin_pass(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], caller: FrameType
    ) -> tuple[Pass, PendingRecord] | None:
        if is_in_backward() or any(running.module is model for running in self._stack.calls):
            return None  # a recomputation, or a model that calls itself
        named = self._roots[id(model)]
        self._facts.add_callers(named.prefix, caller)
        begun = self._observer.step.begin_pass(named.prefix, named.class_name, args, kwargs)
        if begun and (names := _model_argument_names(model)[: len(args)]):
            begun[1].data["argument_names"] = names
        return begun

    def _opaque_prefix(self, module: nn.Module) -> str | None:
        """Return the prefix under which a module is recorded as one API call, if the calls inside cannot be seen."""
        if self._observer.position.hidden:
            return None
        if compiled.is_compiled(module):
            self._observer.step.omit(compiled.OMISSION)
            return "Compiled"
        return "Fused" if self._api_calls and isinstance(module, _MAY_FUSE) and _may_fuse(module) else None

    @compiled.never_compiled
    def _after(self, module: nn.Module, _args: tuple[Any, ...], result: Any) -> Any:
        """End the module's record. Return what its caller gets in place of its result, if it is isolated."""
        if compiled.is_tracing() or not self._stack.calls or self._stack.calls[-1].module is not module:
            return None
        if self._stack.calls[-1].is_compiled:
            return compiled.outside_dynamo(self._leave, result)
        return self._leave(result)

    def _leave(self, result: Any) -> Any:
        observer, running = self._observer, self._stack.calls.pop()
        observer.position.module = running.enclosing
        observer.position.hidden -= running.whole is not None or running.is_compiled
        if running.has_left_mode and self._api_calls and observer.step.is_on:
            self._api_calls.join()
        error = sys.exc_info()[1]
        return observer.run(self._end, running, result, None if error is running.earlier_error else error)

    def _end(self, running: _Running, result: Any, error: BaseException | None) -> Any:
        module = compiled.unwrapped(running.module)
        parameters = _all_parameters(module) if running.is_compiled else _without_none(module._parameters)
        for forward in filter(None, (running.whole, running.forward)):
            if running.isolated and forward is running.forward:
                forward = forward._replace(inputs=None)  # the isolated call watches its backward pass itself
            if error:
                forward.abort(error)
            elif forward is running.whole:
                forward.end(result, _all_parameters(module))
            elif module._buffers:
                changed = _changed_buffers(module, running.buffers, self._observer.sources)
                forward.end(result, parameters, changed_buffers=changed)
            else:
                forward.end(result, parameters)
        if running.begun_pass:
            self._observer.step.end_pass(*running.begun_pass, result, has_raised=error is not None)
        if running.span and not error:
            running.span.end(self._observer, result)
            if not (self._roots or self._stack.calls):
                running.span.name_parameters(self._observer, _all_parameters(module))
        if running.forward and running.forward.inputs and not error:
            trained = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
            if trained:
                self._gradients[running.forward.call.operator].watch(running.forward.call, trained)
        if running.isolated and running.forward and not error:
            return running.isolated.end(running.forward, result)
        return None


def _operator(module: nn.Module, path: str, class_name: str | None = None) -> str:
    return f"Module.{compiled.eager_path(path)}.{class_name or compiled.class_name(module)}"


def _all_parameters(module: nn.Module) -> dict[str, torch.Tensor]:
    return {compiled.eager_path(name): parameter for name, parameter in module.named_parameters()}


@lru_cache(maxsize=1024)
def _argument_names(forward: object) -> tuple[str, ...]:
    """Return the names of the positional parameters of the function behind a module's `forward` method."""
    code = getattr(inspect.unwrap(forward), "__code__", None) if inspect.isfunction(forward) else None
    return code.co_varnames[1 : code.co_argcount] if code else ()


def _model_argument_names(model: nn.Module) -> tuple[str, ...]:
    """Return the names of a model's positional parameters. A wrapper such as DDP takes those of its only child."""
    model = compiled.unwrapped(model)
    names, children = _argument_names(getattr(model.forward, "__func__", None)), list(model.children())
    return _model_argument_names(children[0]) if not names and len(children) == 1 else names


def _may_fuse(module: nn.Module) -> bool:
    """Say whether PyTorch may run it as one fused kernel, as it does only while no torch function mode is on."""
    attention = next((inner for inner in module.modules() if isinstance(inner, nn.MultiheadAttention)), None)
    if attention is None or attention.training or not attention.batch_first:
        return False
    return not (torch.is_grad_enabled() and attention.out_proj.weight.requires_grad)


def _without_none(tensors: Mapping[str, torch.Tensor | None]) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _buffer_states(module: nn.Module, sources: Sources) -> dict[str, object]:
    """Return for each buffer a value that changes when it is written or replaced."""
    return {
        name: (id(buffer), version_of(local_part(buffer)), sources.peek(buffer))
        for name, buffer in _without_none(module._buffers).items()
    }


def _changed_buffers(module: nn.Module, before: dict[str, object], sources: Sources) -> dict[str, torch.Tensor]:
    """Return the buffers that were written or replaced since `before`."""
    buffers, after = _without_none(module._buffers), _buffer_states(module, sources)
    changed = {name for name in after if after[name] != before.get(name)}
    # The kernels that update running statistics leave the version alone, and at level L0 no API call is seen.
    if isinstance(module, nn.modules.batchnorm._NormBase) and module.training and module.track_running_stats:
        unseen = {"running_mean", "running_var"}.intersection(buffers) - changed
        sources.end(buffers[name] for name in unseen)
        changed |= unseen
    return {name: buffer for name, buffer in buffers.items() if name in changed}
