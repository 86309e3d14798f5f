"""The references of products, norms, reductions and attention give PyTorch's values and gradients."""

import numpy as np
import pytest
from against_torch import case, check, constant, integers, normal, reference_of, torch

X, MATRIX, ROW, IMAGE = normal(3, 4, 5), normal(6, 5), normal(5), normal(3, 4, 5, 6)
WEIGHT, BIAS, MEAN, VARIANCE = normal(4), normal(4, seed=1), constant(normal(4, seed=2)), constant(normal(4) ** 2)
Q, K, V = normal(3, 4, 5, 8), normal(3, 4, 6, 8), normal(3, 4, 6, 7)
SEEN = (normal(3, 1, 5, 6) > 0) | np.eye(5, 6, dtype=bool)
SDPA = "Functional.scaled_dot_product_attention"

PRODUCTS = [
    case("Functional.linear", X, MATRIX, normal(6)),
    case("Functional.linear", ROW, weight=MATRIX),
    *(
        case("Torch.matmul", a, b)
        for a in (ROW, MATRIX, X, normal(2, 1, 4, 5))
        for b in (ROW, MATRIX.T, normal(3, 5, 2))
    ),
    case("Torch.mm", MATRIX, mat2=MATRIX.T),
    case("Torch.bmm", X, normal(3, 5, 2)),
    case("Tensor.__rmatmul__", MATRIX.T, X),
    case("Torch.mv", MATRIX, vec=ROW),
    case("Torch.dot", ROW, ROW + 1),
    case("Torch.outer", ROW, WEIGHT),
    case("Torch.addmm", WEIGHT, MATRIX, normal(5, 4), beta=0.5, alpha=2),
    case("Torch.addmv", normal(6), MATRIX, ROW),
    case("Torch.baddbmm", normal(3, 1, 2), X, normal(3, 5, 2)),
    case("Torch.baddbmm", constant(np.full((3, 4, 2), np.nan)), X, normal(3, 5, 2), beta=0, alpha=0.3),
    case("Torch.einsum", "bhqd,bhkd->bhqk", Q, K),
    case("Torch.einsum", "bhqd,bhkd->bhqk", Q, K[:, :1]),
    case("Torch.einsum", "...d, nd", X, MATRIX),
    case("Torch.einsum", "abc,c,b->a", X, ROW, WEIGHT),
    case("Torch.einsum", "abc,d->cd", [X, WEIGHT]),
]
NORMS = [
    *(case(f"Functional.{name}", X, dim) for name in ("softmax", "log_softmax", "softmin") for dim in (-1, 1)),
    case("Tensor.softmax", np.where(SEEN, Q[..., :6], -np.inf), -1, torch.float64),
    case("Torch.logsumexp", X, (0, 2)),
    case("Torch.logsumexp", X, 1, keepdim=True),
    case("Functional.layer_norm", X, (5,), ROW, ROW + 1, 1e-3),
    case("Torch.layer_norm", X, (4, 5)),
    case("Functional.rms_norm", X, (5,), ROW, 1e-3),
    case("Functional.rms_norm", X, [4, 5], eps=1e-6),
    case("Functional.group_norm", IMAGE, 2, WEIGHT, BIAS),
    case("Functional.batch_norm", IMAGE, MEAN, VARIANCE, WEIGHT, BIAS),
    case("Functional.batch_norm", X[..., 0], None, None, training=True),
    case("Torch.batch_norm", IMAGE, WEIGHT, BIAS, MEAN, VARIANCE, True, 0.1, 1e-3, False),
    case("Functional.instance_norm", IMAGE, weight=WEIGHT, bias=BIAS),
    case("Functional.normalize", X),
    case("Functional.normalize", X, 1, -1, 4.0),
]
REDUCTIONS = [
    *(
        case(f"Torch.{name}", X, **options)
        for name in ("sum", "mean", "var", "std", "amax", "amin", "norm", "vector_norm")
        for options in ({}, {"dim": -1, "keepdim": True}, {"dim": (0, 2)})
    ),
    *(case(f"Torch.{name}", X > 1, *dim) for name in ("any", "all", "count_nonzero", "sum") for dim in ((), (1,))),
    *(case("Tensor.norm", X, p, 1) for p in (1, 3, np.inf, "fro")),
    case("Tensor.norm", MATRIX, 2),
    case("Torch.vector_norm", X, ord=1),
    case("Tensor.sum", X, axis=1, keepdims=True),
    case("Torch.sum", np.array(2.0), 0),
    case("Torch.amax", X.round(), 1),
    case("Torch.var", X, False),
    case("Torch.var", X, 1, False, True),
    case("Torch.std", X, 1, correction=2),
    case("Torch.cumsum", X, 1),
    case("Torch.cumsum", integers(2, 3, 4) > 0, -1),
]
ATTENTION = [
    case(SDPA, Q, K, V),
    case(SDPA, Q[0], K[0], V[0], scale=0.7),
    case(SDPA, Q, K, V, SEEN),
    case(SDPA, Q, K, V, attn_mask=normal(5, 6)),
    case(SDPA, Q, K, V, None, 0.0, True),
    case(SDPA, Q, K[:, :2], V[:, :2], SEEN, enable_gqa=True),
    case(SDPA, Q, K[:, :1], V[:, :1], enable_gqa=True),
]


@pytest.mark.parametrize(("operator", "args", "kwargs"), [*PRODUCTS, *NORMS, *REDUCTIONS, *ATTENTION])
def test_the_reference_agrees_with_pytorch(operator, args, kwargs):
    check(operator, args, kwargs)


@pytest.mark.parametrize("hidden", [False, -np.inf, -65504.0, -3e38])
def test_a_query_that_sees_no_key_may_give_anything_and_affects_no_other(hidden):
    mask = np.ones((5, 6), bool) if hidden is False else np.zeros((5, 6))
    mask[2] = hidden
    reference, gradient = reference_of(SDPA), normal(3, 4, 5, 7) * (np.arange(5) != 2)[:, None]

    result = reference.forward(query=Q, key=K, value=V, attn_mask=mask)
    gradients = reference.backward(gradient, result, query=Q, key=K, value=V, attn_mask=mask)

    assert np.isnan(result[:, :, 2]).all()
    assert np.isfinite(np.delete(result, 2, 2)).all()
    assert np.isfinite(gradients["key"]).all()
