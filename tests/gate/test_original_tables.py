"""Tables of mindstudio-probe are judged by the same rules as the dumps that they came from."""

import csv
from pathlib import Path

import numpy as np
import pytest
from command import compare, read_table, run
from dump_builder import record_pair

from msprobe.dump.model import Phase, Role
from msprobe.gate.original.row_names import locate_table, parse_row_name

X, W, NOISE = np.random.default_rng(0).standard_normal((3, 32, 32)).astype(np.float32)
LEFT_OUT = ("Verdict", "Origin", "Reason", "RelativeL2", "Accuracy Reached or Not")


def save_as_passed(tmp_path, ran, without=(), arrange=list):
    """Save the tables without our columns, and with the verdict `pass` in every row. Returns their paths."""
    (tmp_path / "saved").mkdir(exist_ok=True)
    paths = [tmp_path / "saved" / table.name for table in ran.tables]
    for table, path in zip(ran.tables, paths, strict=True):
        rows = [row | {"Result": "pass", "Err_message": "[]"} for row in read_table(table)]
        with path.open("w", newline="") as file:
            columns = [column for column in rows[0] if column not in (*LEFT_OUT, *without)]
            writer = csv.DictWriter(file, columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(arrange(rows))
    return paths


def gate(*arguments):
    ran = run("gate", *arguments)
    return ran.stdout.split()[1].rstrip(":"), " ".join(ran.stdout.split())


def layers(change):
    def record(dump, is_target):
        x = X
        for number in range(4):
            y = change(np.tanh(x)) if is_target and number == 1 else np.tanh(x)
            dump.forward(f"Torch.tanh.{3 - number}.forward", [x], [y])
            dump.forward(f"Torch.mul.{number}.forward", [y, 1.5], [x := y * np.float32(1.5)])

    return record


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "without"), [("tensor", []), ("tensor", ["EucDist"]), ("statistics", [])])
@pytest.mark.parametrize("order", ["as run", "reversed", "by name"])
@pytest.mark.parametrize(("factor", "verdict"), [(1 + 2e-7, "pass"), (1.001, "error")])
def test_a_small_fault_is_named_and_later_rows_inherit_it(tmp_path, mode, without, order, factor, verdict):
    ran = compare(tmp_path, *record_pair(tmp_path, layers(lambda y: y * np.float32(factor)), mode), form="-tp")
    arrange = {"as run": list, "reversed": reversed, "by name": lambda rows: sorted(rows, key=lambda r: r["NPU Name"])}

    found, screen = gate(*save_as_passed(tmp_path, ran, without, arrange[order]))

    assert found == ran.summary["verdict"] == verdict
    assert ("Torch.tanh.2.forward.output.0" in screen, "Torch.mul" in screen) == (verdict == "error", False)


@pytest.mark.slow
@pytest.mark.parametrize("without", [[], ["EucDist"]])
def test_values_in_another_order_fail_although_their_statistics_agree(tmp_path, without):
    ran = compare(tmp_path, *record_pair(tmp_path, layers(lambda y: y[::-1].copy())), form="-tp")

    assert gate(*save_as_passed(tmp_path, ran, without))[0] == "error"


def test_a_policy_rules_on_inherited_rows_as_in_our_own_tables(tmp_path):
    ran = compare(tmp_path, *record_pair(tmp_path, layers(lambda y: y * np.float32(1.001))), form="-tp")
    (tmp_path / "policy.yaml").write_text("version: 1\naccept: [{match: Torch.tanh.2, reason: known, max_abs: 0.01}]")

    for table in (*ran.tables, *save_as_passed(tmp_path, ran)):
        verdict, screen = gate(table, "--policy", tmp_path / "policy.yaml")
        assert verdict == "warning" and "leaves 10 rows unchecked" in screen


