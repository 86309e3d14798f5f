import os
import runpy
import shlex
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from command import run, run_on_full_disk
from faulty_kernels import Faulty, planted_in_every_process
from networks import Transformer
from recordings import run_script

import msprobe
from msprobe.pytorch import seed_all

FAULTS = [
    ("native_layer_norm", "Functional.layer_norm.0.forward"),
    ("_softmax_backward_data", "Functional.softmax.0.backward"),
]


@pytest.fixture
def side(record):
    def side(name, operator=None, change=lambda model: None):
        seed_all(0)
        change(model := Transformer(depth=1).eval())

        def train():
            with Faulty(operator) if operator else nullcontext():
                model().loss.backward()

        return record(train, model, name, task="tensor").root

    return side


@pytest.mark.slow
def test_a_replay_says_which_side_is_wrong(side):
    clean, faulty = side("clean"), side("faulty", "native_layer_norm")

    found = [msprobe.compare(*pair, replay=True).findings[0] for pair in ((faulty, clean), (clean, faulty))]

    assert [(finding.call, finding.wrong_side) for finding in found] == [
        (FAULTS[0][1], "target"),
        (FAULTS[0][1], "bench"),
    ]


@pytest.mark.slow
def test_other_weights_are_no_kernels_fault(side):
    other = side("other", change=lambda model: model.blocks[0].attention.out.weight.data.mul_(2))

    assert msprobe.compare(other, side("clean"), replay=True).findings[0].wrong_side == "neither"
    assert msprobe.compare(other, replay=True).verdict == "pass"


@pytest.mark.slow
@pytest.mark.parametrize(("operator", "call"), FAULTS)
def test_one_dump_leads_to_a_script_that_fails_while_the_fault_is_there(side, tmp_path, monkeypatch, operator, call):
    monkeypatch.chdir(tmp_path)
    finding = msprobe.compare(side("faulty", operator), replay=True).findings[0]
    assert finding.call == call and run(*shlex.split(finding.repro)[1:]).status == 0

    def status(name, statement):
        site = planted_in_every_process(tmp_path / name, f"import sys; sys.modules['msprobe'] = None; {statement}")
        script = [sys.executable, "repro/repro.py", "cpu"]
        done = subprocess.run(script, env=os.environ | {"PYTHONPATH": site}, capture_output=True, text=True)
        return done.returncode, "WRONG" in done.stdout

    assert status("bad", f"Faulty({operator!r}).__enter__()") == (1, True)
    assert status("good", "pass") == (0, False)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_script_lets_the_device_choose_any_of_equal_elements(record, tmp_path, monkeypatch, phase):
    x = torch.tensor([[1.0, 3, 3, 0], [4, 2, 1, 0]], requires_grad=True)
    recording = record(lambda: torch.max(x, 1).values.sum().backward(), task="tensor")
    run("repro", recording.root, f"Torch.max.0.{phase}", "-o", tmp_path / "repro")
    monkeypatch.setattr(sys, "argv", ["repro.py", "cpu"])
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)  # so that it is restored

    def status(*chosen):
        monkeypatch.setattr(torch, "max", lambda x, axis: (x[[0, 1], chosen], torch.tensor(chosen)))
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(tmp_path / "repro/repro.py"))
        return stop.value.code

    assert [status(1, 0), status(2, 0), status(2, 1)] == [0, 0, 1]


def test_text_from_a_dump_stays_text_in_the_script(record, tmp_path):
    recording = record(lambda: torch.einsum("ij->i", torch.ones(2, 2)), task="tensor")
    path = recording.folder / "dump.json"
    path.write_text(path.read_text().replace("ij->i", "');import os#"))

    ran = run("repro", path, "Torch.einsum.0.forward", "-o", tmp_path / "repro")

    assert ran.status == 2 and "cannot be run again" in ran.stderr and not (tmp_path / "repro").exists()


def test_an_unknown_call_gets_suggestions(side):
    ran = run("repro", side("clean"), "Module.blocks.0.norm.LayerNorm.forward.0")

    assert ran.status == 2 and "Functional.layer_norm.0.forward" in ran.stderr


@pytest.mark.slow
@pytest.mark.parametrize("room", [64, 20_000])
def test_repro_on_a_full_disk_leaves_no_file_in_the_way(record, tmp_path, room):
    dump = record(torch.ones(100, 100).tanh, task="tensor").root
    words = "repro", dump, "Tensor.tanh.0.forward", "-o", tmp_path / "repro"

    ran = run_on_full_disk(tmp_path, *words, room=room)

    assert ran.status == 3 and "free some space" in ran.stderr and "Traceback" not in ran.stderr
    assert run(*words).status == 0


@pytest.mark.slow
def test_copies_constructors_and_running_statistics_are_replayed(record, tmp_path):
    norm = torch.nn.BatchNorm1d(4)

    def work():
        x, y = torch.randn(3, 4, requires_grad=True), torch.zeros(3, 4, device="cpu")
        y[0] = -x[1]
        y[1].copy_(x[2])
        parts = [y, x[[2, 0, 1]], x[:, torch.arange(4)], x.T.contiguous().T, x.to("cpu", torch.half).float(), x.clone()]
        parts += [x.new_ones(3, 4), torch.ones_like(x).zero_().fill_(2), x.type(torch.bfloat16).type_as(x), x.tril()]
        norm(torch.cat(parts).clamp(max=1) * ~torch.full((4,), False)).square().sum().backward()

    ran = run("compare", record(work, task="tensor").root, "--replay", "-o", tmp_path / "out")

    assert "Verdict    pass" in ran.stdout, ran.stdout


@pytest.mark.slow
def test_a_script_turns_off_tf32_and_hf32(record, tmp_path):
    x, weight = torch.randn(1, 2, 5, 5), torch.randn(2, 2, 3, 3)
    recording = record(lambda: torch.nn.functional.conv2d(x, weight), task="tensor")
    run("repro", recording.root, recording.names[0], "-o", tmp_path / "repro")
    script = """
        import contextlib, runpy, torch
        from types import SimpleNamespace as Switches

        torch.npu = Switches(conv=Switches(allow_hf32=True), matmul=Switches(allow_hf32=True))
        torch.backends.cuda.matmul.allow_tf32 = True
        with contextlib.suppress(SystemExit):
            runpy.run_path("repro/repro.py", run_name="__main__")
        print(torch.npu.conv.allow_hf32, torch.npu.matmul.allow_hf32)
        print(torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32)
    """

    ran = run_script(tmp_path, script, "cpu")

    assert ran.stdout.startswith("result 0: ok") and ran.stdout.split()[-4:] == ["False"] * 4, ran.stderr
