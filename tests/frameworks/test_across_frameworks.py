import importlib.util
import json
import subprocess
import sys

import pytest
import twin_models

import msprobe

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("mindspore"), reason="needs MindSpore")]
SETTINGS = [(task, level) for task in ("tensor", "statistics") for level in ("L0", "mix")]


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("twins")
    for framework in ("mindspore", "pytorch"):
        configs = []
        for task, level in SETTINGS:
            for name in (f"{framework}-{task}-{level}", f"{framework}-{task}-{level}-faulty"):
                configs.append(f"{name}.json")
                (folder / configs[-1]).write_text(json.dumps({"task": task, "level": level, "dump_path": name}))
        subprocess.run([sys.executable, twin_models.__file__, framework, *configs], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize(("task", "level"), SETTINGS)
def test_one_model_in_both_frameworks_compares_clean(dumps, task, level):
    result = msprobe.compare(dumps / f"mindspore-{task}-{level}", dumps / f"pytorch-{task}-{level}")

    # A Dense is two primitives, and a Linear one call: those have no partner.
    assert not result.findings and result.verdict == ("pass" if level == "L0" else "warning")


@pytest.mark.parametrize(("task", "level"), SETTINGS)
def test_a_planted_fault_comes_first(dumps, task, level):
    result = msprobe.compare(dumps / f"mindspore-{task}-{level}-faulty", dumps / f"pytorch-{task}-{level}")

    wanted = "Cell.norm.LayerNorm.forward.0" if level == "L0" else "Primitive.layer_norm.LayerNorm.0.forward"
    assert result.findings[0].call == wanted
