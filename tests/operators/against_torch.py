"""Holding a reference against PyTorch in float64: its result, its gradients, and its parts when cut by `axes`."""

from types import SimpleNamespace

import numpy as np
import pytest

from msprobe.dump.model import Call, Phase, Role, Value
from msprobe.operators import references
from msprobe.operators.arguments import argument_of
from msprobe.operators.references.reference import RESULT
from msprobe.operators.table import find_operator

torch = pytest.importorskip("torch")
NAMESPACES = {"Torch": torch, "Tensor": torch.Tensor, "Functional": torch.nn.functional, "Aten": torch.ops.aten}
FLOAT32_SLOPES = {"hardsigmoid"}  # PyTorch has its 1 / 6 in float32


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def integers(high, *shape):
    return np.random.default_rng(shape).integers(high, size=shape)


def case(operator, *args, **kwargs):
    return pytest.param(operator, args, kwargs, id=operator)


def by_name(operator, args, kwargs):
    """Name the arguments as those of a recorded call are named."""
    call = Call(operator, operator, 0, Phase.FORWARD, [])
    given = [*enumerate(args), *kwargs.items()]
    return {argument_of(call, Value("", f"input.{key}", Role.INPUT, None)): value for key, value in given}


def reference_of(operator):
    return references.load(find_operator(operator))


def check(operator, args, kwargs, function=None):
    """`function` stands in for an operator that PyTorch lacks."""
    namespace, name = operator.split(".")
    function = function or getattr(NAMESPACES[namespace], name, None) or getattr(torch.linalg, name)
    reference, arguments = reference_of(operator), recorded(by_name(operator, args, kwargs))
    can_derive = reference.backward is not None and not (name.endswith("_") and not name.endswith("__"))
    args, kwargs = to_torch(args, can_derive), to_torch(kwargs, can_derive)
    expected = as_tuple(function(*args, **kwargs))

    results = as_tuple(reference.forward(**arguments))
    assert type(results[0]) is np.ndarray
    for result, wanted in zip(results, expected, strict=False):
        if result is not None:
            assert_close(result, wanted.detach().numpy())

    gradient, gradients = normal(*results[0].shape, seed=9).astype(np.float32).astype(float), {}
    if expected[0].requires_grad:
        expected[0].backward(torch.tensor(gradient).to(expected[0].dtype))
        gradients = reference.backward(gradient, results[0], **arguments)
        for key, given in by_name(operator, args, kwargs).items():
            pairs = (
                zip(given, gradients.get(key, ()), strict=False)
                if type(given) is list
                else [(given, gradients.get(key))]
            )
            for tensor, ours in pairs:
                if getattr(tensor, "grad", None) is not None:
                    assert ours is not None, f"no gradient for {key}"
                    is_unsummed = find_operator(operator).is_elementwise
                    ours = torch.tensor(ours).sum_to_size(tensor.shape).numpy() if is_unsummed else ours
                    assert_close(ours, tensor.grad.numpy().astype(np.float32 if name in FLOAT32_SLOPES else float))
    if reference.axes:
        check_cuts(reference, arguments, results[0], gradient, gradients, find_operator(operator).is_elementwise)


def check_cuts(reference, arguments, result, gradient, gradients, is_elementwise):
    shapes = {k: SimpleNamespace(shape=x.shape, ndim=x.ndim) for k, x in arguments.items() if type(x) is np.ndarray}
    axes = reference.axes(**arguments | shapes)
    assert {label for labels in axes.values() for label in labels} <= {None, *axes.get(RESULT, ())}
    for label, size in zip(axes.get(RESULT, ()), result.shape, strict=RESULT in axes):
        if label is None:
            continue

        def cut(array, key, label=label, size=size):
            for axis, own in enumerate(axes.get(key, ())):
                array = array.take([size - 1, 0][: max(size - 1, 1)], axis) if own == label else array
            return array

        part = {key: cut(value, key) for key, value in arguments.items()}
        assert_close(as_tuple(reference.forward(**part))[0], cut(result, RESULT))
        of_part = reference.backward(cut(gradient, RESULT), cut(result, RESULT), **part) if gradients else {}
        for key, whole in gradients.items():
            if label in axes.get(key, ()):
                assert_close(of_part[key], cut(whole, RESULT if is_elementwise else key))


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    tolerance = 1e-6 if expected.dtype == np.float32 else 1e-10
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=tolerance, atol=tolerance / 100)


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def recorded(arguments):
    return {key: str(value) if isinstance(value, torch.dtype) else value for key, value in arguments.items()}


def to_torch(value, requires_grad):
    if type(value) is np.ndarray:
        is_constant = value.dtype.kind != "f" or not value.flags.writeable
        return torch.tensor(value, requires_grad=requires_grad and not is_constant)
    if type(value) is dict:
        return {key: to_torch(item, requires_grad) for key, item in value.items()}
    return type(value)(to_torch(item, requires_grad) for item in value) if type(value) in (list, tuple) else value


def constant(array):
    """Mark an array for which PyTorch has no gradient."""
    array = array.copy()
    array.flags.writeable = False
    return array
