"""Inputs that fuzzing found to end in a traceback."""

import functools
import json

import numpy as np
import pytest
from command import compare, run
from dump_builder import DumpBuilder
from small_runs import X, two_sides

from msprobe.config.remarks import describe_setting


def test_a_comparison_with_a_threshold_that_is_no_number_is_still_judged(tmp_path):
    for side, result in (("target", X > 0), ("bench", X > 2)):
        builder = DumpBuilder(tmp_path / side, "tensor")
        builder.forward("Torch.gt.0.forward", [X, "one"], [np.asarray(result)])
        builder.save()

    assert compare(tmp_path, tmp_path / "target", tmp_path / "bench").summary["verdict"] == "error"


def test_a_tensor_whose_name_no_file_can_have_is_unreadable(tmp_path):
    target, bench = two_sides(tmp_path, "tensor")
    content = json.loads((target / "dump.json").read_text())
    content["data"]["Torch.neg.0.forward"]["output"][0]["data_name"] = "\ud800.npy"
    (target / "dump.json").write_text(json.dumps(content))

    assert compare(tmp_path, target, bench).summary["coverage"]["unreadable"] == 1


@pytest.mark.parametrize("path", ["x" * 5000, "\ud800"], ids=["long", "surrogate"])
def test_a_path_that_no_file_can_have_is_refused(tmp_path, path):
    (tmp_path / "input.json").write_text(json.dumps({"npu_path": path, "bench_path": str(tmp_path)}))

    ran = run("compare", "-i", tmp_path / "input.json", "-o", tmp_path / "out")

    assert ran.status == 2 and "cannot use" in ran.stderr


@pytest.mark.parametrize("content", [{"step": ["\ud800"]}, {"\ud800": 1}], ids=["value", "key"])
def test_half_a_character_in_a_config_is_named(tmp_path, content):
    (tmp_path / "config.json").write_text(json.dumps({"dump_path": "dump", **content}))

    ran = run("config", "validate", tmp_path / "config.json")

    assert ran.status == 2 and r"holds \ud800" in ran.stdout + ran.stderr


def test_an_endless_total_time_is_a_bad_row(tmp_path):
    rows = f"OP Type,Core Type,Count,Total Time(us)\nAdd,AI_CORE,3,4.5\nMul,AI_CORE,3,{'9' * 400}\n"
    (tmp_path / "op_statistic.csv").write_text(rows)

    ran = run("profile", "summary", tmp_path / "op_statistic.csv", "-o", tmp_path / "out")

    assert ran.status != 3 and "line 3" in ran.stdout + ran.stderr


def test_a_value_nested_as_deep_as_json_allows_is_shown_in_part():
    value = functools.reduce(lambda inner, _: [inner], range(100_000), [])

    assert describe_setting("x", value) == f'"x" is {"[" * 157}...'


@pytest.mark.parametrize("shard", ["9" * 5000, "\ud800", "\0"], ids=["digits", "surrogate", "NUL"])
def test_an_index_that_names_an_impossible_file_never_passes(tmp_path, shard):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"w": shard}}))

    ran = run("compare", index, index, "-o", tmp_path / "out")

    assert ran.status in (1, 2) and "Traceback" not in ran.stderr


@pytest.mark.slow
def test_a_metadata_file_that_names_an_impossible_file_is_refused(tmp_path):
    torch = pytest.importorskip("torch")
    from saved_models import save_distributed

    metadata = save_distributed(tmp_path / "saved", {"w": torch.ones(2)}) / ".metadata"
    metadata.write_bytes(metadata.read_bytes().replace(b"__0_0", "\ud800_0".encode(errors="surrogatepass")))

    ran = run("compare", metadata.parent, metadata.parent, "-o", tmp_path / "out")

    assert ran.status == 2 and "not in its folder" in ran.stderr
