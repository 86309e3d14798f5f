"""A simulated accelerator: correct kernels that round differently from the CPU's, and a slot for a wrong one."""

from collections.abc import Callable
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from unrecorded import aten, cast, overwrite, rounded, values

# Called as bug(correct_kernel, *aten_arguments).
KernelBug = Callable[..., object]

MATMULS = {"mm", "bmm", "addmm"}
TRANSCENDENTAL = {"exp", "sin", "cos", "tanh", "tanh_", "sigmoid", "sigmoid_", "gelu", "silu", "rsqrt"}
# Not mean, norm, max or min: the recorder's own statistics pass through this device too.
WIDER_INTERMEDIATES = {
    "sum",
    "convolution_backward",
    "native_layer_norm",
    "native_layer_norm_backward",
    "native_group_norm",
    "native_group_norm_backward",
    "_softmax",
    "_softmax_backward_data",
    "_log_softmax",
    "_log_softmax_backward_data",
    "gelu_backward",
    "silu_backward",
    "tanh_backward",
    "sigmoid_backward",
    "avg_pool2d",
    "_scaled_dot_product_flash_attention_for_cpu",
}


class Device(TorchDispatchMode):
    """Deterministic, as a real device is: a control run repeats the target bit for bit up to the fault."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.step = 0
        self._splits = 2 + seed % 3
        self._salt = np.uint64(seed * 7919 + 1)
        self._bug: KernelBug | None = None
        self._bug_ops: set[str] = set()
        self._bug_from_step = 0
        self._inside_site = False
        self._site_nodes: list[range] = []

    def break_kernel(self, ops: set[str], bug: KernelBug, site: torch.nn.Module, from_step: int) -> None:
        """Run `bug` for `ops` inside the module `site`, and inside the backward pass of what it computed."""
        self._bug, self._bug_ops, self._bug_from_step = bug, ops, from_step
        self.watch(site)

    def watch(self, site: torch.nn.Module) -> None:
        site.forward = self._watching_site()(site.forward)

    @contextmanager
    def _watching_site(self):
        first_node = torch.autograd._get_sequence_nr()
        self._inside_site = True
        yield
        self._inside_site = False
        self._site_nodes.append(range(first_node, torch.autograd._get_sequence_nr()))

    def _is_broken(self, op: str) -> bool:
        return op in self._bug_ops and self.step >= self._bug_from_step and self.is_at_site()

    def is_at_site(self) -> bool:
        """Whether the running kernel belongs to the watched module, or to the backward pass of what it computed."""
        if node := torch._C._current_autograd_node():
            return any(node._sequence_nr() in nodes for nodes in self._site_nodes)
        return self._inside_site

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        op = func.overloadpacket.__name__
        correct = partial(self._run, op, partial(func, **kwargs or {}))
        with torch._C._DisableAutocast(), np.errstate(all="ignore"):
            return self._bug(correct, *args) if self._is_broken(op) else correct(*args)

    def _run(self, op: str, kernel, *args):
        if op in MATMULS:
            return self._split_k_matmul(kernel, *args)
        if op == "convolution":
            image, *_, is_transposed, _, groups = args
            can_split = image.ndim == 4 and not is_transposed and groups == 1
            return (self._split_channel_convolution if can_split else _rounded_from_float64)(kernel, *args)
        if op in TRANSCENDENTAL:
            return self._off_in_last_place(kernel(*args))
        if op in WIDER_INTERMEDIATES and args[0].dtype.is_floating_point:
            return _rounded_from_float64(kernel, *args)
        return kernel(*args)

    def _parts(self, length: int) -> list[slice]:
        size = max(1, -(-length // self._splits))
        return [slice(start, start + size) for start in range(0, length, size)]

    def _split_k_matmul(self, kernel, *args):
        out = kernel(*args)
        *bias, left, right = (values(tensor).astype(np.float32) for tensor in args)
        total = np.zeros(out.shape, np.float32) + sum(bias)
        for part in self._parts(left.shape[-1]):
            # Partial sums are stored in the output's dtype, as in cuBLAS's reduced-precision reduction.
            total += rounded(left[..., part] @ right[..., part, :], out.dtype).astype(np.float32)
        return overwrite(out, total)

    def _split_channel_convolution(self, kernel, image, weight, bias, *geometry):
        out = kernel(image, weight, bias, *geometry)
        total = np.zeros(out.shape, np.float32)
        for part in self._parts(image.shape[1]):
            pieces = (cast(aten.slice.Tensor(t, 1, part.start, part.stop), torch.float32) for t in (image, weight))
            total += values(kernel(*pieces, None, *geometry)).astype(np.float32)
        return overwrite(out, total if bias is None else total + values(bias)[:, None, None])

    def _off_in_last_place(self, out: torch.Tensor) -> torch.Tensor:
        exact = values(out)
        lottery = ((exact.view(np.uint64) >> np.uint64(29)) + self._salt) * np.uint64(0x9E3779B97F4A7C15)
        # Half types are computed in float32 and so rarely miss. Exact results such as 0 and 1 never do.
        odds = 4 if out.dtype == torch.float32 else 16
        ticket = (lottery >> np.uint64(40)) % np.uint64(odds)
        mantissa, exponent = np.frexp(exact)
        direction = ((ticket == 0) * 1.0 - (ticket == 1)) * (np.abs(mantissa) > 0.5)
        return overwrite(out, exact + direction * np.ldexp(torch.finfo(out.dtype).eps, exponent - 1))


def _rounded_from_float64(kernel, *args):
    def widen(argument):
        if isinstance(argument, torch.dtype):
            return torch.float64
        return tree_map_only(torch.Tensor, lambda tensor: cast(tensor, torch.float64), argument)

    keywords = {name: widen(argument) for name, argument in kernel.keywords.items()}
    out, precise = kernel(*args), kernel(*map(widen, args), **keywords)
    for narrow, wide in zip(out, precise, strict=True) if isinstance(out, tuple) else [(out, precise)]:
        if narrow is not None:
            aten.copy_.default(narrow, wide)
    return out
