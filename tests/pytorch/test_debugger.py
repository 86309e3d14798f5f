import json
import logging
import os
import random
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from networks import Transformer
from recordings import Recording
from torch import nn

from msprobe.core.errors import UserError
from msprobe.pytorch import PrecisionDebugger, seed_all

X = torch.ones(4, 2)


def layers():
    return nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Tanh(), nn.Linear(2, 2)), nn.ReLU())


def short(names):
    return " ".join(name.partition(".")[2].replace("forward", "f").replace("backward", "b") for name in names)


@pytest.mark.parametrize(
    ("level", "settings", "expected"),
    [
        ("L1", {"list": ["linear.1"]}, "linear.1.f linear.1.b"),
        ("L0", {"list": ["1.Sequential.forward"]}, "1.Sequential.f.0"),
        ("mix", {"list": ["Tanh"]}, "tanh.0.f 1.0.Tanh.f.0 tanh.0.b 1.0.Tanh.b.0"),
        ("L1", {"scope": ["Torch.tanh.0.forward"]}, "tanh.0.f"),
        ("L1", {"scope": ["Tensor.sum.0.forward", "Functional.relu.0.backward"]}, "sum.0.f sum.0.b relu.0.b"),
        ("mix", {"scope": ["Module.2.ReLU.forward.0"]}, "relu.0.f 2.ReLU.f.0"),
        ("mix", {"scope": ["Module.0.Linear.backward.0"]}, "0.Linear.b.0 linear.0.b 0.Linear.parameters_grad.0"),
        ("L1", {"scope": ["Torch.tanh.0.forward", "Tensor.sum.0.forward"], "list": ["linear"]}, "linear.1.f"),
        ("L1", {"data_mode": ["backward"], "list": ["tanh"]}, "tanh.0.b"),
    ],
)
def test_list_and_scope(record, caplog, level, settings, expected):
    model = layers()

    assert short(record(lambda: model(X).sum().backward(), model, level=level, **settings).names) == expected
    assert not [entry for entry in caplog.records if entry.levelno > logging.INFO]


def test_data_mode_is_a_direction_and_a_side(record):
    data = record(lambda: layers()[0](X).sum().backward(), data_mode=["forward", "input"]).data

    assert {name: list(call) for name, call in data.items()} == {
        name: ["input_args", "input_kwargs"] for name in ("Functional.linear.0.forward", "Tensor.sum.0.forward")
    }


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (
            {"list": ["Relu", "tanh"]},
            '"Relu" in "list" is in no call\'s name; of the 4 calls, the nearest are Functional.relu',
        ),
        ({"scope": ["Functional.linear.7.forward"]}, "Functional.linear.0.forward to Functional.linear.1.forward"),
        ({"scope": ["Torch.tanh.0.forward", "Torch.tan.0.forward"]}, '"scope" never closed'),
        ({"scope": ["Torch.tanh.0.forward"], "list": ["relu"]}, "no call is both in"),
    ],
)
def test_a_filter_that_selects_nothing_says_what_there_was(record, caplog, settings, said):
    model = layers()
    record(lambda: model(X), **settings)

    assert said in caplog.text


@pytest.mark.parametrize(
    ("common", "said"),
    [
        ({"step": [7]}, '"step" is [7], and start() was called in steps 0 to 2'),
        ({"rank": [1]}, 'nothing is recorded: "rank" is [1], and this job has a single process'),
    ],
)
def test_a_step_or_rank_that_never_comes_says_what_there_was(configure, caplog, tmp_path, common, said):
    debugger = configure(level="L1", common=common)
    for _ in range(3):
        debugger.start(), X.sin(), debugger.stop(), debugger.step()
    debugger.close()

    assert said in caplog.text
    assert not (tmp_path / "dump").exists()


def test_steps_ranks_and_several_windows_in_one_step(configure, tmp_path):
    configure(level="L1", common={"step": ["11-12"], "rank": [3]})
    PrecisionDebugger.set_init_step(10)
    for _ in range(4):
        for _ in range(2):
            PrecisionDebugger.start(rank_id=3), X.sin(), PrecisionDebugger.stop(), X.cos()
        PrecisionDebugger.step()

    assert sorted(os.listdir(tmp_path / "dump")) == ["step11", "step12"]
    assert short(Recording(tmp_path / "dump", 12, "rank3").names) == "sin.0.f sin.1.f"


