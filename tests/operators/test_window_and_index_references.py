"""The references of convolutions, pooling, losses, lookups and selections give PyTorch's values and gradients."""

import numpy as np
import pytest
from against_torch import case, check, constant, integers, normal, reference_of

from msprobe.operators.references.reference import NotComputable

X, LINE, IMAGE, VOLUME = normal(4, 5), normal(3, 4, 9), normal(3, 4, 7, 8), normal(2, 4, 5, 4, 6)
LABELS, CLASS_WEIGHTS, SHARES = np.array([1, -100, 4, 0]), constant(abs(normal(5))), constant(1 / (1 + X**2))
INDEX = integers(4, 4, 3)

CONVOLUTIONS = [
    case("Functional.conv1d", LINE, normal(6, 4, 3), normal(6), 2, 1),
    case("Functional.conv1d", LINE[0], normal(6, 4, 3), padding="valid"),
    case("Functional.conv2d", IMAGE, normal(6, 2, 3, 2), None, (2, 1), [1, 2], (1, 2), 2),
    case("Functional.conv2d", IMAGE, normal(4, 1, 3, 5), normal(4), padding="same", groups=4),
    case("Functional.conv3d", VOLUME, normal(3, 4, 2, 2, 3), stride=[2]),
    case("Functional.conv_transpose1d", LINE, normal(4, 3, 3), normal(3), 2, 1, 1),
    case("Functional.conv_transpose2d", IMAGE, normal(4, 3, 3, 2), normal(6), (3, 2), (0, 1), (2, 1), 2, (1, 2)),
]
POOLING = [
    *(
        case(f"Functional.{kind}_pool{x.ndim - 2}d", x, *args, **options)
        for kind in ("max", "avg")
        for x in (LINE, IMAGE, VOLUME)
        for args, options in (((2,), {}), ((3, 2, 1), {"ceil_mode": True}), ((2, 2, 1), {"ceil_mode": True}))
    ),
    case("Functional.max_pool2d", IMAGE, (2, 3), 1, dilation=2, return_indices=True),
    case("Functional.avg_pool2d", IMAGE, 3, 2, 1, True, False),
    case("Functional.avg_pool2d", IMAGE[0], 3, divisor_override=2),
    *(case(f"Functional.adaptive_{kind}_pool2d", IMAGE, size) for kind in ("max", "avg") for size in (1, (3, None))),
    *(
        case("Functional.interpolate", IMAGE, mode=mode, **options)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
        for options in ({"scale_factor": 2}, {"size": (5, 11)}, {"scale_factor": 1.7})
    ),
    case("Functional.interpolate", IMAGE, (1, 13), None, "bilinear", True),
    case("Functional.interpolate", LINE, scale_factor=0.6, mode="linear", recompute_scale_factor=True),
]
LOSSES = [
    *(
        case(f"Functional.{name}", X, target, reduction=reduction)
        for reduction in ("none", "mean", "sum")
        for name, target in {"cross_entropy": LABELS, "nll_loss": LABELS, "mse_loss": X[::-1].copy()}.items()
    ),
    case("Functional.cross_entropy", X, LABELS, CLASS_WEIGHTS, label_smoothing=0.1),
    case("Functional.cross_entropy", X, SHARES, CLASS_WEIGHTS, label_smoothing=0.1),
    case("Functional.cross_entropy", LINE, integers(4, 3, 9), ignore_index=2),
    case("Functional.cross_entropy", X[0], np.array(2)),
    case("Functional.cross_entropy", np.where(np.arange(5) == 2, -np.inf, X), LABELS),
    case("Aten.cross_entropy_loss", X, LABELS, None, 2),
    *(case(f"Functional.{name}", X, SHARES) for name in ("l1_loss", "smooth_l1_loss", "huber_loss")),
    case("Functional.smooth_l1_loss", X, SHARES, beta=0.3),
    case("Functional.kl_div", X, SHARES, reduction="batchmean"),
    case("Functional.kl_div", X, SHARES, reduction="sum", log_target=True),
    case("Functional.binary_cross_entropy", 1 / (1 + np.exp(X)), SHARES, CLASS_WEIGHTS),
    case("Functional.binary_cross_entropy_with_logits", X, SHARES, CLASS_WEIGHTS, pos_weight=CLASS_WEIGHTS),
]
INDEXING = [
    case("Functional.embedding", INDEX, X, 1),
    case("Functional.embedding", INDEX, X, scale_grad_by_freq=True),
    case("Torch.embedding", X, INDEX),
    case("Torch.gather", X, -1, INDEX),
    case("Torch.gather", X, 0, INDEX[:2]),
    case("Torch.index_select", LINE, 1, INDEX[:, 0]),
    case("Torch.index_add", LINE, 1, INDEX[:, 0], normal(3, 4, 9), alpha=0.5),
    case("Tensor.index_add", X, -1, INDEX[0], normal(4, 3)),
    case("Torch.take_along_dim", X, INDEX, 1),
    *(
        case("Tensor.__getitem__", LINE, index)
        for index in (1, slice(1, None), (..., None, slice(0, 8, 3)), (slice(None), INDEX), LINE > 0, (0, INDEX))
    ),
    case("Torch.cat", [X, np.zeros(0), X[:, :2]], dim=-1),
    case("Torch.stack", [X, X + 1], 1),
    case("Tensor.repeat", X, 2, 1, 3),
    case("Tensor.repeat", X, repeats=(2, 1)),
    case("Torch.tile", X, (2,)),
    case("Torch.repeat_interleave", X, 2, 1),
    case("Tensor.flip", LINE, 0, 2),
    case("Torch.roll", LINE, (1, -2), (1, 2)),
    case("Torch.roll", X, 3),
    case("Torch.tril", LINE, -1),
    case("Torch.triu", LINE > 0),
    case("Functional.pad", IMAGE, (1, -2, 0, 3), value=2.0),
    *(case("Functional.pad", IMAGE, (1, 2, 0, 3), mode) for mode in ("reflect", "replicate", "circular")),
]
SELECTIONS = [
    *(
        case(f"Torch.{name}", LINE, *args)
        for name in ("max", "min", "argmax", "argmin")
        for args in ((), (1,), (-1, True))
    ),
    case("Torch.max", X, normal(5)),
    case("Torch.min", X, other=normal(4, 1)),
    case("Torch.max", X.round().clip(-1, 1)),
    case("Torch.topk", LINE, 3),
    case("Torch.topk", LINE, 2, 1, False),
    case("Torch.sort", LINE, 1, True),
    case("Torch.argsort", LINE.round(), descending=True, stable=True),
    case("Torch.bucketize", X.round(), np.arange(-1.0, 2), right=True),
    case("Torch.searchsorted", np.sort(X), normal(4, 3)),
]


