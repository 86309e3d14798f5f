"""Pairing where the two sides use other names."""

import numpy as np
import pytest
from command import compare
from dump_builder import DumpBuilder, record_pair
from scenes import normal

X, W = normal(4, 4), normal(4, 4, seed=1)


def partners(ran):
    return {name: row["Bench Name"] for name, row in ran.rows.items()}


def mapped(folder, sides, flag, text):
    (folder / "mapping.yaml").write_text(text)
    return compare(folder, *sides, flag, folder / "mapping.yaml")


def across_frameworks(folder, record):
    """`record(dump, is_mindspore)`, with MindSpore as the target."""
    for framework in ("mindspore", "pytorch"):
        dump = DumpBuilder(folder / framework, framework=framework)
        record(dump, framework == "mindspore")
        dump.save()
    return folder / "mindspore", folder / "pytorch"


def renamed_layers(dump, is_mindspore):
    """Two layers of one shape, so that only a mapping can tell which is which."""
    layers = [("up", "fc", W), ("down", "proj", -W)]
    block = "Cell.block.Block.forward.0" if is_mindspore else "Module.mlp.MLP.forward.0"
    for cell, module, weight in layers if is_mindspore else layers[::-1]:
        name = f"Cell.block.{cell}.Dense.forward.0" if is_mindspore else f"Module.mlp.{module}.Linear.forward.0"
        dump.forward(name, [X], [X @ weight], parent=block)
    dump.forward(block, [X], [X + 1])


@pytest.mark.parametrize(
    ("flag", "text"),
    [
        ("-cm", "block.up.Dense: mlp.fc.Linear\nblock.down.Dense: mlp.proj.Linear\nblock.Block: mlp.MLP"),
        ("-lm", "TopLayer: {block: mlp}\nBlock: {up: fc, down: proj}"),
    ],
)
def test_a_mapping_pairs_modules(tmp_path, flag, text):
    ran = mapped(tmp_path, across_frameworks(tmp_path, renamed_layers), flag, text)

    assert partners(ran)["Cell.block.up.Dense.forward.0.output.0"] == "Module.mlp.fc.Linear.forward.0.output.0"
    assert ran.summary["verdict"] == "pass"


def test_an_api_mapping_pairs_arguments_in_another_order(tmp_path):
    def record(dump, is_mindspore):
        name, inputs = ("Primitive.Fused", [W, X]) if is_mindspore else ("Torch.matmul", [X, W])
        dump.forward(f"{name}.0.forward", inputs, [X @ W])

    text = "- {ms_api: Primitive.Fused, pt_api: Torch.matmul, ms_args: [0, 1], pt_args: [1, 0], ms_outputs: [0], pt_outputs: [0]}"  # noqa: E501
    ran = mapped(tmp_path, across_frameworks(tmp_path, record), "-am", text)

    assert partners(ran)["Primitive.Fused.0.forward.input.0"] == "Torch.matmul.0.forward.input.1"
    assert ran.summary["verdict"] == "pass"


def test_a_data_mapping_pairs_single_rows_and_their_fault_is_found(tmp_path):
    def record(dump, is_target):
        dump.forward("Custom.a.0.forward" if is_target else "Custom.b.0.forward", [X], [W * (1 + is_target)])

    text = "Custom.a.0.forward.output.0: Custom.b.0.forward.output.0\nCustom.z.0.forward.output.0: x"
    ran = mapped(tmp_path, record_pair(tmp_path, record), "-dm", text)

    assert ran.rows["Custom.a.0.forward.output.0"]["Verdict"] == "error"
    assert 'nothing matches "Custom.z.0.forward.output.0"' in ran.stdout


@pytest.mark.parametrize(
    ("flag", "text", "key"),
    [
        ("-am", "- {ms_api: Mint.abs}", "pt_api"),
        ("-am", "- {ms_api: Mint.abs, pt_api: Torch.abs, ms_args: [0, 1], pt_args: [0]}", "ms_args"),
        ("-cm", "block.Block: [1]", "block.Block"),
        ("-lm", "TopLayer: mlp", "TopLayer"),
        ("-dm", "row: one\nrow: two", "row"),
    ],
)
def test_a_fault_in_a_mapping_is_named_by_file_and_key(tmp_path, flag, text, key):
    ran = mapped(tmp_path, across_frameworks(tmp_path, renamed_layers), flag, text)

    assert (ran.status, "mapping.yaml" in ran.stderr, key in ran.stderr) == (2, True, True)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("Mint.tanh", "Torch.tanh"),
        ("Functional.dense", "Functional.linear"),
        ("Functional.equal", "Torch.eq"),
        ("Tensor.swapaxes", "Tensor.transpose"),
        ("Primitive.ReduceMean", "Tensor.mean"),
        ("Primitive.MatMulExt", "Torch.matmul"),
        ("Primitive.GeLU", "Functional.gelu"),
        ("Primitive.Cast", "Tensor.to"),
    ],
)
def test_mindspore_lines_up_with_pytorch_without_a_flag(tmp_path, ours, theirs):
    def record(dump, is_mindspore):
        dump.forward(f"{ours if is_mindspore else theirs}.0.forward", [X], [W])

    ran = compare(tmp_path, *across_frameworks(tmp_path, record))

    assert partners(ran)[f"{ours}.0.forward.output.0"] == f"{theirs}.0.forward.output.0"


@pytest.mark.parametrize(("aten", "api"), [("_softmax.default", "softmax"), ("_to_copy.default", "to")])
def test_aten_names_line_up_with_torch_names(tmp_path, aten, api):
    def record(dump, is_target):
        dump.forward(f"Aten.{aten}.0.forward" if is_target else f"Tensor.{api}.0.forward", [X], [W])

    assert compare(tmp_path, *record_pair(tmp_path, record)).summary["coverage"]["compared"] == 2


@pytest.mark.parametrize("mode", ["tensor", "statistics", "md5"])
def test_fuzzy_matching_ignores_call_numbers(tmp_path, mode):
    def record(dump, is_target):
        for number in range(3):
            dump.forward(f"Torch.abs.{number + is_target}.forward", [X + number], [np.abs(X + number)])

    ran = compare(tmp_path, *record_pair(tmp_path, record, mode), "--fuzzy_match")

    assert partners(ran)["Torch.abs.1.forward.output.0"] == "Torch.abs.0.forward.output.0"
    assert ran.summary["verdict"] == "pass"


def test_a_listed_result_that_no_call_has_is_reported(tmp_path):
    sides = record_pair(tmp_path, lambda dump, is_target: dump.forward("Torch.abs.0.forward", [X], [abs(X)]))

    ran = mapped(tmp_path, sides, "-am", "- {ms_api: Torch.abs, pt_api: Torch.abs, ms_output: [5], pt_output: [7]}")

    assert 'mapping.yaml: under "Torch.abs", nothing matches output.5' in ran.stdout