def test_token_range_and_a_list_of_models(configure, tmp_path):
    model = nn.Sequential(nn.Identity())
    with configure(level="L0").start([model], token_range=[1, 2]):
        for token in range(4):
            model(X * token)

    data = Recording(tmp_path / "dump").data
    assert {name: call["output"][0]["Max"] for name, call in data.items()} == {
        "Module.0.0.Identity.forward.0": 1,
        "Module.0.root.Sequential.forward.0": 1,
        "Module.0.0.Identity.forward.1": 2,
        "Module.0.root.Sequential.forward.1": 2,
    }


def test_tensor_list_saves_some_tensors_and_equal_ones_are_stored_once(record):
    recording = record(lambda: X.sin().abs().cos(), tensor_list=["abs"])

    files = list((recording.folder / "dump_tensor_data").iterdir())
    assert sorted(file.name for file in files) == [f"Tensor.abs.0.forward.{side}.0.pt" for side in ("input", "output")]
    assert files[0].samefile(files[1])


def test_equal_bytes_of_another_shape_or_dtype_are_another_tensor(record):
    tensors = [torch.zeros(4), torch.zeros(2, 2), torch.zeros(4, dtype=torch.int32)]
    recording = record(lambda: [tensor.abs() for tensor in tensors], task="tensor")

    for number, tensor in enumerate(tensors):
        torch.testing.assert_close(recording.tensor(f"Tensor.abs.{number}.forward.input.0"), tensor.cpu())


def test_any_key_gives_a_file_inside_the_dump(record):
    model, keys = nn.Sequential(nn.Identity()), ["../../up", "a/b", "a_b", "长" * 200]
    recording = record(lambda: model({key: X * n for n, key in enumerate(keys)}), model, level="L0", task="tensor")

    leaves = recording.data["Module.0.Identity.forward.0"]["output"][0]
    assert [recording.tensor(leaves[key]["data_name"][:-3]).max() for key in keys] == [0, 1, 2, 3]


def test_slices_and_a_request(configure, tmp_path):
    debugger = configure(level="L1", request_id="b", slice=[{"dim": 1, "end": 1}])
    with debugger.start(scheduled_tokens={"a": 1, "b": 2, "c": 1}):
        torch.arange(8.0).view(4, 2).abs()

    leaf = Recording(tmp_path / "dump").data["Tensor.abs.0.forward"]["output"][0]
    assert (leaf["shape"], leaf["Min"], leaf["Max"]) == ([2, 1], 2, 4)


def test_structure_has_the_tree_and_no_values(record):
    model = layers()
    recording = record(lambda: model(X), model, task="structure")

    assert recording.data == {}
    assert recording.read("construct.json")["Torch.tanh.0.forward"] == "Module.1.0.Tanh.forward.0"


def test_without_extra_info_there_are_no_stacks_and_no_construct(record):
    folder = record(X.sin, common={"extra_info": False}).folder
    assert sorted(os.listdir(folder)) == ["dump.json", "layout.json", "setup.json"]


@pytest.mark.host_only("a forked worker cannot use a device")
def test_enable_dataloader_makes_each_batch_a_step(configure, tmp_path, no_earlier_optimizers):
    debugger = configure(level="L1", common={"enable_dataloader": True})
    for batch in torch.utils.data.DataLoader(torch.arange(3.0), num_workers=1):
        batch.abs()
    debugger.close()

    recordings = [Recording(tmp_path / "dump", step) for step in range(3)]
    assert [r.data["Tensor.abs.0.forward"]["output"][0]["Max"] for r in recordings] == [0, 1, 2]
    assert not any("incomplete" in recording.header for recording in recordings)


