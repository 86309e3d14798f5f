"""`msprobe config_check` on packs in mindstudio-probe's format, and on logs."""

import json
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from command import run
from safetensors.numpy import save_file

TENSOR = {"max": 1.0, "min": -2.0, "mean": 1e-9, "norm": 3.0}
WEIGHTS, STATIC = "weights/step0/rank0/weight.json", "hyperparameters/hyperparameters_static.json"


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compare(bench, cmp):
    """Compares two packs with these members, and returns each sheet's rows below its header."""
    for name, members in (("bench.zip", bench), ("cmp.zip", cmp)):
        with zipfile.ZipFile(name, "w") as archive:
            for member, content in {"env": {}, "pip": "", **members}.items():
                archive.writestr(member, content if isinstance(content, str) else json.dumps(content))
    assert run("config_check", "-c", "bench.zip", "cmp.zip").status == 0
    return sheets()


def sheets():
    return {sheet.title: list(sheet.values)[1:] for sheet in openpyxl.load_workbook("config_check_result/result.xlsx")}


def test_each_side_of_env_stands_in_its_own_columns_and_each_variable_once():
    cmp = {"HCCL_DETERMINISTIC": "true", "HCCL_INTRA_ROCE_ENABLE": "1"}

    assert compare({"env": {"NCCL_DETERMINISTIC": "0"}}, {"env": cmp})["env"] == [
        ("NCCL_DETERMINISTIC", "HCCL_DETERMINISTIC", "0", "true", "error"),
        ("HCCL_INTRA_ROCE_ENABLE", "HCCL_INTRA_ROCE_ENABLE", "0", "1", "error"),
    ]


def test_a_default_written_out_and_other_device_numbers_are_no_difference():
    bench = {"CUDA_VISIBLE_DEVICES": "0", "CUDA_LAUNCH_BLOCKING": "0", "HOME": "a"}

    assert compare({"env": bench}, {"env": {"CUDA_VISIBLE_DEVICES": "3", "HCCL_DETERMINISTIC": "False"}})["env"] == []


def test_pip_knows_the_libraries_of_a_port_and_ignores_a_build_tag():
    listing = "torch={}\ntorch-npu=2.{n}\nmegatron-core=0.{n}\nMindSpeed=1.{n}\nvllm=0.{n}\nrich={n}\n"

    rows = compare({"pip": listing.format("2.1.0+cpu", n=1)}, {"pip": listing.format("2.1.0", n=10)})["pip"]

    assert [row[0] for row in rows] == ["torch_npu", "megatron.core", "mindspeed", "vllm"]


def test_the_version_of_cann_is_packed_and_compared(monkeypatch):
    for name, version in (("bench", "8.0.RC1"), ("cmp", "8.1.RC1")):
        Path(name, "aarch64-linux").mkdir(parents=True)
        Path(name, "aarch64-linux/ascend_toolkit_install.info").write_text(f"package_name=x\nversion={version}\n")
        monkeypatch.setenv("ASCEND_HOME_PATH", name)
        run("config_check", "-d", "-o", f"{name}.zip")
    run("config_check", "-c", "bench.zip", "cmp.zip")

    assert sheets()["pip"] == [("cann", "8.0.RC1", "8.1.RC1", "error")]


def test_real_differences_in_scripts_and_yaml_fail_and_equal_numbers_pass():
    for name, flags, clip in (
        ("bench", "--lr 1e-4 --min-lr=1e-6 --adam-beta1 0.9 --bf16", 1),
        ("cmp", "--learning-rate 0.0001 --min-lr=1e-5 --adam-beta2 0.9 --fp16", 2),
    ):
        Path("train.sh").write_text(f"torchrun train.py {flags}")
        Path("train.yaml").write_text(f"actor: {{clip: {clip}}}\ncritic: {{clip: 0.5}}")
        run("config_check", "-d", "train.sh", "train.yaml", "-o", f"{name}.zip")
    run("config_check", "-c", "bench.zip", "cmp.zip")

    assert [row[1:] for row in sheets()["hyperparameters"]] == [
        ("min-lr", "min-lr", "1e-6", "1e-5", "pure name", "error"),
        ("actor.clip", "actor.clip", "1", "2", "pure name", "error"),
        ("Only in comparison", "adam-beta2", None, "0.9", None, "error"),
        ("Only in comparison", "fp16", None, "True", None, "error"),
        ("adam-beta1", "Only in benchmark", "0.9", None, None, "error"),
        ("bf16", "Only in benchmark", "True", None, None, "error"),
    ]


def test_a_pack_equals_itself_though_two_keys_end_alike():
    members = {STATIC: {"actor.clip": 1, "critic.clip": 2, "a": {"description": "duplicate_value", "values": [1, 2]}}}

    assert {verdict for _, verdict in compare(members, members)["summary"]} == {"pass"}


