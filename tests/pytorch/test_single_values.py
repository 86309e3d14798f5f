import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from command import compare, read_table

from msprobe.core import SingleComparator, SingleSave
from msprobe.core.errors import UserError

EQUAL, FIRST = "相同元素百分比(%)", "首个不匹配元素索引"


@pytest.fixture
def new_saver(monkeypatch, tmp_path):
    def new_saver(name="dump"):
        monkeypatch.setattr(SingleSave, "_instance", None)
        return SingleSave(str(tmp_path / name))

    return new_saver


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_mindspeed_rl_s_values_are_saved_in_mindstudio_probe_s_folders(new_saver, tmp_path):
    saver = new_saver()
    saver.save({"responses": [torch.tensor([2**24 + 1, 3]), torch.tensor([4])]})
    saver.save({"loss": torch.tensor([3.0, -4.0], requires_grad=True)})
    saver.save({"loss": torch.tensor(1.0)})
    saver.step()
    SingleSave.save({"loss": 0.5})

    data = tmp_path / "dump/data"
    assert [name for name in files_in(data) if name.endswith(".npy")] == [
        "loss/step0/rank0/micro_step0/loss.npy",
        "loss/step0/rank0/micro_step1/loss.npy",
        "loss/step1/rank0/micro_step0/loss.npy",
        "responses/step0/rank0/micro_step0/responses.0.npy",
        "responses/step0/rank0/micro_step0/responses.1.npy",
    ]
    assert np.load(data / "responses/step0/rank0/micro_step0/responses.0.npy").tolist() == [2**24 + 1, 3]
    statistics = json.loads((data / "loss/step0/rank0/micro_step0/loss.json").read_text())
    assert statistics == {"data": {"max": 3, "min": -4, "mean": -0.5, "norm": 5, "shape": [2]}}


def test_nothing_is_overwritten_and_no_name_leaves_the_folder(new_saver, tmp_path):
    saver = new_saver()
    for number in range(2):
        saver.save_ex({"x": torch.tensor(number)})
    saver.save_ex({"..": {"../y": torch.ones(0)}}, micro_batch=3)
    new_saver().save_ex({"x": torch.tensor(2)})

    assert [name for name in files_in(tmp_path) if name.endswith(".npy")] == [
        "dump/data/%2E./step0/rank0/micro_step3/%2E..%2E.%2Fy.npy",
        "dump/data/x/step0/rank0/x.npy",
        "dump/data/x/step0/rank0/x~2.npy",
        "dump/run2/data/x/step0/rank0/x.npy",
    ]
    with pytest.raises(UserError, match="run2 holds a later recording"):
        SingleComparator.compare(tmp_path / "dump", tmp_path / "dump", tmp_path / "out")


def test_settings_are_saved_and_what_cannot_be_is_said(new_saver, tmp_path, caplog):
    saver = new_saver()
    saver.save_config({"actor": {"dtype": torch.bfloat16}})
    (tmp_path / "dump/data").touch()
    saver.save({"text": "a", "x": torch.ones(1)})

    assert json.loads((tmp_path / "dump/configurations.json").read_text()) == {"actor": {"dtype": "torch.bfloat16"}}
    assert "text was not saved" in caplog.text and "The training goes on" in caplog.text
    with pytest.raises(UserError, match="give a dictionary"):
        saver.save(torch.ones(1))


def test_saving_adds_no_call_to_a_recording(new_saver, record):
    saver, x = new_saver(), torch.ones(2, dtype=torch.bfloat16)

    assert record(lambda: saver.save({"x": x.sin()})).names == ["Tensor.sin.0.forward"]


@pytest.mark.slow
def test_a_fault_is_told_from_rounding_and_a_missing_value_does_not_pass(new_saver, tmp_path):
    values = torch.linspace(1, 2, 1000)
    saver = new_saver("target")
    saver.save({"log_prob": values.bfloat16(), "advantages": torch.tensor([1.0, 2.0, 0.0, 4.02])})
    saver.save({"responses": [torch.tensor([5, 6]), torch.tensor([7, 8, 9])]})
    saver = new_saver("bench")
    saver.save({"log_prob": values, "advantages": torch.tensor([1.0, 4.0, 0.0, 4.0])})
    saver.save({"responses": [torch.tensor([5, 6]), torch.tensor([7, 8]), torch.tensor([1])]})

    assert SingleComparator.compare(tmp_path / "target", tmp_path / "bench", tmp_path / "out", 1) == "error"

    (rounded,), (wrong,) = (read_table(tmp_path / f"out/{name}.xlsx") for name in ("log_prob", "advantages"))
    assert rounded["Verdict"] == "pass" and rounded[EQUAL] < 50
    assert list(wrong.values())[:-1] == [0, 0, 0, 0, "[4]", "[4]", 50, 1, 2, 0.5, 50, 75, "error"]
    responses = [
        (row["id"], row[EQUAL], row[FIRST], row["Verdict"]) for row in read_table(tmp_path / "out/responses.xlsx")
    ]
    assert responses == [(0, 100, None, "pass"), (1, 0, 2, "error"), (2, 0, None, "warning")]
    assert compare(tmp_path, tmp_path / "target", tmp_path / "bench").status == 1


@pytest.mark.slow
def test_equal_runs_pass_whatever_their_dtypes(new_saver, tmp_path):
    dtypes = [torch.bool, torch.uint8, torch.float16, torch.bfloat16, torch.complex64, torch.float8_e4m3fn]
    for side in ("target", "bench"):
        values = [torch.arange(6).view(2, 3).T.to(dtype) for dtype in dtypes]
        new_saver(side).save({"x": [*values, torch.ones(0), torch.tensor(1, dtype=torch.bfloat16)]})

    assert SingleComparator.compare(tmp_path / "target", tmp_path / "bench", tmp_path / "out", 1) == "pass"
    assert [row[EQUAL] for row in read_table(tmp_path / "out/x.xlsx")] == [100] * 8


def test_importing_core_imports_nothing_else():
    code = "import sys, msprobe.core; print(sorted(m for m in sys.modules if m.startswith(('msprobe', 'numpy'))))"

    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "['msprobe', 'msprobe.core']"
