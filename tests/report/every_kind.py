"""For each kind of finding, a short run with one fault of that kind; and runs with rows that are easy to hide."""

import numpy as np
from dump_builder import record_pair

from msprobe.comparison.results import Kind

MODULE = "Module.block.Block.forward.0"
SOURCE = "y = self.step(x)"
X, W, G = np.random.default_rng(0).standard_normal((3, 32, 32)).astype(np.float32)


def _call(name, inputs, output):
    """`inputs` and `output` are each the target's and the bench's."""

    def record(dump, is_target):
        given, y = inputs[not is_target], output[not is_target]
        dump.forward(f"{name}.0.forward", given, [y], parent=MODULE, line=SOURCE)
        dump.forward("Torch.neg.0.forward", [y], [-y], parent=MODULE)

    return record


def _tanh(corrupted):
    return _call("Torch.tanh", ([X], [X]), (corrupted, np.tanh(X)))


def _with(index, value):
    y = np.tanh(X)
    y[index] = value
    return y


def _dropout(seed):
    return X * (np.random.default_rng(seed).random(X.shape) < 0.5) * np.float32(2)


def _wrong_gradient(dump, is_target):
    dump.forward("Torch.matmul.0.forward", [X, W], [X @ W], parent=MODULE, line=SOURCE)
    dump.backward("Torch.matmul.0.backward", [G], [G @ (W if is_target else W.T)])


def _extra_call(dump, is_target):
    if is_target:
        dump.forward("Torch.mul.0.forward", [X, 0.5], [X / 2], parent=MODULE, line=SOURCE)
    x = X / 2 if is_target else X
    dump.forward("Torch.neg.0.forward", [x], [-x], parent=MODULE)


SCENES = {
    Kind.CALLS: _extra_call,
    Kind.WEIGHTS: _call("Functional.linear", ([X, G], [X, W]), (X @ G.T, X @ W.T)),
    Kind.DATA: _call("Torch.tanh", ([G], [X]), (np.tanh(G), np.tanh(X))),
    Kind.ARGUMENT: _call("Torch.mul", ([X, 3.0], [X, 2.0]), (X * 3, X * 2)),
    Kind.RANDOM_STATE: _call("Functional.dropout", ([X, 0.5, True],) * 2, (_dropout(1), _dropout(2))),
    Kind.NONFINITE: _tanh(_with((3, 5), np.nan)),
    Kind.SHAPE: _tanh(np.tanh(X)[1:]),
    Kind.DTYPE: _tanh(np.tanh(X).astype(np.int64)),
    Kind.PRECISION: _tanh(np.tanh(X).astype(np.float16).astype(np.float32)),
    Kind.SCALE: _tanh(np.tanh(X) * 2),
    Kind.OFFSET: _tanh(np.tanh(X) + 1),
    Kind.PERMUTED: _tanh(np.tanh(X).T.copy()),
    Kind.REGION: _tanh(_with(np.s_[:, 24:], 0)),
    Kind.GRADIENT: _wrong_gradient,
    Kind.UNEXPLAINED: _tanh(np.tanh(X) + G / 10),
}


def cancelling_layers(dump, is_target):
    """In both layers a sum whose terms cancel is 100% off, and passes. The second also fails and warns."""
    for layer in (16, 17):
        module = f"Module.model.language_model.decoder.layers.{layer}.self_attention.core.Attention.forward.0"
        x = np.array([[layer, -layer, 1e-7]] * 8, np.float32)
        rest = np.full(8, layer * 1e-8 * (1 + is_target), np.float32)
        dump.forward(f"Torch.sum.{layer}.forward", [x, 1], [rest], parent=module)
        if layer == 16:
            dump.forward(module, [x], [x, rest])
    y = np.tanh(X) * np.float32(1.01 if is_target else 1)
    dump.forward("Torch.tanh.0.forward", [X], [y], parent=module)
    dump.forward(module, [X], [y], {"mask": W if is_target else None})


def unchecked_rows(count):
    """A run with `count` rows that warn: the target has a tensor where the bench has None."""

    def record(dump, is_target):
        x = np.ones(1, np.float32)
        for number in range(count):
            dump.forward(f"Torch.add.{number}.forward", [x, x if is_target else None], [x])

    return record


def record_kind(folder, kind):
    return record_pair(folder, SCENES[kind])


def one_wrong_epsilon(dump, is_target):
    """Five layers each add another epsilon at one line."""
    epsilon = 1e-2 if is_target else 1e-5
    x = X
    for layer in range(5):
        dump.forward(
            f"Torch.add.{layer}.forward", [x, epsilon], [x := x + np.float32(epsilon)], line="v = v + self.eps"
        )


def record_update(folder, mode="tensor", rate=0.5):
    """Two steps of two layers. The bench's learning rate is 0.01, and the target's is `rate`."""
    for step in range(2):

        def record(dump, is_target, step=step):
            x = X
            for name, start in (("first", W), ("second", W.T / 2)):
                weight = start - np.float32(step * (rate if is_target else 0.01)) * G
                call = f"Module.{name}.Linear.forward.0"
                dump.forward(call, [x], [x := x @ weight.T], parameters={"weight": weight}, line=SOURCE)

        sides = record_pair(folder, record, mode, f"step{step}/rank0")
    return sides
