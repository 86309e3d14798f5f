import json

import numpy as np
import pytest

import msprobe
from msprobe.core import SingleSave
from msprobe.mindspore import PrecisionDebugger, named_values, save, save_grad, step
from msprobe.mindspore.common.utils import MsprobeInitStep, MsprobeStep

mindspore = pytest.importorskip("mindspore")
nn, Tensor = mindspore.nn, mindspore.Tensor


def test_values_and_gradients_are_saved_by_step(tmp_path, monkeypatch):
    def loss_of(x):
        save(tmp_path, "x", {"both": [x, x + 1]})
        return (save_grad(tmp_path, "y", x * 2) ** 2).sum()

    monkeypatch.setattr(named_values, "_step", 0)
    gradients = [mindspore.grad(loss_of)(Tensor([value])).item() for value in (1.0, 2.0)]
    step()
    save(tmp_path, "x", Tensor([5]))

    assert gradients == [8, 16]
    assert {path.relative_to(tmp_path).as_posix(): np.load(path).item() for path in tmp_path.rglob("*.npy")} == {
        "step0/rank0/x.both.0_float32_0.npy": 1,
        "step0/rank0/x.both.1_float32_0.npy": 2,
        "step0/rank0/y_grad_float32_0.npy": 4,
        "step0/rank0/x.both.0_float32_1.npy": 2,
        "step0/rank0/x.both.1_float32_1.npy": 3,
        "step0/rank0/y_grad_float32_1.npy": 8,
        "step1/rank0/x_int64_0.npy": 5,
    }


def test_single_save_keeps_bfloat16(tmp_path, monkeypatch):
    monkeypatch.setattr(SingleSave, "_instance", None)
    SingleSave(tmp_path, fmk="mindspore").save({"x": Tensor([1.5, -2.0]).astype(mindspore.bfloat16)})

    assert msprobe.load(tmp_path / "data/x/step0/rank0/micro_step0/x.pt").tolist() == [1.5, -2]


@pytest.mark.slow
def test_the_callback_records_each_training_step(tmp_path):
    network = nn.SequentialCell([nn.Dense(2, 2), nn.Tanh()])
    rows = np.ones((4, 2), np.float32)
    batches = mindspore.dataset.NumpySlicesDataset((rows, rows), ["data", "label"], shuffle=False).batch(2)
    trainer = mindspore.train.Model(network, nn.MSELoss(), nn.SGD(network.trainable_params(), 0.1))
    try:
        trainer.train(1, batches, callbacks=[MsprobeStep(PrecisionDebugger(dump_path=tmp_path, level="L0"))])
    finally:
        PrecisionDebugger.close()

    dumps = [json.loads(path.read_text()) for path in tmp_path.glob("step*/*/dump.json")]
    assert len(dumps) == 2
    assert all("incomplete" not in dump and "Cell.1.Tanh.backward.0" in dump["data"] for dump in dumps)


def test_what_needs_graph_mode_says_what_to_do_instead(tmp_path):
    with pytest.raises(msprobe.UserError, match="set_init_step"):
        MsprobeInitStep()
    mindspore.set_context(mode=mindspore.GRAPH_MODE)
    try:
        with pytest.raises(msprobe.UserError, match="PyNative"):
            save(tmp_path, "x", Tensor([1.0]))
    finally:
        mindspore.set_context(mode=mindspore.PYNATIVE_MODE)
