"""The calls that trainers and servers make, in their order and with their arguments."""

import json
import os
import time

import pytest
import torch
from command import compare
from faulty_kernels import Faulty
from recordings import Recording
from torch import nn

from msprobe.core.errors import UserError
from msprobe.pytorch import PrecisionDebugger, seed_all

X = torch.linspace(-1, 1, 24).view(6, 4)


@pytest.fixture(autouse=True)
def no_debugger_is_left():
    yield
    PrecisionDebugger.close()


def new_model(activation):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), activation())


def config_file(folder, **content):
    (folder / "config.json").write_text(json.dumps({"task": "statistics", "level": "L0", **content}))
    return str(folder / "config.json")


def calls_of(root, kind, step=0, rank="*"):
    """The direction and number of each call of the modules of one class."""
    recording = Recording(root, step, rank)
    assert "incomplete" not in recording.header
    return [name.partition(f".{kind}.")[2] for name in recording.names if f".{kind}." in name]


def run_verl(root, config, stages):
    debugger = None
    for global_step, stage, model, work in stages:
        path = os.path.join(root, f"step_{global_step}", stage)
        os.makedirs(path, exist_ok=True)
        if debugger is None:
            debugger = PrecisionDebugger(config_path=config, dump_path=path)
        debugger.service.config.dump_path = path
        debugger.start(model)
        work(model)
        debugger.stop()
        debugger.service.reset_status()


def infer(model):
    with torch.no_grad():
        model(X)


def train(model):
    model(X).sum().backward()


def test_verl_gets_a_folder_for_each_stage_with_that_stage_s_model(tmp_path):
    reference, actor = new_model(nn.Tanh), new_model(nn.ReLU)
    one_step = [("ref_compute_log_prob", reference, infer), ("actor_update", actor, train)]
    run_verl(tmp_path, config_file(tmp_path), [(step, *stage) for step in (1, 2) for stage in one_step])

    for step in (tmp_path / "step_1", tmp_path / "step_2"):
        assert calls_of(step / "ref_compute_log_prob", "Tanh") == ["forward.0"]
        assert calls_of(step / "actor_update", "ReLU") == ["forward.0", "backward.0"]
        assert calls_of(step / "actor_update", "Tanh") == []


@pytest.mark.slow
def test_verl_s_stages_compare_also_where_one_came_twice(tmp_path):
    def faulty_train(model):
        with Faulty("relu"):
            train(model)

    for side, last in (("target", faulty_train), ("bench", train)):
        actor, critic = new_model(nn.ReLU), new_model(nn.Tanh)
        stages = [(1, "actor_update", actor, train), (1, "critic_update", critic, train)]
        run_verl(
            tmp_path / side,
            config_file(tmp_path, task="tensor", level="mix"),
            [*stages, (1, "actor_update", actor, last), stages[1]],
        )
        PrecisionDebugger.close()

    actor, critic = (
        compare(tmp_path, tmp_path / "target/step_1" / stage, tmp_path / "bench/step_1" / stage)
        for stage in ("actor_update", "critic_update")
    )
    assert (critic.status, critic.summary["verdict"]) == (0, "pass")
    assert [finding["call"] for finding in actor.summary["findings"]] == ["Functional.relu.1.forward"]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files in /proc")
def test_verl_s_many_folders_do_not_stay_open_and_an_old_one_is_not_overwritten(tmp_path):
    model, before = new_model(nn.Tanh), len(os.listdir("/proc/self/fd"))
    run_verl(tmp_path, config_file(tmp_path), [(step, "stage", model, infer) for step in [*range(40), 0, 39]])

    assert len(os.listdir("/proc/self/fd")) - before < 20
    assert calls_of(tmp_path / "step_0/stage", "Tanh") == calls_of(tmp_path / "step_0/stage/run2", "Tanh")
    assert calls_of(tmp_path / "step_39/stage", "Tanh") == ["forward.0", "forward.1"]


def test_an_earlier_recording_of_one_stage_does_not_move_the_others(tmp_path):
    model = new_model(nn.Tanh)
    run_verl(tmp_path, config_file(tmp_path), [(1, "first", model, infer)])
    PrecisionDebugger.close()
    run_verl(tmp_path, config_file(tmp_path), [(1, "first", model, infer), (1, "second", model, infer)])

    assert sorted(os.listdir(tmp_path / "step_1/first")) == ["run2", "step0"]
    assert os.listdir(tmp_path / "step_1/second") == ["step0"]