def test_statistics_may_differ_by_rounding():
    rounded = {"max": 1.0, "min": -2.0, "mean": -3e-9, "norm": 3.0000005}

    assert ("weights", "pass") in compare({WEIGHTS: {"w": TENSOR}}, {WEIGHTS: {"w": rounded}})["summary"]


def test_a_relative_difference_is_never_negative():
    (row,) = compare({WEIGHTS: {"w": TENSOR}}, {WEIGHTS: {"w": TENSOR | {"min": -3.0}}})["weights"]

    assert row == (0, 0, "w", False, 0, 0.5, 0, 0)


def test_a_parameter_that_one_side_lacks_fails_the_sheet():
    found = compare({WEIGHTS: {"w": TENSOR, "b": TENSOR}}, {WEIGHTS: {"w": TENSOR}})

    assert ("weights", "error") in found["summary"] and found["weights"][1][2:4] == ("b", "only bench have")


def test_a_random_call_pairs_with_its_edited_line():
    def pack(code, count):
        return {"random/rank0.json": {"torch.rand": [{"count": count, "stack": [f"File t.py, line 1, in f, {code}"]}]}}

    assert compare(pack("rand(1).cuda()", 2), pack("rand(1).npu()", 2))["random"][0][4:] == (2, 2, True)
    assert compare(pack("rand(1)", 2), pack("rand(1)", 3))["random"][0][4:] == (2, 3, False)


def test_a_used_folder_gives_only_the_new_result_and_keeps_the_earlier_one():
    compare({WEIGHTS: {"w": TENSOR}}, {WEIGHTS: {"b": TENSOR}})

    assert compare({}, {})["summary"] == [("env", "pass"), ("pip", "pass")]
    assert Path("config_check_result/result.earlier1.xlsx").exists()


def test_packing_again_gives_no_duplicate_members():
    assert [run("config_check", "-d").status for _ in range(2)] == [0, 0]

    with zipfile.ZipFile("config_check_pack.zip") as archive:
        assert archive.namelist() == ["env", "pip", "msprobe/setup.json"]
    assert Path("config_check_pack.earlier1.zip").exists()


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("-d absent.sh", "does not exist"),
        ("-d -o pack.tar", "ends in .zip"),
        ("", "required"),
        ("-vv a b c", "one log"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(words, said):
    ran = run("config_check", *words.split())

    assert (ran.status, list(Path().iterdir())) == (2, []) and said in ran.stderr


def test_verl_logs_leave_out_ray_and_the_profiler_but_not_gray_scale():
    for name, value in (("npu", True), ("bench", False)):
        config = {"lr": "1e-4" if value else 1e-4, "gray_scale": value, "ray_wait": value, "profiler": {"on": value}}
        Path(f"{name}.log").write_text(f"(TaskRunner pid=1) { {'actor_rollout_ref': config} }\n")

    assert run("config_check", "-vc", "npu.log", "bench.log").status == 0
    assert Path("verl_param_compare_result/hyper_params_compare.csv").read_text("utf-8").splitlines() == [
        "\ufeff超参名称,NPU生效值,bench生效值,是否一致",
        "actor_rollout_ref/gray_scale,True,False,否",
        "actor_rollout_ref/lr,'1e-4',0.0001,是",
    ]


def test_a_verl_log_is_checked_against_rules():
    Path("npu.log").write_text(str({"actor_rollout_ref": {}, "data": {"shuffle": False}}))
    Path("rules.yaml").write_text("data: {shuffle: true}\ntrainer/seed: 1")
    table = Path("verl_param_verify_result/hyper_params_verify.csv")

    run("config_check", "-vv", "npu.log")
    assert "data/shuffle,False,False,是" in table.read_text("utf-8")
    run("config_check", "-vv", "rules.yaml", "npu.log")
    assert table.read_text("utf-8").splitlines()[1:] == ["data/shuffle,True,False,否", "trainer/seed,1,NA,否"]


def test_ranks_share_one_pack_in_whichever_order_they_come():
    from msprobe.config_check.write_pack import SharedPack

    for order in ((0, 1), (1, 0)):
        for rank in order:
            SharedPack(Path("pack.zip"), rank).add({f"{order}/{rank}": ""})

    with zipfile.ZipFile("pack.zip") as archive:
        assert [name for name in archive.namelist() if name[0] == "("] == ["(1, 0)/1", "(1, 0)/0"]


def test_two_checkpoints_that_agree_get_a_verdict_too(tmp_path):
    for name in ("a", "b"):
        save_file({"fc.weight": np.eye(2, dtype="f4")}, tmp_path / f"{name}.safetensors")

    ran = run("config_check", "-c", tmp_path / "a.safetensors", tmp_path / "b.safetensors", "-o", tmp_path / "out.json")

    assert ran.status == 0 and ran.stdout.startswith("Verdict    pass") and "out.json" in ran.stdout
