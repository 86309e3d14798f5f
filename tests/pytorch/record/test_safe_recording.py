import math
import os
import signal
import threading

import pytest
import torch
import torch.nn.functional as F
from command import compare, run
from networks import Transformer
from recordings import Recording, run_script
from torch import nn

from msprobe.dump.read.dump_json import read_dump

X = torch.tensor([1.0, 0.0, 300.0])
ENDS = """
import os, signal, sys, torch
from msprobe.pytorch import PrecisionDebugger

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
debugger = PrecisionDebugger(task="statistics", dump_path="dump")
debugger.start()
torch.ones(2).sin().cos()
exec(sys.argv[1])
debugger.stop()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "reason"),
    [
        ("1 / 0", "interrupted by ZeroDivisionError"),
        ("signal.raise_signal(signal.SIGINT)", "interrupted by KeyboardInterrupt"),
        ("sys.exit()", "ended before stop()"),
        (f"signal.raise_signal({signal.SIGKILL.value})", "cut off"),
    ],
)
def test_a_run_that_dies_leaves_its_calls_marked_as_incomplete(tmp_path, end, reason):
    run_script(tmp_path, ENDS, end)

    dump = read_dump(next(tmp_path.glob("dump/step0/*/dump.json")))
    assert [call.operator for call in dump.calls] == ["Torch.ones", "Tensor.sin", "Tensor.cos"]
    assert reason in dump.damage
    assert compare(tmp_path, tmp_path / "dump", tmp_path / "dump").status == 1


def test_a_call_that_raises_keeps_its_inputs(configure, tmp_path):
    model = nn.Sequential(nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="shapes"), configure().start(model):
        model(X)

    recording = Recording(tmp_path / "dump")
    assert [{"input_args", "output"} & call.keys() for call in recording.data.values()] == [{"input_args"}] * 2
    assert "RuntimeError" in recording.header["incomplete"]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_a_full_disk_stops_the_recording_and_not_the_training(tmp_path, task):
    script = """
    import resource, sys, torch
    from networks import Transformer
    from msprobe.pytorch import PrecisionDebugger

    model, debugger = Transformer(width=128), PrecisionDebugger(task=sys.argv[1], dump_path="dump", level="mix")
    sys.dont_write_bytecode = True  # Python would leave cut-off files in its cache
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
    for _ in range(3):
        with debugger.start(model):
            model().loss.backward()
        debugger.step()
    print("trained")
    """
    ran = run_script(tmp_path, script, task)

    assert (ran.returncode, ran.stdout) == (0, "trained\n")
    assert ran.stderr.count("File too large") == 1 and "Traceback" not in ran.stderr
    assert os.listdir(tmp_path / "dump") == ["step0"]
    dump = read_dump(next(tmp_path.glob("dump/step0/*/dump.json")))
    assert dump.calls and dump.damage


def test_a_folder_that_cannot_be_made_is_a_message(configure, tmp_path, caplog):
    (tmp_path / "dump").write_text("in the way")
    with configure(level="L1"):
        X.sin()

    assert "cannot write into" in caplog.text


def test_a_second_run_leaves_the_first_and_a_comparison_points_at_it(record, tmp_path):
    first = record(X.sin)
    before = (first.folder / "dump.json").read_bytes()
    record(X.cos)

    assert (first.folder / "dump.json").read_bytes() == before
    assert Recording(tmp_path / "dump" / "run2").names == ["Tensor.cos.0.forward"]
    ran = compare(tmp_path, tmp_path / "dump", tmp_path / "dump")
    assert ran.summary["verdict"] == "error" and "run2 holds a later recording" in ran.stdout


@pytest.mark.host_only("a forked worker cannot use a device")
def test_forked_workers_write_nothing(record):
    class Squares(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return X * index

    loader = torch.utils.data.DataLoader(Squares(), 2, num_workers=2, multiprocessing_context="fork")
    recording = record(lambda: [batch.sum() for batch in loader])

    assert recording.names == ["Tensor.sum.0.forward", "Tensor.sum.1.forward"]


def test_a_model_in_another_thread_is_not_passed_over_in_silence(record):
    model = nn.Sequential(nn.Tanh())
    thread = threading.Thread(target=model, args=[X])
    recording = record(lambda: (thread.start(), thread.join()), model)

    assert recording.names == ["Module.0.Tanh.forward.0"]
    assert "threads" in recording.header["omitted"][0]


def masked_attention():
    scores = X.half().expand(3, 3) - 30
    mask = torch.full((3, 3), -math.inf).triu(1)
    lowest = torch.full((3, 3), torch.finfo(torch.half).min, dtype=torch.half).triu(1)
    for masked in (scores + mask, scores + lowest, scores.masked_fill(mask < 0, -math.inf), mask.nan_to_num().half()):
        F.softmax(masked, -1, dtype=torch.float32 if torch.__version__ < "2.2" else None)  # no half kernel yet
    X.clamp(max=math.inf), torch.full((2,), math.inf).minimum(X[:2])


@pytest.mark.parametrize(
    ("work", "origins"),
    [
        (masked_attention, []),
        (lambda: (masked_attention(), (X.exp() * 0 + 1).sum()), ["Tensor.exp.0.forward"]),
        (lambda: ((X * 300).half() * 2, X.log() + 1), ["Tensor.half.0.forward", "Tensor.log.0.forward"]),
        (lambda: F.softmax(torch.full((2,), -math.inf), 0) * 2, ["Functional.softmax.0.forward"]),
        (lambda: torch.tensor([math.nan]).sin().cos(), ["Tensor.sin.0.forward"]),
        (lambda: (X.clone().requires_grad_() * 2).sqrt().sum().backward(), ["Tensor.sqrt.0.backward"]),
        (lambda: (X.clone().requires_grad_() - 1).sqrt().pow(2).sum().backward(), ["Tensor.sqrt.0.forward"]),
        (lambda: torch.zeros(3).half().copy_(X * 1e3).abs().sum(), ["Tensor.copy_.0.forward"]),
        (lambda: torch.tensor([3e38, 1]) + torch.tensor([3e38, -math.inf]), ["Tensor.__add__.0.forward"]),
    ],
    ids=[
        "masks",
        "overflow",
        "a cast and a log",
        "a row of mask",
        "in the data",
        "in backward",
        "before backward",
        "in a copy",
        "beside a mask",
    ],
)
def test_overflow_check_records_where_nan_begins_and_not_where_it_spreads(record, work, origins):
    assert record(work, task="overflow_check", overflow_nums=-1).names == origins


@pytest.mark.parametrize(("level", "born"), [("L0", "Module.blocks.1.mlp.2.Linear"), ("mix", "Functional.linear.7")])
def test_overflow_check_saves_the_innermost_call_with_its_tensors(record, level, born):
    model = Transformer()
    model.blocks[1].mlp[2].weight.data.fill_(3e38)
    recording = record(lambda: model().loss.backward(), model, level=level, task="overflow_check", overflow_nums=3)

    (name,) = recording.names
    assert name.startswith(born)
    assert recording.tensor(f"{name}.input.0").isfinite().all() and recording.tensor(f"{name}.output.0").isinf().any()
    assert name in run("overflow_check", "-i", recording.root / "step0", "-o", recording.root / "out").stdout


def test_overflow_check_ends_at_its_count(record):
    assert record(lambda: (X.exp(), X.exp()), task="overflow_check").names == ["Tensor.exp.0.forward"]


@pytest.mark.parametrize(("factor", "names"), [(2, []), (300, ["Torch.mul.0.forward"])])
def test_overflow_check_sees_an_overflow_beside_a_mask(record, factor, names):
    scores, mask = torch.full((2, 3), -400.0).half(), torch.tensor([0, 0, -torch.inf]).half()

    assert record(lambda: torch.mul(scores + mask, factor), task="overflow_check").names == names
