"""A stand-in accelerator named `npu`, on PyTorch's PrivateUse1 backend. It is no NPU: its kernels are the CPU's.

What it shares with a real device is what the recorder has to cope with. Its memory cannot be read as the host's,
autograd runs it on a thread of its own, a kernel can refuse its arguments, and kernels can be captured into a graph.
It counts launches and live bytes. Call `install()` once in a process, before any backward pass.
It has no allocator, so `deepcopy` of its tensors crashes the process.
"""

import contextlib
import functools
import sys
import threading
import types
import weakref
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ONLY_ALLOCATE = ("empty", "empty_strided", "resize_", "set_")

launches = Counter()  # by kernel. Copies between host and device count as `to_host` and `to_device`
refusals = []  # functions of a kernel's name and tensors, which may raise
memory = types.SimpleNamespace(live=0, peak=0, to_host=0)  # in bytes
_libraries = []
_state = types.SimpleNamespace(capturing=None, streams=threading.local())


class Stream:
    """Kernels run at once. Only a copy to the host with `non_blocking` arrives when the host waits for its stream."""

    def __init__(self):
        self.waits, self.copies = 0, []

    def synchronize(self):
        _refuse_in_capture("a wait")
        self.waits += 1
        while self.copies:
            with _below_autograd():
                aten.copy_(*self.copies.pop(0))


_default_stream = Stream()


class Graph:
    """Replays the kernels that were launched between `capture_begin` and `capture_end`, on the same memory."""

    def capture_begin(self):
        self._kernels, _state.capturing = [], self

    def capture_end(self):
        _state.capturing = None

    def replay(self):
        launches["graph"] += 1
        with _below_autograd():
            for operator, args, kwargs, results in self._kernels:
                for kept, new in zip(results, _tensors(operator(*args, **kwargs)), strict=True):
                    if kept.data_ptr() != new.data_ptr():
                        kept.copy_(new)


@functools.cache
def install():
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    _setup_privateuseone_for_python_backend("npu", _backend_module())
    everything, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    autocast = torch.library.Library("_", "IMPL")
    everything.fallback(_launch, "PrivateUse1")
    autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    # PyTorch would take these apart, or hand them to operators that only a backend in C++ has.
    for name in ("copy_", "convolution", "convolution_backward", "native_layer_norm", "native_group_norm"):
        operator = getattr(aten, name).default
        own.impl(operator, functools.partial(_launch, operator), "PrivateUse1")
    for view in (aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default):
        own.impl(view, functools.partial(view.redispatch, _CPU_KEYS), "PrivateUse1")
    own.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    _libraries.extend([everything, own, autocast])  # a library that is collected takes its kernels with it


def _backend_module():
    npu = sys.modules["torch.npu"] = types.ModuleType("torch.npu")
    vars(npu).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_name=lambda *_: "stand-in",
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        set_device=lambda *_: None,
        set_compile_mode=lambda **_: None,
        device=lambda *_: contextlib.nullcontext(),
        manual_seed_all=lambda seed: None,  # it draws from the CPU's generator
        get_rng_state=lambda *_: torch.get_rng_state(),
        set_rng_state=lambda state, *_: torch.set_rng_state(state),
        synchronize=_synchronize,
        Stream=Stream,
        current_stream=_current_stream,
        stream=_on_stream,
        NPUGraph=Graph,
        graph=_capture,
        is_current_stream_capturing=lambda: _state.capturing is not None,
    )
    return npu


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    """PyTorch expects this fused kernel of every accelerator, and has none for the CPU."""
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    admit, keep, new, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _synchronize(*_):
    _refuse_in_capture("a wait")
    launches["synchronize"] += 1


def _current_stream(*_):
    return getattr(_state.streams, "current", _default_stream)


@contextlib.contextmanager
def _on_stream(stream):
    before, _state.streams.current = _current_stream(), stream
    try:
        yield
    finally:
        _state.streams.current = before


@contextlib.contextmanager
def _capture(graph):
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()


def _refuse_in_capture(what):
    if _state.capturing:
        raise RuntimeError(f"{what} is not permitted while a stream is capturing")


@contextlib.contextmanager
def _below_autograd():
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


