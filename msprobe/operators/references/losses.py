"""Loss functions. Each gives its `_Terms`, from which the reduced loss and its gradients follow."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, NamedTuple

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.operators.references.axes import sum_to_shape
from msprobe.operators.references.reference import RESULT, Axes, Gradients, Reference, call_with
from msprobe.operators.references.softmax import log_softmax, log_softmax_backward
from msprobe.operators.references.special import sigmoid

Reduction = str | int
_ATEN_REDUCTIONS: Mapping[Reduction, str] = {0: "none", 1: "mean", 2: "sum"}


class _Terms(NamedTuple):
    losses: Array  # before the reduction
    reduction: Reduction
    gradients: Callable[[Any], Gradients]  # of the inputs, from that of `losses`
    mean_divisor: float | None = None  # what a mean divides by, if not by the number of terms

    def divisor(self) -> float | None:
        """Return what the sum of the terms is divided by, or None if they are not summed."""
        mean = self.losses.size if self.mean_divisor is None else self.mean_divisor
        return {"none": None, "sum": 1, "mean": mean}[_ATEN_REDUCTIONS.get(self.reduction, str(self.reduction))]


def _loss_reference(terms_of: Callable[..., _Terms], axes: Callable[..., Axes] | None = None) -> Reference:
    @wraps(terms_of)
    def forward(**arguments: Any) -> Array:
        terms = terms_of(**arguments)
        divisor = terms.divisor()
        return np.asarray(terms.losses if divisor is None else terms.losses.sum() / divisor)

    def backward(gradient: Array, **arguments: Any) -> Gradients:
        terms = call_with(terms_of, arguments)
        gradients = terms.gradients(np.broadcast_to(gradient / (terms.divisor() or 1), terms.losses.shape))
        return {name: sum_to_shape(np.asarray(values), arguments[name].shape) for name, values in gradients.items()}

    return Reference(forward, backward, axes, rounds_inside=True)


def _class_terms(
    logs: Array, target: Array, weight: Array | None, ignore_index: int, reduction: Reduction, smoothing: float
) -> _Terms:
    """Weigh log-probabilities by a target that holds either classes or their probabilities."""
    axis = min(logs.ndim - 1, 1)
    classes = logs.shape[axis]
    weights = np.ones(classes) if weight is None else weight
    count = None
    if target.dtype.kind == "f":
        shares = target * (1 - smoothing) + smoothing / classes
    else:
        is_counted = target != ignore_index
        chosen = np.where(is_counted, target, 0)
        count = (weights[chosen] * is_counted).sum()
        shares = np.full(logs.shape, smoothing / classes)
        np.put_along_axis(shares, np.expand_dims(chosen, axis), 1 - smoothing + smoothing / classes, axis)
        shares *= np.expand_dims(is_counted, axis)
    if weight is not None:
        shares = shares * weight.reshape(-1, *[1] * (logs.ndim - axis - 1))
    losses = -np.sum(shares * logs, axis, where=shares != 0)  # a class that is masked with -inf adds nothing
    return _Terms(losses, reduction, lambda gradient: {"input": -np.expand_dims(gradient, axis) * shares}, count)


def _nll_loss(
    input: Array, target: Array, weight: Array | None = None, ignore_index: int = -100, reduction: Reduction = "mean"
) -> _Terms:
    return _class_terms(input, target, weight, ignore_index, reduction, 0.0)


def _cross_entropy(
    input: Array,
    target: Array,
    weight: Array | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> _Terms:
    axis = min(input.ndim - 1, 1)
    logs = log_softmax(input, axis)
    terms = _class_terms(logs, target, weight, ignore_index, reduction, label_smoothing)
    return terms._replace(gradients=lambda given: log_softmax_backward(terms.gradients(given)["input"], logs, axis))


def _class_axes(input: Array, target: Array, reduction: Reduction) -> Axes:
    """Label the axes of a loss over classes. Only an unreduced loss can be cut."""
    if reduction not in ("none", 0) or input.ndim < 2:
        return {}
    ranks = {"input": input.ndim, "target": target.ndim, RESULT: input.ndim - 1}
    return {name: ("row", *[None] * (rank - 1)) for name, rank in ranks.items()}


def _distance_terms(losses: Array, slopes: Array, reduction: Reduction) -> _Terms:
    return _Terms(losses, reduction, lambda gradient: {"input": gradient * slopes, "target": -gradient * slopes})


def _mse_loss(input: Array, target: Array, reduction: Reduction = "mean") -> _Terms:
    return _distance_terms(np.square(input - target), 2 * (input - target), reduction)


def _l1_loss(input: Array, target: Array, reduction: Reduction = "mean") -> _Terms:
    return _distance_terms(np.abs(input - target), np.sign(input - target), reduction)


def _huber(difference: Array, delta: float) -> tuple[Array, Array]:
    slopes = np.clip(difference, -delta, delta)
    return slopes * (difference - slopes / 2), slopes


def _huber_loss(input: Array, target: Array, reduction: Reduction = "mean", delta: float = 1.0) -> _Terms:
    return _distance_terms(*_huber(input - target, delta), reduction)


def _smooth_l1_loss(input: Array, target: Array, reduction: Reduction = "mean", beta: float = 1.0) -> _Terms:
    if beta == 0:
        return _l1_loss(input, target, reduction)
    losses, slopes = _huber(input - target, beta)
    return _distance_terms(losses / beta, slopes / beta, reduction)


def _kl_div(input: Array, target: Array, reduction: Reduction = "mean", log_target: bool = False) -> _Terms:
    shares, logs = (np.exp(target), target) if log_target else (target, np.log(np.where(target == 0, 1, target)))
    terms = _Terms(shares * (logs - input), reduction, lambda gradient: {"input": -gradient * shares})
    return terms._replace(reduction="mean", mean_divisor=len(input)) if reduction == "batchmean" else terms


def _binary_cross_entropy(input: Array, target: Array, weight: Any = None, reduction: Reduction = "mean") -> _Terms:
    # PyTorch bounds both the logarithms and the slope.
    factor = 1.0 if weight is None else weight
    losses = -target * np.maximum(np.log(input), -100) - (1 - target) * np.maximum(np.log1p(-input), -100)
    slopes = (input - target) / np.maximum(input * (1 - input), 1e-12)
    return _Terms(factor * losses, reduction, lambda gradient: {"input": gradient * factor * slopes})


def _binary_cross_entropy_with_logits(
    input: Array, target: Array, weight: Any = None, reduction: Reduction = "mean", pos_weight: Any = None
) -> _Terms:
    factor, positive = 1.0 if weight is None else weight, target if pos_weight is None else target * pos_weight
    losses = positive * np.logaddexp(0, -input) + (1 - target) * np.logaddexp(0, input)
    slopes = (1 - target) * sigmoid(input) - positive * sigmoid(-input)
    return _Terms(factor * losses, reduction, lambda gradient: {"input": gradient * factor * slopes})


REFERENCES = {
    "cross_entropy": _loss_reference(_cross_entropy, _class_axes),
    "nll_loss": _loss_reference(_nll_loss, _class_axes),
    "mse_loss": _loss_reference(_mse_loss),
    "l1_loss": _loss_reference(_l1_loss),
    "huber_loss": _loss_reference(_huber_loss),
    "smooth_l1_loss": _loss_reference(_smooth_l1_loss),
    "kl_div": _loss_reference(_kl_div),
    "binary_cross_entropy": _loss_reference(_binary_cross_entropy),
    "binary_cross_entropy_with_logits": _loss_reference(_binary_cross_entropy_with_logits),
}
