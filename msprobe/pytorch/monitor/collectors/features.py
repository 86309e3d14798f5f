"""The features of `l2_targets`: numbers that say how sharp an attention is, or how alike a router's experts are."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from msprobe.capture.values import instances_in
from msprobe.pytorch.monitor.collectors.module_calls import ModuleCall, OnResult
from msprobe.pytorch.monitor.collectors.samples import StepSamples
from msprobe.pytorch.monitor.collectors.statistics import plain_values
from msprobe.pytorch.monitor.sample import Owner, Sample
from msprobe.pytorch.record.observer import is_in_backward

_POWER_ITERATIONS = 30  # three leave the largest singular value of a random matrix about 10% too low
Numbers = dict[str, torch.Tensor]


class _Call(NamedTuple):
    module: nn.Module
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    is_batch_first: bool


class _Feature(NamedTuple):
    compute: Callable[[_Call], Numbers | None]  # None if the call lacks what it needs
    needs: str
    is_of_each_call: bool  # or else of the weight, which is measured once in a step


def measure_feature(
    kind: str, owner: Owner, is_batch_first: bool, samples: StepSamples, call: ModuleCall
) -> OnResult | None:
    """Measure after a call. A weight is measured then too, since FSDP holds all of it only while its unit runs."""
    feature = _FEATURES[kind]

    def measure(result: object) -> None:
        micro_step = samples.count_call((kind, owner))
        if micro_step and not feature.is_of_each_call:
            return
        inputs, outputs = (instances_in(torch.Tensor, value) for value in ((call.args, call.kwargs), result))
        if numbers := feature.compute(_Call(call.module, inputs, outputs, is_batch_first)):
            samples.add_numbers(Sample(kind, owner, micro_step if feature.is_of_each_call else None), numbers)
        else:
            samples.warn_once(f"{kind} records nothing for {owner}, as it needs {feature.needs}")

    return measure if call.module.training and not is_in_backward() else None


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or _matrix_of(module) is not None  # between calls, FSDP keeps weights flat


def _matrix_of(module: nn.Module) -> torch.Tensor | None:
    """Return the module's `weight`, or the `wg` of a router, if it has two axes and is no embedding."""
    weights = (getattr(module, name, None) for name in ("weight", "wg"))
    matrix = next((weight for weight in weights if isinstance(weight, torch.Tensor) and weight.dim() == 2), None)
    return None if isinstance(module, nn.Embedding | nn.EmbeddingBag) else matrix


def _attention(call: _Call) -> Numbers | None:
    if len(call.inputs) < 2 or any(tensor.dim() != 4 or not tensor.numel() for tensor in call.inputs[:2]):
        return None
    first_heads = (plain_values(t)[0, :, 0] if call.is_batch_first else plain_values(t)[:, 0, 0] for t in call.inputs)
    query, key = next(first_heads).float(), next(first_heads).float()
    if query.shape[1] != key.shape[1] or len(query) > len(key):
        return None
    scores = query @ key.T / math.sqrt(query.shape[1])
    is_ahead = torch.ones_like(scores, dtype=torch.bool).triu(1 + len(key) - len(query))
    weights = scores.masked_fill(is_ahead, -math.inf).softmax(-1)
    return {"entropy": _mean_entropy(weights), "softmax_max": weights.amax(-1).mean()}


def _linear(call: _Call) -> Numbers | None:
    if (weight := _matrix_of(call.module)) is None:
        return None
    matrix = plain_values(weight).float()
    # A generator of its own, since a draw from the global one would change the training's data and dropout.
    vector = torch.randn(matrix.shape[1], generator=torch.Generator().manual_seed(0), device="cpu").to(matrix)
    for _ in range(_POWER_ITERATIONS):
        vector = nn.functional.normalize(matrix.T @ nn.functional.normalize(matrix @ vector, dim=0), dim=0)
    largest = torch.linalg.vector_norm(matrix @ vector)
    stable_rank = torch.linalg.vector_norm(matrix) / largest
    return {"sr": stable_rank.masked_fill(largest == 0, 0), "kernel_norm": largest}  # LoRA starts with zeros


def _router_weight(call: _Call) -> Numbers | None:
    if (weight := _matrix_of(call.module)) is None or min((matrix := plain_values(weight).float()).shape) < 2:
        return None
    experts = nn.functional.normalize(matrix if len(matrix) < matrix.shape[1] else matrix.T, dim=1)
    cosines = (experts @ experts.T).fill_diagonal_(0)
    return {"router_weight_similarity": cosines.sum() / (len(experts) * (len(experts) - 1))}


def _router_logits(call: _Call) -> Numbers | None:
    if not call.outputs or not call.outputs[0].numel():
        return None
    return {"per_token_expert_entropy": _mean_entropy(plain_values(call.outputs[0]).float().softmax(-1))}


def _mean_entropy(probabilities: torch.Tensor) -> torch.Tensor:
    return -torch.xlogy(probabilities, probabilities).sum(-1).mean()


_FEATURES = {
    "attention_hook": _Feature(_attention, "a query and a key of four axes as the first arguments", True),
    "linear_hook": _Feature(_linear, "a weight of two axes", False),
    "moe_router_weight_hook": _Feature(_router_weight, "a weight of two axes, for two experts or more", False),
    "moe_router_logit_hook": _Feature(_router_logits, "logits as the first result", True),
}
