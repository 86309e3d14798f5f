import csv
import zlib

import numpy as np
import pytest
import torch
from command import run
from networks import Transformer
from torch import nn

from msprobe import UserError
from msprobe.core.grad_probe.grad_compare import GradComparator
from msprobe.gradients.routers import may_have_router

GRADIENT = [[-2.0, 0.0, 0.0, 1.0], [0.5, 2.0, 0.0, -2.0]]


def rows(path):
    return list(csv.reader(path.read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize(
    ("level", "columns", "cells"),
    [
        ("L0", ["MD5"], [f"{zlib.crc32(np.array(GRADIENT, 'f4').tobytes()):08x}"]),
        ("L1", [], []),
        ("L2", ["(-inf, -1]", "(-1, 0]", "(0, 1]", "(1, inf)", "=0"], ["0.25", "0.375", "0.25", "0.125", "0.375"]),
    ],
)
def test_each_level_has_its_columns(configure, tmp_path, level, columns, cells):
    model = nn.Linear(4, 2)
    configure("grad_probe", grad_level=level, common={"step": [1]}).monitor(model)
    model.weight.grad = torch.tensor(GRADIENT)
    for _ in range(3):
        torch.optim.SGD(model.parameters(), 0.1).step()

    (summary,) = tmp_path.glob("dump/rank0/*.csv")
    assert summary.name == "grad_summary_1.csv"
    assert rows(summary) == [
        ["param_name", *columns, "max", "min", "norm", "shape"],
        ["weight", *cells, "2.0", "-2.0", str(torch.tensor(GRADIENT).norm().item()), "[2, 4]"],
    ]
    directions = [np.load(path).tolist() for path in tmp_path.glob("dump/rank0/step1/*")]
    assert directions == ([] if level == "L0" else [(np.array(GRADIENT) > 0).tolist()])


@pytest.fixture
def trained(configure, tmp_path):
    def trained(name, factor=1, steps=3, **section):
        torch.manual_seed(0)
        model = Transformer(depth=1)
        configure("grad_probe", name=name, **section).monitor(model)
        for step in range(steps):
            model.zero_grad()
            model().loss.backward()
            model.blocks[0].norm.weight.grad *= factor if step >= 1 else 1
            torch.optim.SGD(model.parameters(), 0.1).step()
        return tmp_path / name

    return trained


@pytest.mark.parametrize(("factor", "reason"), [(-1, "100.0% of its directions differ"), (2, "its norm is")])
def test_the_first_step_and_parameter_that_diverge_are_named(trained, tmp_path, factor, reason):
    ran = run("grad_compare", trained("target", factor), trained("bench"), "-o", tmp_path / "out", "--no-plots")

    assert ran.status == 1 and f"First      step 1, rank0, blocks.0.norm.weight: {reason}" in ran.stdout


def test_a_fixed_limit_replaces_the_rules_for_its_measure(trained, tmp_path):
    bench, slightly, doubled = trained("bench"), trained("slightly", 1.01), trained("doubled", 2)

    def status(target, *options):
        return run("grad_compare", target, bench, "-o", tmp_path / "out", "--no-plots", *options).status

    assert (status(slightly), status(slightly, "--norm-tolerance", "0.005")) == (0, 1)
    assert (status(doubled, "--min-similarity", "0"), status(doubled, "--norm-tolerance", "10")) == (1, 0)


@pytest.mark.parametrize(("jump", "step"), [(0, None), (1, 30)])
def test_gradual_drift_passes_a_jump_does_not_and_a_wrapper_is_seen_through(tmp_path, jump, step):
    gradients, errors = np.random.default_rng(0).normal(size=(2, 40, 3, 40, 25))
    errors *= np.linspace(0.01, 0.1, 40)[:, None, None, None]
    errors[30, 1] *= 1 + 20 * jump
    for side, prefix, values in (("target", "module.", gradients + errors), ("bench", "", gradients)):
        for number, own in enumerate(values):
            (folder := tmp_path / side / f"step{number}").mkdir(parents=True)
            lines = [f"{prefix}{place}.weight,{np.linalg.norm(each)}\n" for place, each in enumerate(own)]
            (tmp_path / side / f"grad_summary_{number}.csv").write_text("".join(["param_name,norm\n", *lines]))
            for place, each in enumerate(own):
                np.save(folder / f"{prefix}{place}.weight.npy", each > 0)

    ran = run("grad_compare", tmp_path / "target", tmp_path / "bench", "-o", tmp_path / "out", "--no-plots")

    assert (ran.status == 1 and f"step {step}, 1.weight:" in ran.stdout) if jump else "pass:" in ran.stdout


DENSE, ROUTED = [(24, 24)] * 3, [(24, 24), (4, 24), (24, 24)]


def compare_arrays(folder, shapes, change):
    """Compare 16 steps of random gradients with a rounded copy, to which `change(step, place, array)` applies."""
    random = np.random.default_rng(0)
    for step in range(16):
        lines = {"target": ["param_name,max,min,norm"], "bench": ["param_name,max,min,norm"]}
        for place, shape in enumerate(shapes):
            bench = random.normal(size=shape)
            target = change(step, place, bench + 1e-6 * random.normal(size=shape))
            for side, own in (("target", target), ("bench", bench)):
                (folder / side / f"step{step}").mkdir(parents=True, exist_ok=True)
                np.save(folder / side / f"step{step}/{place}.weight.npy", own > 0)
                lines[side].append(f"{place}.weight,{own.max()},{own.min()},{np.linalg.norm(own)}")
        for side, own in lines.items():
            (folder / side / f"grad_summary_{step}.csv").write_text("\n".join([*own, ""]))
    return " ".join(run("grad_compare", folder / "target", folder / "bench", "-o", folder, "--no-plots").stdout.split())


@pytest.mark.parametrize(
    ("shapes", "size", "steps", "places", "verdict"),
    [
        pytest.param(DENSE, 1e-2, range(10, 16), range(3), "error", id="a wrong update"),
        pytest.param(DENSE, 2e-4, range(10, 16), range(3), "warning", id="another kernel"),
        pytest.param(DENSE, 1e-2, range(10, 16), range(2), "warning", id="a kink"),
        pytest.param(ROUTED, 1e-2, range(10, 16), range(3), "warning", id="a router"),
        pytest.param(DENSE, 1e-2, [10], range(3), "pass", id="one pass"),
    ],
)
def test_a_small_leap_that_lasts_is_an_error_unless_rounding_can_cause_it(
    tmp_path, shapes, size, steps, places, verdict
):
    def change(step, place, own):
        return own + size * np.random.default_rng(1).normal(size=own.shape) * (step in steps and place in places)

    text = compare_arrays(tmp_path, shapes, change)

    assert f"Verdict {verdict}:" in text and ("another update in step 9" in text) == (verdict != "pass")


@pytest.mark.parametrize(("shapes", "verdict"), [(DENSE, "error"), (ROUTED, "pass")])
def test_only_an_expert_may_be_without_a_gradient_for_a_step(tmp_path, shapes, verdict):
    text = compare_arrays(tmp_path, shapes, lambda step, place, own: own * ((step, place) != (10, 0)))

    assert f"Verdict {verdict}:" in text


@pytest.mark.parametrize("narrow", [[(4, 24), (4, 24)], [(4, 24), (24, 4)]], ids=["keys and values", "LoRA"])
def test_other_narrow_matrices_are_no_router(narrow):
    assert not may_have_router([*DENSE, *narrow, *DENSE])


def test_a_few_rows_in_another_order_are_a_warning(tmp_path):
    def swap_rows(step, place, own):
        return own[[3, 2, 1, 0, *range(4, 24)]] if (step, place) == (10, 1) else own

    assert "Warning step 10, 1.weight" in compare_arrays(tmp_path, DENSE, swap_rows)


def test_python_writes_the_similarities_and_their_plots(trained, tmp_path):
    watched = ["blocks.0.norm.weight", "blocks.0.norm.bias"]
    target, bench = (trained(name, factor, 2, param_list=watched) for name, factor in (("target", -1), ("bench", 1)))

    first = GradComparator.compare_distributed(target, bench, tmp_path / "out")

    assert (first.step, first.parameter) == (1, watched[0])
    assert rows(tmp_path / "out/rank0/similarities.csv") == [
        ["step", "0", "1"],
        [watched[0], "1.0", "0.0"],
        [watched[1], "1.0", "1.0"],
        ["summary", "1.0", "0.5"],
    ]
    assert len(list(tmp_path.glob("out/rank0/similarities_picture/*_similarities.png"))) == 3
    assert GradComparator.compare(bench / "rank0", bench / "rank0", tmp_path / "same") is None


def test_a_missing_step_is_no_pass_and_level_0_is_refused(trained, tmp_path):
    ran = run("grad_compare", trained("target", steps=2), trained("bench"), "-o", tmp_path / "out", "--no-plots")

    assert ran.status == 1 and "rank0 step 2 is only in the bench" in ran.stdout
    with pytest.raises(UserError, match="keeps no directions"):
        GradComparator.compare(*[trained("plain", grad_level="L0")] * 2, tmp_path / "out")


def test_a_closures_gradient_is_that_of_its_own_step(configure, tmp_path):
    model = nn.Linear(1, 1, bias=False)
    configure("grad_probe").monitor(model)

    torch.optim.SGD(model.parameters(), 0.1).step(lambda: model(torch.tensor([3.0])).backward())

    assert rows(tmp_path / "dump/rank0/grad_summary_0.csv")[1][:2] == ["weight", "3.0"]


def test_gradients_with_a_later_recording_beside_them_do_not_pass(configure, tmp_path):
    for name in ("bench", "target", "target"):
        model = nn.Linear(4, 2)
        configure("grad_probe", name=name).monitor(model)
        model.weight.grad = torch.tensor(GRADIENT)
        torch.optim.SGD(model.parameters(), 0.1).step()

    stale, latest = (
        run("grad_compare", tmp_path / target, tmp_path / "bench", "-o", tmp_path / "out", "--no-plots")
        for target in ("target", "target/run2")
    )

    assert (stale.status, latest.status) == (1, 0) and "run2 holds a later recording" in stale.stdout


def test_a_row_of_sums_is_no_parameter_unless_one_has_that_name(configure, tmp_path):
    for name, factor in (("bench", 1), ("same", 1), ("wrong", 100)):
        model = nn.ParameterDict({"total": torch.zeros(2, 4)})
        configure("grad_probe", name=name).monitor(model)
        model["total"].grad = torch.tensor(GRADIENT) * factor
        torch.optim.SGD(model.parameters(), 0.1).step()
    with (tmp_path / "same/rank0/grad_summary_0.csv").open("a") as file:
        file.write("Grand Total,,,3.6,\n")

    statuses = [
        run("grad_compare", tmp_path / target, tmp_path / "bench", "-o", tmp_path / "out", "--no-plots").status
        for target in ("same", "wrong")
    ]

    assert statuses == [0, 1]
