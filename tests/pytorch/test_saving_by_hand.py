import csv
import os

import pytest
import torch
from recordings import Recording, run_script

from msprobe.core.errors import UserError
from msprobe.pytorch import acl_save, set_fx_dump_config, set_ge_dump_config


def test_acl_save_numbers_its_files_and_keeps_those_of_an_earlier_run(tmp_path, caplog):
    (tmp_path / "act_0.pt").write_text("earlier")
    whole = torch.arange(1000.0, requires_grad=True)
    for part in (whole[:2], whole[2:4].bfloat16()):
        assert acl_save(part, str(tmp_path / "act.pt")) is part

    first, second = (torch.load(tmp_path / f"act_{number}.pt") for number in (1, 2))
    assert (first.tolist(), first.untyped_storage().nbytes(), first.requires_grad) == ([0, 1], 8, False)
    assert (second.tolist(), second.dtype) == ([2, 3], torch.bfloat16)
    assert (tmp_path / "act_0.pt").read_text() == "earlier" and "from an earlier run" in caplog.text


def test_acl_save_adds_no_call_to_a_recording(record, tmp_path):
    x = torch.ones(2)

    assert record(lambda: acl_save(x.sin(), tmp_path / "new/x.pt")).names == ["Tensor.sin.0.forward"]


def test_acl_save_is_refused_during_a_capture(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: True, raising=False)

    with pytest.raises(UserError, match="AclGraphDumper"):
        acl_save(torch.ones(2), tmp_path / "x.pt")
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_random_save_lists_each_draw_and_changes_neither_draws_nor_recordings(tmp_path):
    script = """
        import random, numpy, torch
        from msprobe.pytorch import PrecisionDebugger, random_save, seed_all

        def draw():
            return random.random(), numpy.random.rand(), torch.randn(1).item(), torch.ones(1).uniform_().item()

        seed_all(0)
        plain = draw()
        random_save("first"), random_save("out"), seed_all(0)
        with PrecisionDebugger(dump_path="dump"):
            assert draw() == plain
        seed_all(0, is_enhanced=True)
        assert draw() == draw()
    """
    ran = run_script(tmp_path, script)

    assert ran.returncode == 0, ran.stderr
    (path,) = tmp_path.glob("*/random_proc*_*.csv")
    rows = list(csv.DictReader(path.read_text("utf-8-sig").splitlines(keepends=True)))
    names = ("python_random.random", "numpy_random.rand", "torch_random.randn", "tensor_random.uniform_")
    assert [row["api_name"] for row in rows] == [f"{name}.{number}" for number in range(3) for name in names]
    assert all("in draw" in row["stack"].splitlines()[0] for row in rows)
    assert {"Torch.randn.0.forward", "Tensor.uniform_.0.forward"} <= set(Recording(tmp_path / "dump").names)


@pytest.mark.parametrize("function", [set_fx_dump_config, set_ge_dump_config])
def test_the_settings_of_torchair_dumps_say_what_to_do_instead(function):
    with pytest.raises(UserError, match=r"(?s)is left out.*try: "):
        function(dump_path="dump")
