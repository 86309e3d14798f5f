"""A third, correct run as the measure of each tensor's noise."""

import shutil
from contextlib import nullcontext
from itertools import count

import pytest

pytest.importorskip("torch")

import torch
from command import run
from faulty_kernels import Faulty
from torch import nn

import msprobe
from msprobe.pytorch import PrecisionDebugger

pytestmark = pytest.mark.slow


class Steep(nn.Module):
    def forward(self, x):
        return torch.sin(40 * x.float()).to(x.dtype)


def layers(depth):
    return [layer for _ in range(depth) for layer in (nn.Linear(64, 64), nn.LayerNorm(64))]


def noisy(operator, size, seed=0, turns=None):
    """A kernel whose results are off by `size` in a random direction, in the calls of these `turns` or in all."""
    generator, turn = torch.Generator().manual_seed(seed), count()

    def corrupt(result):
        if turns is None or next(turn) in turns:
            result.copy_(result * (1 + size * torch.randn(result.shape, generator=generator)))

    return Faulty(operator, corrupt)


def record(path, dtype=torch.bfloat16, kernel=None, make=lambda: layers(3), steps=1, backward=True, **settings):
    torch.manual_seed(0)
    model, x, y = nn.Sequential(*make()).to(dtype), torch.randn(32, 64).to(dtype), torch.randn(32, 64).to(dtype)
    debugger = PrecisionDebugger(dump_path=path, **{"level": "mix", **settings})
    try:
        for _ in range(steps):
            with kernel or nullcontext(), debugger.start(model), torch.set_grad_enabled(backward):
                result = model(x)
                if backward:
                    result.backward(y)
            debugger.step()
    finally:
        debugger.close()
    return path


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    record(folder / "bench", torch.float32)
    record(folder / "clean")
    record(folder / "control", kernel=noisy("addmm", 0.001))
    record(folder / "jitter", torch.float32, jitter="bfloat16")
    record(folder / "faulty", kernel=noisy("addmm", 0.025, turns={1}))
    record(folder / "broken", kernel=noisy("addmm", 1.0, turns={1}))
    return folder


def compare(folder, target, *controls, bench="bench"):
    return msprobe.compare(folder / target, folder / bench, control=[folder / name for name in controls], jobs=1)


@pytest.mark.parametrize("control", ["control", "jitter"])
def test_a_fault_under_the_derived_limit_is_found_with_a_control(runs, control):
    (finding,) = compare(runs, "faulty", control).findings

    assert compare(runs, "faulty").verdict != "error"
    assert (finding.call, finding.rule, finding.evidence) == (
        "Functional.linear.1.forward",
        "beyond_control",
        "control",
    )
    assert finding.allowed < finding.error_out
    assert compare(runs, "clean", control).verdict == "pass"


def test_a_fault_in_backward_alone_is_found(runs):
    record(runs / "backward", kernel=noisy("native_layer_norm_backward", 0.04, turns={1}))

    assert compare(runs, "backward").verdict != "error"
    assert [finding.call for finding in compare(runs, "backward", "control").findings] == [
        "Functional.layer_norm.1.backward"
    ]


def test_with_tensors_a_control_judges_a_module_that_has_no_reference(tmp_path):
    class Mixer(nn.Linear):
        def forward(self, x):
            return super().forward(x).flip(0)

    settings = {"make": lambda: [*layers(1), Mixer(64, 64)], "task": "tensor", "level": "L0", "backward": False}
    record(tmp_path / "bench", torch.float32, **settings)
    record(tmp_path / "control", **settings)
    record(tmp_path / "target", kernel=noisy("addmm", 0.025, turns={1}), **settings)

    assert compare(tmp_path, "target").verdict != "error"
    assert compare(tmp_path, "target", "control").findings[0].call == "Module.2.Mixer.forward.0"


def test_kernels_that_are_all_a_little_noisy_are_found_by_a_wider_control(tmp_path):
    settings = {"make": lambda: layers(28), "backward": False, "level": "L1"}
    record(tmp_path / "bench", **settings)
    record(tmp_path / "control", torch.float32, **settings)
    record(tmp_path / "clean", kernel=noisy("addmm", 0.001), **settings)
    record(tmp_path / "target", kernel=noisy("addmm", 0.008), **settings)

    first = compare(tmp_path, "target", "control").findings[0]

    assert first.call.startswith("Functional.linear.") and "the target stays" in first.message
    assert compare(tmp_path, "target").verdict == compare(tmp_path, "clean", "control").verdict == "pass"


