"""Products of matrices."""

import string
from typing import Any

import numpy as np

from msprobe.core.statistics.numpy_kernel import Array
from msprobe.operators.references.axes import broadcast_labels, sum_to_shape
from msprobe.operators.references.reference import RESULT, Axes, Gradients, Reference, require

_OPERANDS = ("first", "second", "third", "fourth")


def _matmul(input: Array, other: Array) -> Array:
    if input.ndim > 2 and other.ndim == 2:  # one large product is much faster than a batch of them
        return np.reshape(_rows(input) @ other, (*input.shape[:-1], other.shape[1]))
    return np.asarray(input @ other)


def _rows(tensor: Array) -> Array:
    return tensor.reshape(-1, tensor.shape[-1])


def _matmul_backward(gradient: Array, input: Array, other: Array) -> Gradients:
    left, right = input, other
    if other.ndim == 1:
        right, gradient = other[:, None], gradient[..., None]
    if input.ndim == 1:
        left, gradient = input[None], gradient[..., None, :]
    to_left = _matmul(gradient, right.swapaxes(-1, -2))
    to_right = _rows(left).T @ _rows(gradient) if right.ndim == 2 else left.swapaxes(-1, -2) @ gradient
    return {
        "input": sum_to_shape(to_left, left.shape).reshape(input.shape),
        "other": sum_to_shape(to_right, right.shape).reshape(other.shape),
    }


def _matmul_axes(input: Array, other: Array) -> Axes:
    batch = np.broadcast_shapes(input.shape[:-2], other.shape[:-2])
    labels = tuple(range(len(batch)))
    rows, columns = ["row"] if input.ndim > 1 else [], ["column"] if other.ndim > 1 else []
    return {
        "input": (*broadcast_labels(input.shape[:-2], batch, labels), *rows, None),
        "other": (*broadcast_labels(other.shape[:-2], batch, labels), None, *columns),
        RESULT: (*labels, *rows, *columns),
    }


def _linear(is_transposed: bool) -> Reference:
    """Make the reference of a linear layer, whose weight is [out, in], or [in, out] if it is transposed."""
    step = 1 if is_transposed else -1

    def as_right_factor(weight: Array) -> Array:
        return weight if is_transposed else weight.T

    def forward(input: Array, weight: Array, bias: Array | None = None) -> Array:
        product = _matmul(input, as_right_factor(weight))
        return product if bias is None else product + bias

    def backward(gradient: Array, input: Array, weight: Array, bias: Array | None) -> Gradients:
        product = _matmul_backward(gradient, input, as_right_factor(weight))
        gradients = {"input": product["input"], "weight": as_right_factor(product["other"])}
        return gradients if bias is None else gradients | {"bias": sum_to_shape(gradient, bias.shape)}

    def axes(input: Array, weight: Array, bias: Array | None) -> Axes:
        require(weight.ndim == 2, "a weight that is no matrix")
        leading = tuple(range(input.ndim - 1))
        labels = {"input": (*leading, None), "weight": (None, "column")[::step], RESULT: (*leading, "column")}
        shape = (*input.shape[:-1], weight.shape[::step][1])
        return labels if bias is None else labels | {"bias": broadcast_labels(bias.shape, shape, labels[RESULT])}

    return Reference(forward, backward, axes, rounds_inside=True)


def _add_product(input: Array | None, left: Array, right: Array, beta: float, alpha: float) -> Any:
    product = alpha * _matmul(left, right)
    return product if beta == 0 else product + beta * input  # type: ignore[operator]


def _adding_product(forward: Any, left: str, right: str) -> Reference:
    """Make the reference of `beta * input + alpha * (left @ right)`, given the names of its factors."""

    def backward(gradient: Array, input: Array | None, beta: float, alpha: float, **factors: Any) -> Gradients:
        product = _matmul_backward(alpha * gradient, factors[left], factors[right])
        gradients = {left: product["input"], right: product["other"]}
        return gradients if input is None else gradients | {"input": beta * sum_to_shape(gradient, input.shape)}

    def axes(input: Array | None, **factors: Any) -> Axes:
        product = _matmul_axes(factors[left], factors[right])
        labels = {left: product["input"], right: product["other"], RESULT: product[RESULT]}
        shape = (*factors[left].shape[:-1], *factors[right].shape[1:][-1:])
        return labels if input is None else labels | {"input": broadcast_labels(input.shape, shape, labels[RESULT])}

    return Reference(forward, backward, axes, rounds_inside=True)


