"""Elementwise references give PyTorch's values and gradients, on tensors and on flat samples."""

import math

import numpy as np
import pytest
from against_torch import assert_close, by_name, case, check, constant, integers, normal, recorded, reference_of, torch

from msprobe.operators.references.reference import NotComputable
from msprobe.operators.references.special import erf, erfc
from msprobe.operators.table import find_operator

X, Y, ROW, COLUMN = 3 * normal(4, 5), normal(4, 5, seed=1), normal(5), normal(4, 1)
POSITIVE, UNIT, MASK, WHOLE = abs(X) + 1, 1 / (1 + np.exp(Y)), Y > 0, integers(19, 4, 5) - 9
ODD = np.array([1.5, np.nan, np.inf, -np.inf, 0.0])

UNARY = """neg abs square deg2rad rad2deg reciprocal exp exp2 expm1 sin cos tan atan sinh cosh asinh erf erfc round
    floor ceil trunc sign frac signbit sigmoid tanh relu clone positive zeros_like ones_like"""
ACTIVATIONS = """logsigmoid softsign tanhshrink gelu silu mish selu elu celu softplus relu6 hardswish hardsigmoid
    leaky_relu hardtanh softshrink hardshrink"""
BINARY = """add sub rsub mul div maximum minimum fmax fmin copysign atan2 hypot logaddexp eq ne gt ge lt le isclose
    floor_divide remainder fmod logical_and logical_or logical_xor"""
CASES = [
    *(case(f"Torch.{name}", X) for name in UNARY.split()),
    *(case(f"Functional.{name}", X) for name in ACTIVATIONS.split()),
    *(case(f"Torch.{name}", COLUMN, ROW) for name in BINARY.split()),
    *(case(f"Torch.{name}", POSITIVE) for name in ("sqrt", "rsqrt", "log", "log2", "log10", "log1p", "acosh")),
    *(case(f"Torch.{name}", UNIT) for name in ("asin", "arccos", "atanh", "logit")),
    *(case(f"Torch.{name}", ODD) for name in ("isnan", "isinf", "isfinite", "isposinf", "isneginf", "logical_not")),
    *(
        case(f"Tensor.__{name}__", POSITIVE, 2.5)
        for name in ("radd", "rsub", "rmul", "rtruediv", "rpow", "pow", "rfloordiv")
    ),
    *(case(f"Tensor.__{name}__", MASK, X > 0) for name in ("and", "or", "xor", "add", "mul")),
    *(case(f"Tensor.{name}", X) for name in ("float", "double", "long", "int", "bool", "contiguous", "cpu", "zero_")),
    *(case("Torch.div", x, y, rounding_mode=mode) for x, y in ((X, Y), (WHOLE, 4)) for mode in ("floor", "trunc")),
    case("Tensor.__rmod__", constant(X), 2.5),
    case("Tensor.__invert__", MASK),
    case("Tensor.__truediv__", WHOLE, 4),
    case("Tensor.add_", X, Y, alpha=-0.1),
    case("Torch.sub", X, other=ROW, alpha=2),
    case("Torch.rsub", X, other=ROW, alpha=2),
    case("Torch.pow", POSITIVE, Y),
    case("Torch.pow", 2, X),
    case("Torch.pow", X.round(), 0),
    case("Torch.xlogy", UNIT, POSITIVE),
    case("Torch.logit", UNIT, 0.3),
    case("Torch.round", X, decimals=1),
    case("Torch.lerp", X, Y, ROW),
    case("Torch.addcmul", X, Y, ROW, value=0.5),
    case("Torch.addcdiv", X, Y, ROW, value=-0.5),
    case("Torch.clamp", X.round(), -1, 2),
    case("Torch.clamp", X, Y, ROW),
    case("Tensor.clamp", X, max=ROW),
    case("Torch.clamp_min", X, 0),
    case("Torch.clamp_max", X, 0),
    case("Torch.maximum", X.round(), Y.round()),
    case("Torch.nan_to_num", ODD, 1.0, 2.0, -3.0),
    case("Torch.where", MASK, X, ROW),
    case("Torch.where", MASK, 1.0, X),
    case("Tensor.where", X, MASK, ROW),
    case("Tensor.masked_fill", X, MASK[0], -math.inf),
    case("Tensor.masked_fill", X, MASK, np.array(2.0)),
    case("Tensor.to", X, torch.float32),
    case("Tensor.to", X, "cpu", torch.int64),
    case("Tensor.to", X, dtype=torch.bool, device="cpu"),
    case("Tensor.type_as", X, WHOLE),
    case("Tensor.copy_", X, ROW),
    case("Tensor.copy_", WHOLE, X),
    case("Tensor.fill_", X, 2),
    case("Torch.full_like", WHOLE, 2.5, dtype=torch.float64),
    case("Functional.gelu", X, approximate="tanh"),
    case("Functional.elu", X, 0.5),
    case("Functional.celu", X, 0.5),
    case("Functional.softplus", X, 2, 3),
    case("Functional.leaky_relu", X, 0.2, False),
    case("Functional.threshold", X, 0.5, 7.0),
    case("Functional.dropout", X, 0.0),
    case("Functional.dropout", X, 0.5, training=False),
    case("Torch.dropout", X, 0.5, train=False),
]


@pytest.mark.parametrize(("operator", "args", "kwargs"), CASES)
def test_the_reference_agrees_with_pytorch(operator, args, kwargs):
    check(operator, args, kwargs)


@pytest.mark.parametrize(("operator", "args", "kwargs"), CASES)
def test_samples_of_the_operands_give_a_sample_of_the_result(operator, args, kwargs):
    reference, arguments = reference_of(operator), recorded(by_name(operator, args, kwargs))
    result = reference.forward(**arguments)

    def sample(x):
        return np.broadcast_to(x, result.shape).ravel()[::3] if type(x) is np.ndarray else x

    assert find_operator(operator).is_elementwise
    assert_close(reference.forward(**{name: sample(x) for name, x in arguments.items()}), sample(result))


def test_erf_keeps_twelve_digits_near_zero_and_in_the_tail():
    points = np.concatenate([np.linspace(-25, 25, 2001), np.geomspace(1e-30, 1, 500), [np.inf, -np.inf]])

    np.testing.assert_allclose(erf(points), list(map(math.erf, points)), rtol=1e-12)
    np.testing.assert_allclose(erfc(points), list(map(math.erfc, points)), rtol=1e-12)


def test_an_infinity_may_turn_into_any_integer():
    assert_close(reference_of("Tensor.long").forward(input=ODD), np.array([1, np.nan, np.nan, np.nan, 0]))


def test_a_gradient_comes_from_the_recorded_result_where_pytorch_uses_that():
    gradients = reference_of("Torch.sigmoid").backward(np.ones(1), np.ones(1), input=np.array([8.0]))

    assert gradients["input"] == 0


@pytest.mark.parametrize(
    ("operator", "arguments"),
    [
        ("Functional.dropout", {"input": X, "p": 0.1}),
        ("Functional.gelu", {"input": X, "approximate": True}),
        ("Torch.where", {"condition": MASK}),
        ("Torch.add", {"input": X, "other": Y, "saturate": True}),
        ("Torch.add", {"input": X, "other": Y.T}),
        ("Torch.det", {"input": X}),
    ],
)
def test_what_a_reference_does_not_cover_is_refused(operator, arguments):
    with pytest.raises(NotComputable):
        reference_of(operator).forward(**arguments)