def test_arguments_are_compared_but_not_dtypes_or_devices(tmp_path):
    def record(dump, is_target):
        dtype = {"type": "torch.dtype", "value": "torch.float32" if is_target else "torch.float64"}
        dump.forward("Torch.sum.0.forward", [X, "npu:0" if is_target else "cuda:0"], [X.sum()], {"dtype": dtype})
        dump.forward("Torch.clamp.0.forward", [X], [X], {"max": 9.0 if is_target else 8.0})

    verdict, screen = gate(*save_as_passed(tmp_path, compare(tmp_path, *record_pair(tmp_path, record), form="-tp")))

    assert verdict == "error" and "9.0 against 8.0" in screen and "Torch.sum" not in screen


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "alone", "together"), [(0, "warning", "pass"), (0.05, "warning", "error")])
def test_a_collective_is_decided_only_with_the_other_ranks_tables(tmp_path, fault, alone, together):
    for rank in range(2):

        def record(dump, is_target, rank=rank):
            half = (X * (1 + fault * NOISE) if is_target else X).astype(np.float32)
            half = half.astype(np.float16) if is_target else half
            sent = (half + np.float32(0), np.zeros_like(X))[rank].astype(np.float32)
            if rank == 0:
                dump.forward("Torch.abs.0.forward", [abs(X)], [abs(half)])
                dump.forward("Tensor.float.0.forward", [abs(half)], [abs(sent)])
            dump.forward("Distributed.all_reduce.0.forward", [abs(sent)], [abs(half).astype(np.float32)])

        sides = record_pair(tmp_path, record, inner=f"rank{rank}")
    tables = save_as_passed(tmp_path, compare(tmp_path, *sides, form="-tp"))

    verdict, screen = gate(tables[1])
    assert verdict == alone and "tables of all ranks" in screen
    assert gate(*tables)[0] == together


def test_weights_of_a_later_step_are_decided_only_with_the_step_before(tmp_path):
    for step in range(2):

        def record(dump, is_target, step=step):
            weight = W + np.float32(step * (0.01 + 0.05 * is_target)) * NOISE
            dump.forward("Module.fc.Linear.forward.0", [X], [X @ weight.T], parameters={"weight": weight})

        sides = record_pair(tmp_path, record, inner=f"step{step}/rank0")
    tables = save_as_passed(tmp_path, compare(tmp_path, *sides, form="-tp"))

    verdict, screen = gate(tables[1])
    assert verdict == "warning" and "the step before" in screen
    assert gate(*tables)[0] == "error"
    assert gate(tables[1].rename(tmp_path / "compare_result.csv"))[0] == "error"  # one weight is no update


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Torch.sum.3.forward.input.dim.0", ("Torch.sum", 3, Phase.FORWARD, "input.dim.0", Role.INPUT)),
        ("Module.a.Net.forward.1.kwargs.mask", ("Module.a.Net", 1, Phase.FORWARD, "input.mask", Role.INPUT)),
        ("Module.output.Net.backward.0.output.0", ("Module.output.Net", 0, Phase.BACKWARD, "output.0", Role.OUTPUT)),
        ("Module.a.Net.parameters_grad.bias", ("Module.a.Net", 0, Phase.PARAMETER_GRADIENTS, "bias", Role.OUTPUT)),
        ("Module.a.Net.parameters_grad.2.bias", ("Module.a.Net", 2, Phase.PARAMETER_GRADIENTS, "bias", Role.OUTPUT)),
        ("batch.1.debug.pair.0", ("batch", 1, Phase.SAVED, "pair.0", Role.OUTPUT)),
        ("Default_ReLU-op0.2.input.0", ("Kernel.", 0, Phase.FORWARD, "input.0", Role.INPUT)),
        ("/a/ReLU.op0.2.0.17.output.1.ND.npy", ("Kernel.ReLU", 0, Phase.FORWARD, "output.1", Role.OUTPUT)),
    ],
)
def test_row_names_of_every_generation_are_understood(name, expected):
    assert parse_row_name(name)[1:6] == expected


@pytest.mark.parametrize(
    ("path", "place"),
    [
        ("out/compare_result_rank3-rank3_20240101120000.xlsx", (None, 3)),
        ("out/step2/compare_result_rank10_20240101120000.csv", (2, 10)),
        ("out/compare_result_1_5_20240101120000.xlsx", (5, 1)),
        ("out/compare_result_proc77_20240101120000.csv", (None, None)),
    ],
)
def test_the_path_gives_the_step_and_the_rank(path, place):
    assert locate_table(Path(path))[1][:2] == place
