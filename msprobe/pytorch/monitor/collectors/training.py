"""All collectors of one training. They are hooked only in the steps that will be written."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from msprobe.core.errors import UserError
from msprobe.pytorch.host_copies import current_rank
from msprobe.pytorch.monitor.collectors.activations import keep_call_stack, measure_activations
from msprobe.pytorch.monitor.collectors.collectives import CollectiveWrappers
from msprobe.pytorch.monitor.collectors.features import measure_feature
from msprobe.pytorch.monitor.collectors.module_calls import ModuleCalls
from msprobe.pytorch.monitor.collectors.parameters import UpdateCollector, hook_unreduced
from msprobe.pytorch.monitor.collectors.samples import StepSamples
from msprobe.pytorch.monitor.plan import Plan
from msprobe.pytorch.monitor.sample import Owner, Sample, pool_collectives, remove_loss_scale
from msprobe.pytorch.monitoring.step_hooks import StepHooks, find_optimizers
from msprobe.pytorch.record.held_gradients import find_gradients
from msprobe.pytorch.record.storages import local_part


class WatchedTraining:
    """Calls `on_step_end` after each step of the optimizer, also after one that a `GradScaler` has skipped."""

    def __init__(self, model: Any, optimizer: object, on_step_end: Callable[[], None]) -> None:
        models = list(model) if isinstance(model, list | tuple) else [model]
        if wrong := [type(chunk).__name__ for chunk in models if not isinstance(chunk, nn.Module)]:
            raise UserError(f"the model is a {wrong[0]}", remedy="give an nn.Module, or a list of them")
        self.rank = current_rank() or 0
        self.modules: dict[Owner, nn.Module] = {
            Owner(index, name): module for index, chunk in enumerate(models) for name, module in chunk.named_modules()
        }
        owners = {id(module): owner for owner, module in self.modules.items()}
        held = [each for each in find_gradients(self.modules.values()) if id(each.module) in owners]
        self.parameters = {owners[id(each.module)].member(each.name): each.parameter for each in held}
        self.samples, self.stacks = StepSamples(), dict[Owner, str]()
        self.plan: Plan | None = None
        self._updates = UpdateCollector(models, self.modules, self.samples)
        self._on_step_end, self._loss_scale = on_step_end, 1.0
        self._calls = ModuleCalls(self.samples)
        self._hooks: list[Any] = []  # each has `remove`
        self._optimizers = [] if optimizer is None else find_optimizers(optimizer)
        self._step_hooks = StepHooks(self._optimizers, self)

    def follow(self, plan: Plan | None) -> None:
        """Collect what `plan` says from now on, or nothing."""
        plan = None if self.samples.has_failed else plan
        if plan is not self.plan:
            self._calls.clear()
            while self._hooks:
                self._hooks.pop().remove()
            self.plan, self.samples.measures = plan, plan.measures if plan else {}
            if plan:
                self._hook(plan)

    def finish_step(self, write: Callable[[list[Sample]], None]) -> None:
        """Give the step's samples to `write`, if there was a plan. An error in it is logged, and ends the monitor."""
        if self.plan:
            self.samples.guarded(lambda: write(self._finished_samples()))()
        self.samples.clear()

    def reduced_gradients(self) -> list[Sample]:
        """Measure the gradients as they are now, apart from the step's samples."""
        apart = StepSamples()
        if self.plan:
            apart.measures = self.plan.measures
            for optimizer in self._optimizers:
                self._updates.add_reduced(optimizer, self.plan, apart)
        return apart.so_far()

    def close(self) -> None:
        self.follow(None)
        self._calls.remove()
        self._step_hooks.remove()

    def before_update(self, optimizer: Optimizer) -> None:
        if self.plan:
            self.samples.guarded(self._updates.before_update)(optimizer, self.plan)

    def after_update(self, optimizer: Optimizer) -> None:
        if self.plan:
            self.samples.guarded(self._updates.after_update)(optimizer, self.plan)

    def end_step(self, is_skipped: bool, loss_scale: float) -> None:
        self._loss_scale = loss_scale
        self._on_step_end()

    def _hook(self, plan: Plan) -> None:
        samples, hooks, listen = self.samples, self._hooks, self._calls.listen
        for owner in plan.modules:
            if plan.keeps_stacks:
                listen(self.modules[owner], partial(keep_call_stack, owner, self.stacks))
            if {"actv", "actv_grad"} & plan.measures.keys():
                listen(self.modules[owner], partial(measure_activations, owner, samples))
        for kind, owners in plan.features.items():
            for owner in owners:
                listen(self.modules[owner], partial(measure_feature, kind, owner, plan.is_batch_first, samples))
        if "grad_unreduced" in plan.measures:
            # A tied weight is hooked once. FSDP has reduced a shard's gradient by the time that its hooks run.
            unique = {id(tensor): (owner, tensor) for owner, tensor in reversed(self.parameters.items())}
            for owner, tensor in unique.values():
                is_shard = local_part(tensor) is not tensor or hasattr(tensor, "_shard_param_infos")
                if owner in plan.parameters and not is_shard:
                    hooks.append(hook_unreduced(tensor, owner, plan, samples))
        if plan.collectives:
            hooks.append(CollectiveWrappers(plan.collectives, samples))

    def _finished_samples(self) -> list[Sample]:
        assert self.plan
        samples = pool_collectives(self.samples.so_far())
        if self._loss_scale not in (0, 1):
            remove_loss_scale(samples, self._loss_scale)
        seen = {sample.kind for sample in samples}
        for kind, owners, reason in (
            ("actv", self.plan.modules, "no monitored module was called in training mode outside compiled code"),
            ("grad_unreduced", self.plan.parameters, "no backward pass ran, or FSDP holds the parameters"),
            ("grad_reduced", set(self.plan.parameters) - set(self.plan.replicated), "no gradient could be read"),
        ):
            if kind in self.plan.measures and kind not in seen and owners:
                self.samples.warn_once(f"a step has no rows of {kind}, as {reason}")
        return samples