def test_mindspeed_rl(tmp_path):
    debugger = PrecisionDebugger(task="statistics", level="L0", step=["1-2"], dump_path=str(tmp_path))
    actor, engine, hooked = [new_model(nn.ReLU)], new_model(nn.Tanh), []

    def stage(tag, model, work, **options):
        debugger.service.first_start = model not in hooked
        debugger.service.config.dump_path = os.path.join(tmp_path, tag)
        debugger.start(model=model, **options)
        if not debugger.service.first_start and model not in hooked:
            hooked.append(model)
        work()
        debugger.stop()
        debugger.service.reset_status()

    for _ in range(4):
        stage("actor_generate_sequences", engine, lambda: [infer(engine) for _ in range(5)], token_range=[1, 2])
        for _ in range(2):
            stage("actor_compute_log_prob", actor, lambda: infer(actor[0]))
        stage("actor_update", actor, lambda: train(actor[0]))
        debugger.step()

    assert hooked == [engine, actor]
    assert sorted(os.listdir(tmp_path / "actor_update")) == ["step1", "step2"]
    for step in (1, 2):
        assert calls_of(tmp_path / "actor_generate_sequences", "Tanh", step) == ["forward.0", "forward.1"]
        assert calls_of(tmp_path / "actor_compute_log_prob", "ReLU", step) == ["forward.0", "forward.1"]
        assert calls_of(tmp_path / "actor_update", "ReLU", step) == ["forward.0", "backward.0"]


@pytest.mark.parametrize(("rank_id", "folder"), [(3, "rank3"), (None, "proc*")])
def test_sglang(tmp_path, monkeypatch, rank_id, folder):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    seed_all(mode=True)
    try:
        debugger = PrecisionDebugger(config_path=config_file(tmp_path, dump_path=str(tmp_path), level="mix"))
        model = new_model(nn.Tanh)
        for _ in range(2):
            debugger.start(model=model, rank_id=rank_id)
            with torch.inference_mode():
                model(X)
            debugger.stop()
            debugger.step()
    finally:
        seed_all()

    assert [calls_of(tmp_path, "Tanh", step, folder) for step in range(2)] == [["forward.0"]] * 2


def test_vllm_ascend_in_eager_mode(tmp_path):
    debugger = PrecisionDebugger(
        config_file(tmp_path, dump_path=str(tmp_path / "dump"), statistics={"request_id": "b"})
    )
    model = new_model(nn.Tanh)
    for tokens in ({"a": 2, "b": 4}, {"a": 6}, {"b": 1, "c": 5}):
        debugger.start(model, scheduled_tokens=tokens)
        with torch.inference_mode():
            model(X)
        debugger.stop()
        debugger.step()

    assert sorted(os.listdir(tmp_path / "dump")) == ["step0", "step2"]
    outputs = [Recording(tmp_path / "dump", step).data["Module.1.Tanh.forward.0"]["output"][0] for step in (0, 2)]
    assert [output["shape"] for output in outputs] == [[4, 4], [1, 4]]


def test_mindspeed(tmp_path):
    debugger = PrecisionDebugger(config_path=config_file(tmp_path, dump_path=str(tmp_path)))
    chunks = [new_model(nn.Tanh), new_model(nn.ReLU)]
    for _ in range(2):
        debugger.start(model=chunks)
        chunks[1](chunks[0](X)).sum().backward()
        debugger.stop()
        debugger.step()

    assert {"Module.0.1.Tanh.backward.0", "Module.1.1.ReLU.backward.0"} <= set(Recording(tmp_path, 1).names)


def test_ms_swift_makes_the_debugger_in_every_step(tmp_path, caplog):
    def train_step(model):
        debugger = PrecisionDebugger(dump_path=str(tmp_path), level="mix", model=model)
        debugger.start()
        try:
            train(model[0])
        finally:
            debugger.stop()
            debugger.step()

    train_step([new_model(nn.Tanh)])
    train_step([new_model(nn.ReLU)])

    assert calls_of(tmp_path, "Tanh", 0) == calls_of(tmp_path, "ReLU", 1) == ["forward.0", "backward.0"]
    assert "exists already" not in caplog.text