def test_dump_enable_is_read_again_while_the_job_runs(configure, tmp_path):
    debugger = configure(level="L1", common={"dump_enable": False})
    content = json.loads((tmp_path / "dump.json").read_text())
    for text in (None, json.dumps(content | {"dump_enable": True}), "{"):
        if text:
            (tmp_path / "dump.json").write_text(text)
            time.sleep(0.55)
        debugger.start(), X.sin(), debugger.step()

    assert os.listdir(tmp_path / "dump") == ["step1"]


def test_another_task_records_after_overflow_check_has_reached_its_count(configure, tmp_path):
    debugger = configure("overflow_check", level="L1", common={"dump_enable": True})
    debugger.start(), (X * 0).reciprocal(), debugger.step()
    content = json.loads((tmp_path / "dump.json").read_text())
    (tmp_path / "dump.json").write_text(json.dumps(content | {"task": "tensor"}))
    time.sleep(0.55)
    debugger.start(), X.sin(), debugger.step()

    assert Recording(tmp_path / "dump").names == ["Tensor.reciprocal.0.forward"]
    assert Recording(tmp_path / "dump", step=1).names == ["Tensor.sin.0.forward"]


def test_arguments_beat_the_file_and_a_second_debugger_is_the_first(configure, tmp_path, caplog):
    configure(level="mix").close()
    debugger = PrecisionDebugger(tmp_path / "dump.json", "tensor", tmp_path / "other", "L1", [0])

    assert PrecisionDebugger() is debugger and not caplog.text.count("exists already")
    assert PrecisionDebugger(level="L0") is debugger and "exists already" in caplog.text
    with debugger:
        X.sin()
    assert [Recording(tmp_path / "other").header[key] for key in ("task", "level")] == ["tensor", "L1"]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"level": "L2", "task": "tensor", "list": ["conv"]}, "need an NPU"),
        ({"task": "run_ut"}, "records nothing"),
        ({"common": {"steps": [3], "rank": 0}}, '(?s)"rank" is 0.*did you mean "step"'),
    ],
)
def test_a_config_that_cannot_be_carried_out_stops_the_script(configure, settings, said):
    with pytest.raises(UserError, match=said):
        configure(**settings)


def test_misuse_is_named(configure):
    with pytest.raises(UserError, match="needs a debugger"):
        PrecisionDebugger.start()
    debugger = configure(level="mix")
    for arguments, said in (([], "needs the model"), (["model"], "is a str"), ([layers(), [2, 1]], "token_range")):
        with pytest.raises(UserError, match=said):
            debugger.start(*arguments)


def test_the_environment_holds_listed_variables_only(record, monkeypatch):
    monkeypatch.setenv("HCCL_DETERMINISTIC", "true"), monkeypatch.setenv("HF_TOKEN", "secret")
    torch.manual_seed(7)
    recording = record(X.sin)

    environment = recording.header["environment"]
    assert (environment["HCCL_DETERMINISTIC"], environment["seed"], environment["torch"]) == (
        "true",
        7,
        torch.__version__,
    )
    assert "secret" not in json.dumps(recording.header)


@pytest.fixture
def seeding(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    yield seed_all
    seed_all()
    torch.backends.cudnn.deterministic = False


def test_seed_all(seeding):
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    seeding(0, mode=True)
    first = draw()
    assert torch.are_deterministic_algorithms_enabled() and draw() != first
    seeding(0, is_enhanced=True)
    assert draw() == draw() == first
    with pytest.raises(UserError, match="seed is -1"):
        seeding(-1)


def test_rm_dropout_shows_in_the_dump(seeding, record):
    seeding(rm_dropout=True)
    model = Transformer(reentrant=False)
    recording = record(lambda: (F.dropout(X, p=0.9), model().loss.backward()), model)

    assert torch.equal(recording.result[0], X)
    assert recording.data["Functional.dropout.1.forward"]["input_args"][1]["value"] == 0


@pytest.mark.parametrize(
    "layer",
    [torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.5), torch.nn.LSTM(8, 8, 2, dropout=0.5)],
    ids=["attention", "recurrent"],
)
def test_rm_dropout_reaches_layers_that_drop_by_themselves(seeding, layer):
    seeding(rm_dropout=True)
    x = torch.randn(5, 3, 8)

    assert torch.equal(layer(x)[0], layer(x)[0])
