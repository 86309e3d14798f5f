import json

import numpy as np
import pytest

from msprobe import UserError
from msprobe.mindspore import PrecisionDebugger, seed_all

mindspore = pytest.importorskip("mindspore")
nn, ops, Tensor = mindspore.nn, mindspore.ops, mindspore.Tensor


@pytest.fixture
def record(tmp_path):
    def record(work, model=None, task="tensor", level=None):
        debugger = PrecisionDebugger(task=task, level=level or ("L1" if model is None else "mix"), dump_path=tmp_path)
        with debugger.start(model):
            result = work()
        debugger.close()
        (path,) = tmp_path.glob("step0/*/d*.json")
        return result, json.loads(path.read_text())

    yield record
    PrecisionDebugger.close()


def stored(dump, leaf):
    return np.load(f"{dump['dump_data_dir']}/{leaf['data_name']}").tolist()


def new_model():
    seed_all(0)
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2, 2), nn.Flatten(), nn.Dense(64, 6)]
    return nn.SequentialCell([*layers, nn.GELU(), nn.Dense(6, 4)]).set_train()


def train(model):
    def loss_of(images):
        left, right = ops.split(model(images), 2, 1)
        total = left * right + left
        total += mindspore.mint.tanh(right.swapaxes(0, 1)).T
        return ops.cross_entropy(total, Tensor([0, 1], mindspore.int32))

    optimizer = nn.SGD(model.trainable_params(), 0.1)
    for _ in range(2):
        images = Tensor(np.random.default_rng(0).normal(size=(2, 3, 8, 8)), mindspore.float32)
        optimizer(mindspore.value_and_grad(loss_of, None, optimizer.parameters)(images)[1])
    return [parameter.asnumpy().tobytes() for parameter in model.get_parameters()]


@pytest.mark.parametrize("task", ["tensor", "statistics"])
def test_recording_changes_no_bit_and_leaves_nothing_behind(record, task):
    plain, model = train(new_model()), new_model()
    functions = ops.tanh, Tensor.__add__, nn.Cell.__call__

    recorded, dump = record(lambda: train(model), model, task)

    assert recorded == plain and "incomplete" not in dump and functions == (ops.tanh, Tensor.__add__, nn.Cell.__call__)
    wanted = [
        "Cell.0.Conv2d.parameters_grad.1",
        "Cell.6.GELU.backward.1",
        "Mint.tanh.1.backward",
        "Jit.construct.0.forward",
    ]
    assert set(wanted) <= set(dump["data"]) and "mindspore.jit" in dump["omitted"][0]


def test_each_call_has_its_own_share_of_a_gradient(record):
    def work():
        return mindspore.grad(lambda x: (ops.square(x) + x * 3).sum())(Tensor([1.0, 2.0]))

    _, dump = record(work)

    shares = [dump["data"][f"{name}.0.backward"]["output"][0] for name in ("Functional.square", "Tensor.__mul__")]
    assert [stored(dump, leaf) for leaf in shares] == [[2, 4], [3, 3]]


class Scaled(nn.Cell):
    def __init__(self):
        super().__init__()
        self.inner = nn.ReLU()

    def construct(self, x):
        return self.inner(x) * 3


@pytest.mark.parametrize("is_given_to_grad", [True, False])
def test_the_root_has_a_backward_record(record, is_given_to_grad):
    model = Scaled()
    gradient_of = mindspore.grad(model if is_given_to_grad else lambda x: model(x))

    _, dump = record(lambda: gradient_of(Tensor([1.0, -2.0])), model, level="L0")

    backward = dump["data"]["Cell.root.Scaled.backward.0"]
    assert [stored(dump, backward[side][0]) for side in ("input", "output")] == [[1, 1], [3, 0]]


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_what_the_root_computes_by_itself_is_recorded_once(record, level):
    model = Scaled()

    _, dump = record(lambda: model(Tensor([1.0, -2.0])), model, level=level)

    results = {name: stored(dump, call["output"][0]) for name, call in dump["data"].items()}
    wanted = "Cell.root.Scaled.forward.0" if level == "L0" else "Tensor.__mul__.0.forward"
    assert [name for name, result in results.items() if result == [3, 0]] == [wanted]


def test_values_are_written_as_the_original_does(record):
    half = Tensor([1.5, -np.inf]).astype(mindspore.bfloat16)

    _, dump = record(lambda: (ops.isinf(half.astype(mindspore.float32)), half + half, ops.cumsum(Tensor([1, 2]), 0)))

    leaf = dump["data"]["Tensor.__add__.0.forward"]["input_args"][0]
    assert (leaf["dtype"], leaf["Max"], leaf["nonfinite"], stored(dump, leaf)) == (
        "BFloat16",
        1.5,
        [0, 0, 1],
        [1.5, -np.inf],
    )
    assert dump["data"]["Functional.isinf.0.forward"]["output"][0]["Max"] is True
    assert dump["data"]["Functional.cumsum.0.forward"]["input_args"][1] == {"type": "int", "value": 0}


def test_save_keeps_a_value_and_its_gradient(record):
    def loss_of(x):
        PrecisionDebugger.save(y := x * 2, "y")
        return (y * 5).sum()

    _, dump = record(lambda: mindspore.grad(loss_of)(Tensor([1.0])), level="debug")

    assert {name: stored(dump, leaf) for name, leaf in dump["data"].items()} == {
        "y.0.debug": [2],
        "y_grad.0.debug": [5],
    }


def test_a_task_of_pytorch_is_refused(tmp_path):
    with pytest.raises(UserError, match="for PyTorch only"):
        PrecisionDebugger(task="grad_probe", dump_path=tmp_path)
