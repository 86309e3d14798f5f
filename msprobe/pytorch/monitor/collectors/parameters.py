"""Parameters, their gradients before and after the reduction, and Adam's moments."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from msprobe.pytorch.monitor.collectors.samples import StepSamples
from msprobe.pytorch.monitor.plan import Plan
from msprobe.pytorch.monitor.sample import Owner, Sample
from msprobe.pytorch.monitoring.parameters import ModelParameters, WatchedParameter, gradient_scale
from msprobe.pytorch.record.main_gradients import autograd_has_a_share

_MOMENTS = ("exp_avg", "exp_avg_sq")
_AT_UPDATE = frozenset({"grad_reduced", "param_origin", "param_updated", "mg_direction", *_MOMENTS})


def hook_unreduced(parameter: torch.Tensor, owner: Owner, plan: Plan, samples: StepSamples) -> RemovableHandle:
    """Measure the running sum of the gradient after each backward pass, ahead of the hooks that reduce it."""

    def measure_sum(_: torch.Tensor) -> None:
        gradient, main_grad = parameter.grad, getattr(parameter, "main_grad", None)
        if main_grad is not None:  # Megatron adds `grad` to it only after this hook
            has_share = gradient is not None and autograd_has_a_share(parameter)
            gradient = main_grad.view_as(parameter) + gradient if has_share else main_grad
        sample = Sample("grad_unreduced", owner, samples.count_call(("grad_unreduced", owner)))
        samples.add(sample, gradient, key=None if plan.each_micro_batch else (sample.kind, owner))

    return parameter.register_post_accumulate_grad_hook(samples.guarded(measure_sum))  # type: ignore[no-any-return,no-untyped-call]


class UpdateCollector:
    """Takes the samples on both sides of an optimizer's update."""

    def __init__(self, models: Sequence[nn.Module], modules: dict[Owner, nn.Module], samples: StepSamples) -> None:
        self._parameters, self._samples = ModelParameters(models), samples
        # `ModelParameters` leaves wrappers such as DDP's `module` out of the names, and the monitors' files keep them.
        bare = self._parameters.modules
        self._owners = {bare[id(module)].path: owner for owner, module in modules.items() if id(module) in bare}

    def before_update(self, optimizer: Optimizer, plan: Plan) -> None:
        self.add_reduced(optimizer, plan, self._samples)
        for owner, parameter in self._chosen(optimizer, plan):
            self._samples.add(Sample("param_origin", owner), parameter.weight)
            if not plan.moments_after_update:
                self._add_moments(owner, parameter)
            if "mg_direction" in plan.measures and "betas" in optimizer.defaults and parameter.gradient is not None:
                agreement = _share_of_equal_signs(parameter.gradient, parameter.state.get("exp_avg"))
                self._samples.add(Sample("mg_direction", owner), agreement)

    def after_update(self, optimizer: Optimizer, plan: Plan) -> None:
        chosen = list(self._chosen(optimizer, plan))
        for owner, parameter in chosen:
            self._samples.add(Sample("param_updated", owner), parameter.weight)
            if plan.moments_after_update:
                self._add_moments(owner, parameter)
        kind = type(optimizer).__name__
        if not chosen and plan.parameters and _AT_UPDATE & plan.measures.keys():
            self._samples.warn_once(f"{kind} updates none of the monitored parameters on this rank")
        if {"exp_avg", "mg_direction"} & plan.measures.keys() and "betas" not in optimizer.defaults:
            self._samples.warn_once(f"{kind} does not keep Adam's moments, so they are not recorded")

    def add_reduced(self, optimizer: Optimizer, plan: Plan, samples: StepSamples) -> None:
        scale = gradient_scale(optimizer)
        for owner, parameter in self._chosen(optimizer, plan) if "grad_reduced" in plan.measures else ():
            if (gradient := parameter.gradient) is not None and owner not in plan.replicated:
                samples.add(Sample("grad_reduced", owner), gradient if scale is None else gradient / scale.item())

    def _add_moments(self, owner: Owner, parameter: WatchedParameter) -> None:
        for moment in filter(parameter.state.__contains__, _MOMENTS):
            self._samples.add(Sample(moment, owner), parameter.state[moment])

    def _chosen(self, optimizer: Optimizer, plan: Plan) -> Iterator[tuple[Owner, WatchedParameter]]:
        for parameter in self._parameters.of_optimizer(optimizer) if _AT_UPDATE & plan.measures.keys() else ():
            path, _, name = parameter.name.rpartition(".")
            if (owner := self._owners[path].member(name)) in plan.parameters:
                yield owner, parameter


def _share_of_equal_signs(gradient: torch.Tensor, moment: torch.Tensor | None) -> torch.Tensor:
    if moment is None:  # the first step, in which the moment will follow the gradient
        return torch.ones((), dtype=torch.float32)
    return (1 + (gradient.to_dense().sign() * moment.view_as(gradient).sign()).float().mean()) / 2