def test_the_guide_that_records_verl_s_rollout_and_its_update(tmp_path):
    debugger = PrecisionDebugger(task="tensor", level="L0", dump_path=tmp_path, step=[0])
    prefix, engine, actor = debugger.config.dump_path, new_model(nn.Tanh), new_model(nn.ReLU)
    for _ in range(2):
        debugger.service.config.dump_path = os.path.join(prefix, "generate_sequences")
        debugger.start(model=engine, token_range=[0, 0])
        infer(engine), infer(engine)
        debugger.stop()
        debugger.service._reset_status()
        debugger.service.config.dump_path = os.path.join(prefix, "update_actor")
        debugger.start(model=actor)
        train(actor)
        debugger.stop()
        debugger.step()

    assert sorted(path.parent.name for path in tmp_path.glob("*/step*")) == ["generate_sequences", "update_actor"]
    assert calls_of(tmp_path / "generate_sequences", "Tanh") == ["forward.0"]
    assert calls_of(tmp_path / "update_actor", "ReLU") == ["forward.0", "backward.0"]


def test_the_guides_that_log_each_recorded_batch(tmp_path):
    debugger = PrecisionDebugger(config_file(tmp_path, dump_path=str(tmp_path), step=["0-1"]))
    debugger.service.config.dump_path = os.path.join(debugger.config.dump_path, f"{os.getpid()}")
    model, logged = new_model(nn.Tanh), []
    for _ in range(4):
        debugger.start(model=model)
        infer(model)
        if not debugger.service.should_stop_service:
            logged.append(f"step{debugger.service.current_iter}")
        debugger.stop()
        debugger.step()

    assert logged == sorted(os.listdir(tmp_path / str(os.getpid()))) == ["step0", "step1"]
    assert debugger.config.dump_path == str(tmp_path)  # they put their log below it


def test_a_folder_that_is_assigned_while_recording_waits_for_the_next_start(tmp_path):
    debugger = PrecisionDebugger(dump_path=tmp_path / "a")
    debugger.start()
    debugger.config.dump_path = tmp_path / "b"
    debugger.service.reset_status()
    X.sin(), debugger.stop(), debugger.start(), X.cos()
    debugger.config.dump_path = tmp_path / "c"
    debugger.start(), X.tan(), debugger.stop()

    recordings = [Recording(tmp_path / name) for name in "abc"]
    assert [recording.names for recording in recordings] == [[f"Tensor.{op}.0.forward"] for op in ("sin", "cos", "tan")]
    assert ["incomplete" in recording.header for recording in recordings] == [False, True, False]


def test_an_assigned_folder_outlasts_a_change_of_the_config_file(tmp_path):
    settings = {"dump_path": str(tmp_path / "file"), "level": "L1"}
    debugger = PrecisionDebugger(config_file(tmp_path, dump_enable=False, **settings))
    debugger.config.dump_path = tmp_path / "assigned"
    config_file(tmp_path, dump_enable=True, **settings)
    time.sleep(0.55)
    debugger.start(), X.sin(), debugger.stop()

    assert Recording(tmp_path / "assigned").names == ["Tensor.sin.0.forward"]


def test_a_stage_that_comes_again_after_a_failure_is_marked_incomplete(tmp_path):
    (tmp_path / "file").touch()
    debugger = PrecisionDebugger(dump_path=tmp_path)
    for stage in ("done", "again", "file", "again"):
        debugger.config.dump_path = tmp_path / stage
        debugger.start(), X.sin(), debugger.stop()

    assert debugger.service.should_stop_service
    assert ["incomplete" in Recording(tmp_path / stage).header for stage in ("done", "again")] == [False, True]


def test_the_config_can_be_read_and_only_its_folder_assigned(tmp_path):
    config = PrecisionDebugger(dump_path=tmp_path, step=[0, "2-3"]).config

    assert (config.task, config.level, config.step, config.rank) == ("statistics", "L1", [0, 2, 3], [])
    with pytest.raises(UserError, match=r"config\.level cannot be assigned"):
        config.level = "L0"
    with pytest.raises(UserError, match="dump_path is None"):
        config.dump_path = None