def _launch(operator, *args, **kwargs):
    """Run the CPU's kernel on the host memory behind the arguments, and give its results device memory."""
    with _below_autograd():
        if operator is aten.copy_.default and args[0].is_cpu and any([*args[2:], *kwargs.values()]):
            _current_stream().copies.append((args[0].zero_(), _to_host({}, args[1]).clone()))
            return args[0]
        name = _count(operator, args, kwargs)
        twins = {}  # by the id of each host tensor: itself, and the tensor that the caller gave
        host_args, host_kwargs = tree_map(functools.partial(_to_host, twins), (_as_tensors(operator, args), kwargs))
        is_captured = _state.capturing and name not in _ONLY_ALLOCATE
        # A captured kernel does not run. It is run here for its results' shapes, and its work is then undone.
        before = [(host, host.untyped_storage().clone()) for host, _ in twins.values()] if is_captured else []
        result = operator(*host_args, **host_kwargs)
        if is_captured:
            _keep_for_replay(operator, host_args, host_kwargs, result, before)
        for host, given in twins.values():
            if given is not host and (given.shape, given.stride()) != (host.shape, host.stride()):  # as by `out=`
                _point_at(given, host)
        return tree_map(functools.partial(_to_device, twins), result)


def _count(operator, args, kwargs):
    name = operator.name().partition("::")[2].partition(".")[0]
    if name == "copy_" and (args[0].is_cpu or args[1].is_cpu):
        name = "to_host" if args[0].is_cpu else "to_device"
    if name in ("to_host", "_local_scalar_dense"):
        _refuse_in_capture("a copy to the host")
        _current_stream().synchronize()
        memory.to_host += args[0].numel() * args[0].element_size()
    elif name == "to_device":
        _refuse_in_capture("a copy from pageable memory")
    for refuse in refusals:
        refuse(name, _tensors((args, kwargs)))
    if name not in _ONLY_ALLOCATE:
        launches[name] += 1
    if name == "to_host" and not args[1].is_contiguous():  # a real device first makes a contiguous copy
        memory.peak = max(memory.peak, memory.live + args[1].numel() * args[1].element_size())
    return name


def _keep_for_replay(operator, args, kwargs, result, before):
    given = {host.untyped_storage()._cdata for host, _ in before}
    for host, content in before:
        if content.nbytes() == host.untyped_storage().nbytes():
            host.untyped_storage().copy_(content)
    for new in _tensors(result):
        if new.untyped_storage()._cdata not in given:
            new.untyped_storage().fill_(0)
    _state.capturing._kernels.append((operator, args, kwargs, _tensors(result)))


def _as_tensors(operator, args):
    """The dispatcher unwraps the number in `x + 1`, and `add.Tensor` wants it as a tensor again."""
    return [
        torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")
        if isinstance(value, int | float) and isinstance(formal.type, torch.TensorType)
        else value
        for value, formal in zip(args, operator._schema.arguments, strict=False)
    ]


def _to_host(twins, value):
    if isinstance(value, torch.device) and value.type == "npu":
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor):
        return value
    host = value
    if value.device.type == "npu":
        host = torch.empty(0, dtype=value.dtype, device="cpu")
        host.set_(value.untyped_storage().on_host, value.storage_offset(), value.shape, value.stride())
    twins[id(host)] = host, value
    return host


def _to_device(twins, value):
    if not isinstance(value, torch.Tensor):
        return value
    if id(value) in twins:
        return twins[id(value)][1]
    address = value.untyped_storage()._cdata
    base = next((given for host, given in twins.values() if host.untyped_storage()._cdata == address), None)
    tensor = torch._C._acc.create_empty_tensor((0,), value.dtype)
    return _point_at(tensor, value, None if base is None or base.is_cpu else base.untyped_storage())


def _point_at(tensor, host, storage=None):
    if storage is None:
        on_host = host.untyped_storage()
        size = on_host.nbytes()
        storage = torch._C._construct_storage_from_data_pointer(on_host.data_ptr(), torch.device("npu", 0), size)
        storage.on_host = on_host
        _change_live_bytes(size)
        weakref.finalize(storage, _change_live_bytes, -size)
    layout = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KEYS, tensor, storage, *layout)


def _change_live_bytes(change):
    memory.live += change
    memory.peak = max(memory.peak, memory.live)


def _tensors(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]
