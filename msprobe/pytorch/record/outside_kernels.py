"""Recording the kernels that bypass PyTorch's dispatcher: Triton's, and the compiled extensions of `mindspeed.ops`."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

import torch

from msprobe.capture.replacements import Replacements
from msprobe.operators.risk import Risk
from msprobe.pytorch.record.api_names import TRITON, Api

CallWrapped = Callable[[Api, Callable[..., Any], Any, Any], Any]
# A tuner launches its kernel many times, and how often depends on the device. It is one call.
_TRITON_LAUNCHERS = {
    "triton.runtime.jit": "JITFunction",
    "triton.runtime.autotuner": "Autotuner",
    "triton.runtime.interpreter": "InterpretedFunction",
}
_MINDSPEED = {  # the functions that mindstudio-probe records, by their module in `mindspeed.ops`
    "dropout_add_layer_norm": ["npu_dropout_add_layer_norm"],
    "ffn": ["npu_ffn"],
    "fusion_attention_v2": ["npu_fusion_attention"],
    "gmm": ["npu_gmm", "npu_gmm_v2"],
    "npu_groupmatmul_add": ["npu_groupmatmul_add_fp32"],
    "npu_matmul_add": ["npu_matmul_add_fp32"],
    "quant_gmm": ["npu_quant_gmm", "npu_quant_gmm_v2"],
} | {
    name: [name]
    for name in (
        *("npu_apply_fused_ema_adamw", "npu_grouped_mat_mul_all_reduce", "npu_mm_all_reduce_add_rms_norm"),
        *("npu_mm_all_reduce_add_rms_norm_", "npu_moe_token_permute", "npu_moe_token_unpermute"),
        *("npu_ring_attention_update", "npu_rotary_position_embedding"),
    )
}
_MODULES = frozenset([*_TRITON_LAUNCHERS, *(f"mindspeed.ops.{name}" for name in _MINDSPEED)])


class OutsideKernels:
    """Wraps the kernels of the modules that are loaded. As an import hook, it also wraps those that load later."""

    def __init__(self, call_wrapped: CallWrapped) -> None:
        self._call_wrapped = call_wrapped
        self._replaced = Replacements()
        self._redirected: dict[FunctionType, FunctionType] = {}  # each function, and a copy of it as it was

    def attach(self) -> None:
        self.detach()
        for name in _MODULES.intersection(sys.modules):
            self._wrap_module(sys.modules[name])
        sys.meta_path.insert(0, self)

    def detach(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        self._replaced.restore_all()
        while self._redirected:
            function, original = self._redirected.popitem()
            function.__code__, function.__kwdefaults__ = original.__code__, original.__kwdefaults__

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec and spec.loader:
            self._replaced.wrap(spec.loader, "exec_module", self._wrapping_after)
        return spec

    def _wrapping_after(self, load: Callable[[ModuleType], None]) -> Callable[[ModuleType], None]:
        def load_and_wrap(module: ModuleType) -> None:
            load(module)
            if module.__name__ in _MODULES:  # a loader may serve several modules
                self._wrap_module(module)

        return load_and_wrap

    def _wrap_module(self, module: ModuleType) -> None:
        if module.__name__ in _TRITON_LAUNCHERS:
            if launcher := getattr(module, _TRITON_LAUNCHERS[module.__name__], None):
                self._replaced.wrap(launcher, "run", self._launch_wrapper)
            return
        for name in _MINDSPEED[module.__name__.rpartition(".")[2]]:
            if function := getattr(module, name, None):
                self._redirect(module, name, inspect.unwrap(function))

    def _redirect(self, module: ModuleType, name: str, function: Any) -> None:
        """Have a function recorded. Its callers have imported it by name, so its code is replaced, not its name."""
        api = Api("MindSpeed", name, Risk.CORE, is_custom=True)
        if not isinstance(function, FunctionType) or function.__closure__:
            self._replaced.wrap(module, name, lambda given: lambda *a, **k: self._call_wrapped(api, given, a, k))
        elif function not in self._redirected:
            original = FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
            original.__kwdefaults__ = function.__kwdefaults__
            self._redirected[function] = original
            function.__code__ = _redirection.__code__
            function.__kwdefaults__ = {"_record": functools.partial(self._call_wrapped, api, original)}

    def _launch_wrapper(self, run: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run)
        def run_and_record(launcher: Any, *args: Any, **kwargs: Any) -> Any:
            kernel = launcher
            while hasattr(kernel, "fn"):
                kernel = kernel.fn
            if kwargs.get("warmup") or kernel.__module__.startswith("msprobe."):  # a warm-up only compiles
                return run(launcher, *args, **kwargs)
            compiled = []
            # Its integers and flags are strides, block sizes and tuning, which differ between devices.
            shown = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor | float)]

            def launch(*_: Any) -> list[torch.Tensor]:
                compiled.append(run(launcher, *args, **kwargs))
                return [value for value in shown if isinstance(value, torch.Tensor)]  # it may have written any

            self._call_wrapped(Api(TRITON, kernel.__name__, Risk.CORE, is_custom=True), launch, shown, {})
            return compiled[0]

        return run_and_record


def _redirection(*args: Any, _record: Any, **kwargs: Any) -> Any:
    return _record(args, kwargs)  # it runs with another module's globals, and so uses none
