"""All hooks of one step: putting them in place at start(), and taking them out at stop()."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from msprobe.capture.replacements import Replacements, preceded_by
from msprobe.capture.session import Session
from msprobe.capture.step import Rank, Step
from msprobe.operators.risk import Risk
from msprobe.pytorch.isolation.isolator import Isolator
from msprobe.pytorch.record import api_names, compiled
from msprobe.pytorch.record.api_calls import ApiCalls
from msprobe.pytorch.record.api_names import Api, Handling
from msprobe.pytorch.record.device import backends, fused
from msprobe.pytorch.record.dry_runs import pause_during_dry_runs
from msprobe.pytorch.record.function_mode import sees_assignments
from msprobe.pytorch.record.jitter import Jitter
from msprobe.pytorch.record.layout.facts import LayoutFacts
from msprobe.pytorch.record.loss_scale import LossScale
from msprobe.pytorch.record.modules import ModuleCalls
from msprobe.pytorch.record.named_model import NamedModel
from msprobe.pytorch.record.observer import CAPTURE_OMISSION, Observer
from msprobe.pytorch.record.optimizer_gradients import OptimizerGradients
from msprobe.pytorch.record.outside_kernels import OutsideKernels
from msprobe.pytorch.record.saved_values import SavedValues
from msprobe.pytorch.record.setup import describe_models

REPLAY_OMISSION = "the calls inside a replayed graph are not recorded; run without graphs, or use AclGraphDumper"


class Recorder:
    def __init__(self, session: Session, step: Step, rank: Rank) -> None:
        config = step.config
        self._step, self._session, self._level = step, session, config.level
        self._saved_values = SavedValues(step, self._run_any_time)
        self._observer = Observer(step, session.fail)
        risk, has_apis = Risk[config.risk_level], config.level in ("L1", "mix")
        self._apis = ApiCalls(self._observer, risk, tuple(config.custom_op_namespaces)) if has_apis else None
        self._facts = LayoutFacts(rank, step.layout)
        if config.level != "debug":
            step.layout = self._facts.layout
        isolator = Isolator(self._observer, config.load, session.step_number, rank.number) if config.load else None
        self._modules = ModuleCalls(self._observer, self._apis, self._facts, isolator)
        self._loss_scale = LossScale(self._observer)
        self._optimizer_gradients = OptimizerGradients(self._observer, self._loss_scale)
        self._replaced = Replacements()
        self._outside_kernels = OutsideKernels(self._call_outside_kernel)
        self._jitter = Jitter(config.jitter, self._observer) if config.jitter else None
        self._is_in_module_dump = False
        self._observer.summaries.sees_all_writes = lambda: has_apis and not step.has_omissions

    def attach(self, roots: list[tuple[str, nn.Module]], token_range: range | None) -> None:
        self._observer.summaries.forget_all()
        if self._step.config.task in ("statistics", "overflow_check"):
            self._observer.run(fused.load_kernels)
        self._wrap_graphs()
        pause_during_dry_runs(self._observer, self._replaced)
        if self._step.wants_backward:
            measuring = self._observer.main_gradients.backward_wrapper
            self._replaced.wrap(torch.autograd.function.BackwardCFunction, "apply", measuring)
            self._loss_scale.attach(self._replaced)
        models = [self._name_model(prefix, root) for prefix, root in roots]
        self._modules.attach(models, token_range)
        self._note_layout(self._facts.add_models, models)
        self._step.setup.add(describe_models([root for _, root in roots]))
        self._optimizer_gradients.attach([root for _, root in roots])
        for prefix, root in roots:
            self._include_model(prefix, root)
        if self._jitter:
            self._jitter.join()
        if self._apis:
            self._apis.join()
            self._outside_kernels.attach()
            if not sees_assignments():
                self._wrap_assignments(self._apis)
            if dist.is_available():
                self._wrap_collectives(self._apis)

    def detach(self) -> None:
        self.end_module_dump()
        if self._jitter:
            self._jitter.leave()
        if self._apis:
            self._apis.leave()
            self._observer.run(self._apis.collectives.close_unawaited)
        self._optimizer_gradients.detach()
        self._modules.detach()
        self._note_layout(self._facts.add_meshes, self._observer.meshes)
        self._note_layout(self._facts.add_loss_scale, self._loss_scale.latest)
        self._outside_kernels.detach()
        self._replaced.restore_all()

    def save(self, value: object, name: str, with_gradients: bool) -> None:
        self._run_any_time(self._saved_values.save, value, name, with_gradients)

    def end_step(self) -> None:
        self._optimizer_gradients.end_step()
        if self._level == "debug":
            self._run_any_time(self._saved_values.detach)

    def call_wrapped(self, api: Api, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self._apis.call_wrapped(api, function, (args, kwargs)) if self._apis else function(*args, **kwargs)

    def begin_module_dump(self, module: nn.Module, name: str) -> None:
        self._modules.include(module, name)
        if not self._is_in_module_dump:
            self._is_in_module_dump = True
            self._observer.position.hidden += 1

    def end_module_dump(self) -> None:
        if self._is_in_module_dump:
            self._is_in_module_dump = False
            self._observer.position.hidden -= 1

    def _name_model(self, prefix: str, root: nn.Module) -> NamedModel:
        return NamedModel.as_given(prefix, root)

    def _include_model(self, prefix: str, root: nn.Module) -> None:
        self._name_weights(root, prefix)
        for path, module in root.named_modules():
            self._optimizer_gradients.include(module, prefix + (path or "root"))
        if self._level != "L1":
            modules = list(root.named_modules())[1:]
            # At level mix, the API calls show what the root computes by itself.
            if self._level == "L0" or not modules:
                modules.append(("root", root))
            else:
                self._modules.include_if_compiled(root, f"{prefix}root")
            for path, module in modules:
                self._modules.include(module, prefix + path)

    def _name_weights(self, module: nn.Module, prefix: str) -> None:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            self._observer.sources.name_weights(module, prefix)

    def _note_layout(self, note: Callable[[Any], None], found: object) -> None:
        if self._step.is_on:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                self._session.run_for_save(self._step, functools.partial(note, found))

    def _run_any_time(self, work: Callable[..., None], *args: Any) -> None:
        if backends.is_any_capturing():
            self._step.omit(CAPTURE_OMISSION)
            return
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            self._session.run_for_save(self._step, functools.partial(work, *args))

    @compiled.never_compiled
    def _call_outside_kernel(self, api: Api, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if compiled.is_tracing() or not self._apis:
            return function(*args, **kwargs)
        return self._apis.call_wrapped(api, function, (args, kwargs))

    def _wrap_graphs(self) -> None:
        for graph in backends.graph_classes():
            self._replaced.wrap(graph, "replay", functools.partial(preceded_by, self._note_replay))
            if hasattr(graph, "capture_begin"):  # stop() may come during the capture, when nothing can be fetched
                fetch = functools.partial(self._observer.run, self._step.describer.fetch)
                self._replaced.wrap(graph, "capture_begin", functools.partial(preceded_by, fetch))

    def _note_replay(self) -> None:
        if self._observer.is_on:
            self._step.omit(REPLAY_OMISSION)

    def _wrap_assignments(self, apis: ApiCalls) -> None:
        def recorder() -> Recorder | None:
            return self if torch._C._is_torch_function_enabled() else None  # which it is not in our own work

        api = apis.wanted(torch.Tensor.__setitem__)
        if api and api.handling is Handling.RECORD:
            self._replaced.wrap(torch.Tensor, "__setitem__", functools.partial(recorded, api, recorder))

    def _wrap_collectives(self, apis: ApiCalls) -> None:
        """Wrap what no mode sees: the end of an asynchronous call, and the collectives that do not dispatch."""
        self._replaced.wrap(dist.distributed_c10d.Work, "wait", apis.collectives.waiting_wrapper)
        for name in [name for name in dir(dist.ProcessGroup) if name.endswith(("_coalesced", "_end_coalescing"))]:
            self._replaced.wrap(dist.ProcessGroup, name, apis.collectives.coalescing_wrapper)
        for name in api_names.COLLECTIVES - {"isend", "irecv"}:  # `P2POp` knows these two by their identity
            function = getattr(dist, name, None)
            if function and "handle_torch_function" not in inspect.unwrap(function).__code__.co_names:
                self._replaced.wrap(dist, name, functools.partial(recorded, api_names.collective(name), lambda: self))


def recorded(api: Api, recorder: Callable[[], Recorder | None], function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that whichever recorder is active when it runs records it as one call."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        current = None if compiled.is_tracing() else recorder()
        return current.call_wrapped(api, function, args, kwargs) if current else function(*args, **kwargs)

    return wrapper
