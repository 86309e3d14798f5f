"""One of the two models: its modules by name, and how it is run."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from msprobe.capture.stacks import Stacks, frame_text
from msprobe.core.errors import UserError
from msprobe.pytorch.record.values import tensors_in
from msprobe.pytorch.two_models.casts import Arguments, cast, copy_arguments, loses_whole_numbers, rounded
from msprobe.pytorch.two_models.kept_state import KeptState
from msprobe.pytorch.two_models.left_padding import LeftPadding
from msprobe.pytorch.two_models.nests import Tensors, argument_slots, is_plain, tensors_by_slot, with_tensors

# The attributes under which torch.compile, activation checkpointing and FSDP hold the module that they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class CallKey(NamedTuple):
    path: str  # under which the two sides' modules pair. It is empty for the model itself
    number: int


ROOT = CallKey("", 0)


class ModuleCall(NamedTuple):
    """A call of a module that is about to be made."""

    key: CallKey
    function: Callable[..., Any]
    args: dict[str, Any]  # by slot
    kwargs: dict[str, Any]

    def inputs(self) -> Tensors:
        named = self.args | {f"input.{name}": value for name, value in self.kwargs.items()}
        return dict(found for slot, value in named.items() for found in tensors_by_slot(slot, value))

    def run(self, new: Tensors, undoing: ExitStack | None = None) -> Any:
        """Make the call, with the tensors of `new` in place of its own. `undoing` is that of `with_tensors`."""
        args = [with_tensors(slot, value, new, undoing) for slot, value in self.args.items()]
        kwargs = {name: with_tensors(f"input.{name}", value, new, undoing) for name, value in self.kwargs.items()}
        return self.function(*args, **kwargs)


class Observer(Protocol):
    def around(self, call: ModuleCall) -> Any:
        """Make the call, and return its result."""


class Side:
    """A model, with what it takes to run it several times from one state."""

    def __init__(self, label: str, model: nn.Module, arguments: Arguments, wants_gradients: bool) -> None:
        if not isinstance(model, nn.Module):
            raise UserError(
                f"the {label} is a {type(model).__name__}, and no torch.nn.Module",
                remedy="pass the two models first, and wrap a plain function in a module",
            )
        while isinstance(model, _PARALLEL):  # its forward and backward would wait for the other ranks
            model = model.module
        self.label, self.model, self.wants_gradients, self._arguments = label, model, wants_gradients, arguments
        tensors = [*model.parameters(), *model.buffers()]
        if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in tensors):
            raise UserError(
                f"the {label} has weights without values: they are lazy, or on the meta device",
                remedy="load its weights, or run it once, before the comparison",
            )
        self._device = tensors[0].device if tensors else None
        self.dtype = _main_dtype(list(model.parameters())) or _main_dtype(tensors)
        self.shared_dtype = torch.float64  # the narrower of the two sides, to which both round the arguments
        self.keeps_whole_numbers = True
        self.devices = {tensor.device for tensor in tensors or tensors_in(arguments)}
        self.compiled = [name for name, module in model.named_modules() if _is_compiled(module)]
        self.state = KeptState(model, self.devices, can_be_watched=not self.compiled)
        self.modules = dict(_observable_modules("", model, set()))  # by path
        self.weight_names: dict[str, str] = {}  # the names of parameters and buffers, by their paths
        self.names: dict[str, str] = {}  # the modules' own names, by their paths
        self.rename(lambda name: name)
        self.padding = LeftPadding(model, arguments)
        self._stacks = Stacks()

    def rename(self, path_of: Callable[[str], str | None]) -> None:
        """Give each module and weight the path under which it pairs with the other side's, or None for no path."""
        modules = {self.names.get(path, path): module for path, module in self.modules.items()}
        self.names = {path: name for name in modules if name and (path := path_of(name))} | {"": ""}
        self.modules = {path: modules[name] for path, name in self.names.items()}
        self.weight_names = {path_of(_unwrapped(name)) or name: name for name in self._weights()}

    def weights(self) -> Tensors:
        """Return the parameters and buffers by their paths. A shared one is there under each of them."""
        named = self._weights()
        return {path: named[name] for path, name in self.weight_names.items() if name in named}

    def operator(self, path: str) -> str:
        module = self.modules[path]
        return ".".join(filter(None, ("Module", self.names[path], type(getattr(module, "_orig_mod", module)).__name__)))

    def has_children(self, path: str) -> bool:
        return any(True for _ in self.modules[path].children())

    def stack(self) -> tuple[str, ...]:
        return self._stacks.current(sys._getframe(1))

    def definition(self, path: str) -> tuple[str, ...]:
        """Return the first line of a module's `forward` as a frame, if it is written in Python."""
        module = self.modules[path]
        forward: Any = getattr(module, "_orig_mod", module).forward
        code = getattr(inspect.unwrap(forward), "__code__", None)
        if code is None:
            return ()
        lines = (frame_text(code, code.co_firstlineno + skipped) for skipped in range(16))  # it may have decorators
        return (next((line for line in lines if "\n def " in line), frame_text(code, code.co_firstlineno)),)

    def arguments(self) -> tuple[Arguments, list[torch.Tensor]]:
        """Return a copy of the arguments on the model's device and in its dtype, and the leaves of their gradients."""
        leaves, by_position = [], set(map(id, tensors_in(self._arguments[0])))

        def convert(tensor: torch.Tensor) -> torch.Tensor:
            dtype, values = tensor.dtype, tensor
            if tensor.is_floating_point() and not self._keeps(tensor):
                dtype = self.dtype or dtype
                values = rounded(tensor, self.shared_dtype) if is_plain(tensor) else tensor
            own = cast(values, self._device or tensor.device, dtype)
            if self.wants_gradients and own.is_floating_point() and (tensor.requires_grad or id(tensor) in by_position):
                leaves.append(own.requires_grad_())
                return own.clone()  # the model may work in place
            return own

        return copy_arguments(self._arguments, convert, self.model.modules()), leaves

    def has_uncast_arguments(self) -> bool:
        return any(map(self._keeps, tensors_in(self._arguments)))

    def _keeps(self, argument: torch.Tensor) -> bool:
        return self.keeps_whole_numbers and loses_whole_numbers(argument, self.shared_dtype)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Set whether gradients are on, and afterwards put back all that a run may have changed."""
        # An inference tensor does not count the writes into it.
        with torch.inference_mode(False), self.state.restoring(), torch.set_grad_enabled(self.wants_gradients):
            yield

    def call(self, arguments: Arguments, observer: Observer, keeps_activations: bool = False) -> Any:
        """Call the model, within `running`. Each call of a module is made by the observer.

        `keeps_activations` overrules activation checkpointing, whose second run the observer does not see.
        """
        counts: Counter[str] = Counter()
        is_over = False

        def intercept(path: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if path and torch._C._are_functorch_transforms_active():  # under `vmap`, a tensor has no values to read
                return function(*args, **kwargs)
            with saved_tensors_hooks(torch.Tensor.detach, lambda own: own) if keeps_activations else nullcontext():
                if is_over:
                    return function(*args, **kwargs)
                key = CallKey(path, counts[path])
                counts[path] += 1
                slots = argument_slots(self.modules[path], len(args))
                return observer.around(ModuleCall(key, function, dict(zip(slots, args, strict=True)), kwargs))

        # `Module.__call__` prefers this attribute. Unlike a hook it lies outside of the user's hooks, and it does not
        # turn off the fused path of `TransformerEncoderLayer`. `running` takes it away again.
        for path, module in self.modules.items():
            if path:
                inner = module._compiled_call_impl or module._call_impl
                vars(module)["_compiled_call_impl"] = partial(intercept, path, inner)
        try:
            return intercept("", self.model, *arguments[0], **arguments[1])
        finally:
            is_over = True

    def _weights(self) -> Mapping[str, torch.Tensor]:
        model = self.model
        return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])


def _observable_modules(name: str, module: nn.Module, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module once, but no wrapper's second name for it, and none that runs as part of compiled code."""
    if id(module) in seen:
        return
    seen.add(id(module))
    if name.rpartition(".")[2] not in _WRAPPED:
        yield _unwrapped(name), module
    if not (_is_compiled(module) or isinstance(module, torch.jit.ScriptModule)):
        for child, inner in module.named_children():
            yield from _observable_modules(f"{name}.{child}" if name else child, inner, seen)


def _is_compiled(module: nn.Module) -> bool:
    forward = vars(module).get("forward", vars(type(module)).get("forward"))
    is_wrapper = "_orig_mod" in dict(module.named_children())
    return is_wrapper or module._compiled_call_impl is not None or hasattr(forward, "_torchdynamo_orig_callable")


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def _main_dtype(tensors: list[Any]) -> torch.dtype | None:
    """Return the dtype of most float elements. 8-bit weights say nothing of the activations."""
    counts: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.element_size() > 1:
            counts[tensor.dtype] += tensor.numel()
    return counts.most_common(1)[0][0] if counts else None