@pytest.mark.skipif(torch.__version__ < "2.2", reason="needs products in float16 on the CPU")
def test_a_control_clears_a_module_that_amplifies_noise_but_not_a_fault_that_it_shares(tmp_path):
    settings = {"make": lambda: [nn.Linear(64, 64), Steep()], "level": "L0", "backward": False}
    record(tmp_path / "bench", torch.float32, **settings)
    for seed, name in enumerate(("target", "control")):
        record(tmp_path / name, torch.float16, noisy("addmm", 0.0005, seed), **settings)
    shutil.copytree(tmp_path / "target", tmp_path / "copy")

    assert compare(tmp_path, "target").verdict == "error"
    assert compare(tmp_path, "target", "control").verdict == "pass"
    assert compare(tmp_path, "target", "copy").verdict == "error"


def test_a_faulty_control_is_named_and_excuses_nothing(runs):
    record(runs / "broken_too", kernel=noisy("addmm", 1.0, seed=1, turns={1}))

    result = compare(runs, "broken_too", "broken")

    assert result.findings[0].call == "Functional.linear.1.forward"
    assert "not used: it differs from the bench by more than rounding explains, in Functional.linear.1" in str(result)


def test_one_good_control_serves_among_useless_ones(runs):
    shutil.copytree(runs / "bench", runs / "equal")
    shutil.copytree(runs / "control/step0", runs / "later/step7")
    cut = next(shutil.copytree(runs / "control", runs / "cut").rglob("dump.json"))
    cut.write_text(cut.read_text()[: cut.stat().st_size // 2])

    result = compare(runs, "faulty", "faulty", "bench", "equal", "later", "cut", "control")

    assert result.findings[0].rule == "beyond_control"
    expected = "the target itself", "the bench itself", "bit for bit", "no step is on both", "incomplete", "measured"
    assert all(words in sentence for words, sentence in zip(expected, result.controls, strict=True))


def test_an_isolated_run_is_no_control(runs):
    record(runs / "tensors", torch.float32, task="tensor")
    record(runs / "isolated", isolate=runs / "tensors")

    result = compare(runs, "clean", "isolated")

    assert result.verdict == "pass" and "not used: its modules were isolated" in result.controls[0]


def test_a_control_that_lacks_a_step_serves_the_others(tmp_path, runs):
    record(tmp_path / "bench", torch.float32, steps=2)
    record(tmp_path / "target", steps=2)

    result = compare(tmp_path, "target", runs / "control")

    assert result.verdict == "pass" and "was used in part: it has no step1" in result.controls[0]


@pytest.mark.parametrize(("target", "bench", "side"), [("jitter", "bench", "target"), ("clean", "jitter", "bench")])
def test_a_jittered_dump_is_no_target_and_no_bench(runs, target, bench, side):
    result = compare(runs, target, bench=bench)

    assert result.verdict == "error" and f"the {side} was recorded with a jitter of bfloat16" in result.incomplete[0]


def test_logical_runs_say_that_the_control_was_not_used(runs):
    result = msprobe.compare(runs / "clean", runs / "bench", control=runs / "control", consistent_check=True, jobs=1)

    assert "not used: the target and the bench are laid out differently" in result.controls[0]


def test_the_command_takes_controls_and_refuses_a_wrong_path(runs, tmp_path):
    words = "compare", runs / "faulty", runs / "bench", "--control", runs / "control", "--control"

    ran, refused = run(*words, runs / "jitter", "-o", tmp_path), run(*words, runs / "absent", "-o", tmp_path / "none")

    assert ran.status == 1 and "a control measured the noise" in ran._replace(folder=tmp_path).summary["controls"][0]
    assert refused.status == 2 and not (tmp_path / "none").exists()


def test_a_control_that_is_off_by_a_factor_does_not_excuse_another_factor(tmp_path):
    settings = {"level": "L0", "backward": False, "make": lambda: [nn.Linear(64, 64)]}
    record(tmp_path / "bench", torch.float32, **settings)
    for name, factor in ("target", 1.1), ("control", 0.9):
        record(tmp_path / name, kernel=Faulty("addmm", lambda result, factor=factor: result.mul_(factor)), **settings)

    result = compare(tmp_path, "target", "control")

    assert result.verdict == "error" and "was not used: it differs from the bench" in result.controls[0]
