"""Names that we take for one operator give the same values in the real frameworks."""

import numpy as np
import pytest

from msprobe.operators.table import common_name, family_of


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


X, Y, ROW, IMAGE = normal(4, 4), normal(4, 4, seed=1), normal(4, seed=2), normal(1, 2, 4, 4)
INDICES = np.arange(16).reshape(4, 4) * 3 % 4

# MindSpore's name, PyTorch's, and the arguments of both. A pair of lists gives each side its own.
CALLS = [
    ("Primitive.BiasAdd", "Torch.add", [X, ROW]),
    ("Primitive.AddExt", "Torch.add", [X, Y]),
    ("Primitive.RealDiv", "Torch.div", [X, Y]),
    ("Primitive.FloorMod", "Torch.remainder", [X, Y]),
    ("Primitive.Rint", "Torch.round", [X]),
    ("Primitive.ReduceMean", "Torch.mean", [X, 1]),
    ("Primitive.ReduceSum", "Torch.sum", [X, 1]),
    ("Primitive.BatchMatMul", "Torch.matmul", [IMAGE, IMAGE]),
    ("Primitive.MatrixDeterminant", "Torch.det", [X]),
    ("Primitive.MatrixInverse", "Torch.inverse", [X]),
    ("Primitive.HSwish", "Functional.hardswish", [X]),
    ("Primitive.HSigmoid", "Functional.hardsigmoid", [X]),
    ("Primitive.HShrink", "Functional.hardshrink", [X]),
    ("Primitive.GatherD", "Torch.gather", [X, 1, INDICES]),
    ("Primitive.ExpandDims", "Torch.unsqueeze", [X, 1]),
    ("Primitive.Transpose", "Torch.permute", [X, (1, 0)]),
    ("Primitive.ArgMaxWithValue", "Torch.max", ([X], [X, 0])),
    ("Primitive.L2Normalize", "Functional.normalize", ([X], [X, 2, 0])),
    ("Primitive.EmbeddingLookup", "Functional.embedding", ([X, INDICES, 0], [INDICES, X])),
    ("Functional.dense", "Functional.linear", [X, Y, ROW]),
    ("Functional.bidense", "Functional.bilinear", [X, Y, IMAGE[0]]),
    ("Functional.equal", "Torch.eq", [X, X.T.copy()]),
    ("Functional.not_equal", "Torch.ne", [X, X.T.copy()]),
    ("Functional.tensor_ge", "Torch.ge", [X, Y]),
    ("Functional.clip_by_value", "Torch.clamp", [X, -0.5, 0.5]),
    ("Functional.swapaxes", "Torch.transpose", [X, 0, 1]),
    ("Functional.gather_elements", "Torch.gather", [X, 0, INDICES]),
    ("Functional.unstack", "Torch.unbind", [X]),
    ("Functional.reverse", "Torch.flip", [X, (1,)]),
    ("Functional.repeat_elements", "Torch.repeat_interleave", [X, 2, 0]),
]


@pytest.mark.parametrize(("ours", "theirs"), [call[:2] for call in CALLS])
def test_both_names_are_one_operator(ours, theirs):
    assert (common_name(ours), family_of(ours)) == (common_name(theirs), family_of(theirs))


def test_an_affix_is_never_the_whole_name():
    names = ["Primitive.View", "Primitive.ReduceScatter", "Primitive.Scatter", "Primitive.Reduce"]

    assert list(map(common_name, names)) == ["reshape", "reducescatter", "scatter", "reduce"]


@pytest.mark.parametrize(("ours", "theirs", "arguments"), CALLS, ids=[call[0] for call in CALLS])
def test_both_frameworks_compute_the_same(ours, theirs, arguments):
    mindspore, torch = pytest.importorskip("mindspore"), pytest.importorskip("torch")
    kind, name = ours.split(".")
    kernel = getattr(mindspore.ops, name, None) or getattr(mindspore.ops.auto_generate, name)
    api = getattr(torch if theirs.startswith("Torch") else torch.nn.functional, theirs.split(".")[1])
    sides = [(kernel() if kind == "Primitive" else kernel, mindspore.Tensor), (api, torch.tensor)]

    results = []
    for (call, wrap), given in zip(sides, arguments if type(arguments) is tuple else [arguments] * 2, strict=True):
        result = call(*(wrap(x) if type(x) is np.ndarray else x for x in given))
        results.append([x.numpy() for x in (result if isinstance(result, tuple) else [result])])

    target, bench = (sorted(side, key=lambda x: x.dtype.kind) for side in results)
    np.testing.assert_allclose(np.array(target, float), np.array(bench, float), rtol=1e-4, atol=1e-5)