def _subscripts(equation: str, operands: list[Array]) -> tuple[list[str], str]:
    """Spell out the letters of each operand and of the result, with none left implicit and no ellipsis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    widths = [operand.ndim - len(term.replace("...", "")) for term, operand in zip(terms, operands, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(widths)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    terms = [term.replace("...", spare[len(spare) - width :]) for term, width in zip(terms, widths, strict=True)]
    return terms, result.replace("...", spare)


def _einsum(equation: str, first: Any, second: Any = None, third: Any = None, fourth: Any = None) -> Array:
    operands = (
        first if isinstance(first, list | tuple) else [x for x in (first, second, third, fourth) if x is not None]
    )
    terms, result = _subscripts(equation, list(operands))
    return np.asarray(np.einsum(f"{','.join(terms)}->{result}", *operands, optimize=True))


def _named_operands(arguments: dict[str, Any]) -> dict[str, Array]:
    return {name: arguments[name] for name in _OPERANDS if arguments[name] is not None}


def _einsum_backward(gradient: Array, equation: str, **arguments: Any) -> dict[str, Any]:
    named, is_list = _named_operands(arguments), isinstance(arguments["first"], list | tuple)
    operands = list(arguments["first"] if is_list else named.values())
    terms, result = _subscripts(equation, operands)
    gradients = []
    for index, (term, operand) in enumerate(zip(terms, operands, strict=True)):
        require(len(set(term)) == len(term), "the gradient of a diagonal")
        # Ones in the operand's place bring in the letters that no other term has.
        factors = [*operands[:index], np.ones(operand.shape), *operands[index + 1 :], gradient]
        whole = np.einsum(f"{','.join(terms)},{result}->{term}", *factors, optimize=True)
        gradients.append(sum_to_shape(np.asarray(whole), operand.shape))
    return {"first": gradients} if is_list else dict(zip(named, gradients, strict=True))


def _einsum_axes(equation: str, **arguments: Any) -> Axes:
    if isinstance(arguments["first"], list | tuple):
        return {}
    named = _named_operands(arguments)
    terms, result = _subscripts(equation, list(named.values()))
    sized = [list(zip(term, x.shape, strict=True)) for term, x in zip(terms, named.values(), strict=True)]
    sizes = {letter: max(size for axes in sized for own, size in axes if own == letter) for letter in result}
    labels = [tuple(letter if sizes.get(letter) == size else None for letter, size in axes) for axes in sized]
    return {RESULT: tuple(result), **dict(zip(named, labels, strict=True))}


REFERENCES = {
    "matmul": Reference(_matmul, _matmul_backward, _matmul_axes, rounds_inside=True),
    "linear": _linear(is_transposed=False),
    "transposed_linear": _linear(is_transposed=True),
    "addmm": _adding_product(
        lambda mat1, mat2, input=None, beta=1, alpha=1: _add_product(input, mat1, mat2, beta, alpha), "mat1", "mat2"
    ),
    "baddbmm": _adding_product(
        lambda batch1, batch2, input=None, beta=1, alpha=1: _add_product(input, batch1, batch2, beta, alpha),
        "batch1",
        "batch2",
    ),
    "addmv": _adding_product(
        lambda mat, vec, input=None, beta=1, alpha=1: _add_product(input, mat, vec, beta, alpha), "mat", "vec"
    ),
    "outer": Reference(
        lambda input, other: np.outer(input, other),
        lambda gradient, input, other: {"input": gradient @ other, "other": input @ gradient},
        lambda: {"input": ("row",), "other": ("column",), RESULT: ("row", "column")},
    ),
    "einsum": Reference(_einsum, _einsum_backward, _einsum_axes, rounds_inside=True),
}