@pytest.mark.parametrize(("operator", "args", "kwargs"), [*CONVOLUTIONS, *POOLING, *LOSSES, *INDEXING, *SELECTIONS])
def test_the_reference_agrees_with_pytorch(operator, args, kwargs):
    check(operator, args, kwargs)


@pytest.mark.parametrize(
    ("operator", "arguments"),
    [
        ("Torch.max", {"dim": 1}),
        ("Torch.topk", {"k": 1}),
        ("Functional.max_pool1d", {"kernel_size": 4}),
        ("Functional.adaptive_max_pool1d", {"output_size": 1}),
    ],
)
def test_either_of_two_equal_elements_may_get_the_gradient(operator, arguments):
    reference, arguments = reference_of(operator), {"input": np.array([[3.0, 1.0, 3.0, 1.0]]), **arguments}
    result = reference.forward(**arguments)[0].reshape(1, 1)

    gradients = reference.backward(np.ones((1, 1)), result, **arguments)

    np.testing.assert_array_equal(gradients["input"], [[np.nan, 0, np.nan, 0]])


@pytest.mark.parametrize(("operator", "arguments"), [("Torch.topk", {"k": 2}), ("Torch.max", {"dim": 1})])
def test_a_ranking_gives_the_scores_that_the_indices_point_into(operator, arguments):
    reference = reference_of(operator)
    place, scores_of = reference.ranking
    results, (scores, axis) = reference.forward(input=X, **arguments), scores_of(input=X, **arguments)

    picked = np.take_along_axis(scores, results[place].reshape(4, -1), axis)

    np.testing.assert_array_equal(picked.ravel(), results[0].ravel())


@pytest.mark.parametrize("indices", [[0, 1], [0, slice(None), INDEX]])
def test_an_index_that_could_mean_two_things_is_refused(indices):
    with pytest.raises(NotComputable):
        reference_of("Tensor.__getitem__").forward(input=LINE, indices=indices)
