"""Recording module calls, through PyTorch's global forward hooks.

Hooks on the modules themselves would travel into copies and checkpoints of the model, and would turn off the fused
inference path of `nn.TransformerEncoderLayer`.
"""

import inspect
import sys
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from msprobe.capture.selection import CallId
from msprobe.pytorch.record import compiled
from msprobe.pytorch.record.api_calls import ApiCalls
from msprobe.pytorch.record.forward import Forward, differentiable_inputs
from msprobe.pytorch.record.observer import Observer, is_in_backward
from msprobe.pytorch.record.parameter_gradients import ParameterGradients
from msprobe.pytorch.record.sources import Sources, version_of
from msprobe.pytorch.record.tensors import local_part

_MAY_FUSE = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


class _Running(NamedTuple):
    module: nn.Module
    forward: Forward | None  # as a module
    whole: Forward | None  # as one API call, where the calls inside cannot be seen
    enclosing: CallId | None
    has_left_mode: bool
    earlier_error: BaseException | None
    buffers: dict[str, object]


class _Stack(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Running] = []
        self.has_mode = False


class ModuleCalls:
    def __init__(self, observer: Observer, api_calls: ApiCalls | None) -> None:
        self._observer, self._api_calls = observer, api_calls
        self._gradients = defaultdict[str, ParameterGradients](lambda: ParameterGradients(observer))  # by operator
        self._operators: dict[int, tuple[nn.Module, str]] = {}  # by id, since modules may define `==`
        self._roots: Sequence[nn.Module] = ()
        self._token_range: range | None = None
        self._tokens = 0
        self._stack = _Stack()
        self._handles: list[Any] = []

    def attach(self, roots: Sequence[nn.Module], token_range: range | None) -> None:
        self._roots, self._token_range, self._tokens = roots, token_range, 0
        self._observer.in_token_range = token_range is None
        self._stack.calls, self._stack.has_mode = [], True
        self._observer.position.module = None
        for gradients in self._gradients.values():  # a backward pass may come after a later start() than its forward
            gradients.hook()
        if not self._handles:
            self._handles = [
                nn.modules.module.register_module_forward_pre_hook(self._before),
                nn.modules.module.register_module_forward_hook(self._after, always_call=True),
            ]

    def detach(self) -> None:
        for handle in self._handles:
            handle.remove()
        for gradients in self._gradients.values():
            gradients.unhook()
        self._handles, self._operators, self._roots = [], {}, ()

    def include(self, module: nn.Module, path: str, class_name: str | None = None) -> None:
        self._operators.setdefault(id(module), (module, f"Module.{path}.{class_name or type(module).__name__}"))

    @compiled.never_compiled
    def _before(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if compiled.is_tracing():
            return
        observer = self._observer
        if self._token_range is not None and any(module is root for root in self._roots):
            observer.in_token_range = self._tokens in self._token_range
            self._tokens += 1
        if not observer.is_on:
            return
        if compiled.is_running():
            observer.step.omit(compiled.OMISSION)
            return
        if self._api_calls and not (self._stack.has_mode or is_in_backward()):
            observer.step.omit("the API calls of threads that have not called start() are not recorded")
        observer.run(self._begin, module, args, sys._getframe(1))

    def _begin(self, module: nn.Module, args: tuple[Any, ...], caller: FrameType) -> None:
        observer, position = self._observer, self._observer.position
        known, prefix = self._operators.get(id(module)), self._opaque_prefix(module)
        if not (known or prefix):
            return
        kwargs = caller.f_locals.get("kwargs", {})  # a global hook is not given them
        enclosing, forward, whole, has_left_mode = position.module, None, None, False
        buffers: dict[str, object] = {}
        if known:
            inputs = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
            names = _argument_names(getattr(module.forward, "__func__", None))[: len(args)]
            forward = Forward.begin(observer, known[1], args, kwargs, caller, inputs, names)
            if module._buffers:
                forward.describe_buffers(_without_none(module._buffers))
                buffers = _buffer_states(module, observer.sources)
            position.module = forward.call
        if prefix:
            operator = f"{prefix}.{type(getattr(module, '_orig_mod', module)).__name__}"
            whole = Forward.begin(observer, operator, args, kwargs, caller, differentiable_inputs("", args, kwargs))
            position.hidden += 1
            has_left_mode = self._api_calls is not None and self._api_calls.leave()
        self._stack.calls.append(_Running(module, forward, whole, enclosing, has_left_mode, sys.exc_info()[1], buffers))

    def _opaque_prefix(self, module: nn.Module) -> str | None:
        """Return the prefix under which a module is recorded as one API call, if the calls inside cannot be seen."""
        if self._observer.position.hidden:
            return None
        if compiled.is_compiled(module):
            self._observer.step.omit(compiled.OMISSION)
            return "Compiled"
        return "Fused" if self._api_calls and isinstance(module, _MAY_FUSE) and _may_fuse(module) else None

    @compiled.never_compiled
    def _after(self, module: nn.Module, _args: tuple[Any, ...], result: Any) -> None:
        if compiled.is_tracing() or not self._stack.calls or self._stack.calls[-1].module is not module:
            return
        observer, running = self._observer, self._stack.calls.pop()
        observer.position.module = running.enclosing
        observer.position.hidden -= running.whole is not None
        if running.has_left_mode and self._api_calls and observer.step.is_on:
            self._api_calls.join()
        error = sys.exc_info()[1]
        observer.run(self._end, running, result, None if error is running.earlier_error else error)

    def _end(self, running: _Running, result: Any, error: BaseException | None) -> None:
        parameters = _without_none(running.module._parameters)
        for forward in filter(None, (running.whole, running.forward)):
            if error:
                forward.abort(error)
            elif forward is running.whole:
                forward.end(result, dict(running.module.named_parameters()))
            elif running.module._buffers:
                changed = _changed_buffers(running.module, running.buffers, self._observer.sources)
                forward.end(result, parameters, changed_buffers=changed)
            else:
                forward.end(result, parameters)
        if running.forward and running.forward.inputs and not error:
            trained = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
            if trained:
                self._gradients[running.forward.call.operator].watch(running.forward.call, trained)


@lru_cache(maxsize=1024)
def _argument_names(forward: object) -> tuple[str, ...]:
    """Return the names of the positional parameters of the function behind a module's `forward` method."""
    code = getattr(inspect.unwrap(forward), "__code__", None) if inspect.isfunction(forward) else None
    return code.co_varnames[1 : code.co_argcount] if code else ()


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
