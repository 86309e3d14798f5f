"""What has been released stays. Nothing in `released.txt` or `stored/` is ever changed or removed."""

import io
import json
import pkgutil
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import surface
from command import run
from dump_builder import DumpBuilder
from profiles import profile

import msprobe
from msprobe.capture.online.wire import Link
from msprobe.config.module_names import load_module_names
from msprobe.pytorch import PrecisionDebugger

STORED = Path(__file__).with_name("stored")
CHECKOUT = Path(__file__).parents[2]
# The version of `row_sums.bin` and of an online check is in their bytes, which the tests below compare.
VERSIONS = {
    "dump": "msprobe.dump.model:FORMAT_VERSION",
    "layout": "msprobe.capture.layout:LAYOUT_VERSION",
    "module_names": "msprobe.config.module_names:_VERSION",
    "policy": "msprobe.config.policy:VERSION",
    "profile": "msprobe.profiler.report.profile_files:SCHEMA",
    "setup": "msprobe.config.setups.model:SETUP_VERSION",
    "steps": "msprobe.dump.curves.part_format:VERSION",
    "summary": "msprobe.report.summary_json:SCHEMA",
}
X = np.array([1, -2, 3], np.float32)


def test_the_public_surface_loses_nothing_and_grows_only_on_purpose():
    current, released = surface.current(), surface.released()

    assert released - current == set(), "programs depend on these"
    assert current - released == set(), surface.__doc__


def test_each_name_that_the_docs_import_is_released():
    pages = "".join(page.read_text() for page in (CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")))
    imports = re.findall(r"^from (msprobe[\w.]*) import (.+)", pages, re.MULTILINE)
    shown = {f"{module}:{name}" for module, names in imports for name in names.split(", ")}

    assert shown - {name.removesuffix(".__init__") for name in surface.names()} == set()


@pytest.mark.parametrize(
    ("returned", "members"),
    [
        ("msprobe.profiler.framework.task_descriptions:Framework", "task_map points problems has_operator"),
        ("msprobe.pytorch.monitoring.monitor:Monitor", "start stop __enter__"),
        (
            "msprobe.pytorch.compile_accuracy_checker.checks:CompareResult",
            "verdict all_pass loss_compiled loss_eager loss_diff diffs",
        ),
    ],
)
def test_what_a_public_function_returns_keeps_its_documented_members(returned, members):
    pytest.importorskip("torch")
    kind = pkgutil.resolve_name(returned)

    assert set(members.split()) <= {*dir(kind), *getattr(kind, "__annotations__", ())}


@pytest.mark.parametrize(("sample", "version"), VERSIONS.items())
def test_each_format_that_is_written_has_a_stored_sample(sample, version):
    assert (STORED / f"{sample}-{pkgutil.resolve_name(version)}").is_dir()


@pytest.mark.parametrize("dump", sorted(STORED.glob("dump-*")), ids=lambda path: path.name)
@pytest.mark.parametrize(("task", "factor"), [("tensor", 3.0), ("statistics", 2.0)])
def test_a_stored_dump_opens_whole(dump, task, factor, tmp_path):
    """Each holds `torch.mul(X, factor)`, forward and backward."""
    itself = msprobe.compare(dump / task, dump / task)
    assert (itself.verdict, itself.coverage.compared, itself.incomplete) == ("pass", 6, [])

    for name, result in (("same", X * factor), ("other", X * factor + 1)):
        fresh = DumpBuilder(tmp_path / name, task)
        fresh.forward("Torch.mul.0.forward", [X, factor], [result])
        rows = msprobe.compare(fresh.save(), dump / task / "dump.json").to_dataframe().set_index("NPU Name")
        assert (rows.loc["Torch.mul.0.forward.output.0", "Verdict"] == "error") == (name == "other")


def test_todays_recording_agrees_with_a_stored_one(tmp_path):
    torch = pytest.importorskip("torch")
    x, arriving = torch.tensor(X, requires_grad=True), torch.ones(3)
    with PrecisionDebugger(task="statistics", dump_path=tmp_path, level="L1").start(rank_id=0):
        torch.mul(x, 2.0).backward(arriving)
    PrecisionDebugger.close()

    for dump in STORED.glob("dump-*"):
        rows = msprobe.compare(tmp_path / "step0/rank0", dump / "statistics").to_dataframe()
        assert list(rows["Verdict"]) == ["pass"] * 6 and rows["RelativeL2"].max() == 0


def test_todays_layout_and_row_sums_agree_with_stored_ones(tmp_path):
    torch = pytest.importorskip("torch")
    model = torch.nn.Embedding.from_pretrained(torch.arange(6.0).view(2, 3))
    with PrecisionDebugger(task="statistics", dump_path=tmp_path, level="L0").start(model, rank_id=0):
        model(torch.tensor([[1, 0]]))
    PrecisionDebugger.close()

    fresh, stored = tmp_path / "step0/rank0", STORED / "layout-1"
    assert (fresh / "row_sums.bin").read_bytes() == (stored / "row_sums.bin").read_bytes()
    today, earlier = (json.loads((folder / "layout.json").read_text()) for folder in (fresh, stored))
    ids = [layout.pop("passes")[0]["record"]["input_args"][0]["row_sums"] for layout in (today, earlier)]
    assert ids[0] == ids[1] and {key: today[key] for key in earlier} == earlier


@pytest.mark.parametrize("results", sorted(STORED.glob("summary-*")), ids=lambda path: path.name)
def test_stored_results_are_judged_again(results, tmp_path):
    ran = run("gate", results)
    assert ran.status == 1 and "Torch.mul.0.forward" in ran.stdout

    shutil.copytree(results, tmp_path, dirs_exist_ok=True)
    (table,) = tmp_path.glob("*.csv")
    table.rename(tmp_path / table.name.replace("rank0", "rank1"))
    assert table.name in run("gate", tmp_path).stdout  # which only the summary knows of


@pytest.mark.parametrize("folder", sorted(STORED.glob("steps-*")), ids=lambda path: path.name)
def test_a_stored_monitored_run_opens_whole(folder):
    checked = msprobe.check_run(folder)

    assert (checked.verdict, len(checked.to_dataframe())) == ("pass", 26)


@pytest.mark.parametrize("folder", sorted(STORED.glob("setup-*")), ids=lambda path: path.name)
def test_a_stored_setup_and_a_stored_pack_give_their_settings(folder, tmp_path):
    (tmp_path / "train.sh").write_text("python train.py --lr 0.2")

    for name in ("setup.json", "pack.zip"):
        assert "lr is 0.1 against 0.2" in run("config", "diff", folder / name, tmp_path / "train.sh").stdout


@pytest.mark.parametrize("folder", sorted(STORED.glob("policy-*")), ids=lambda path: path.name)
def test_a_stored_policy_accepts_the_stored_fault(folder):
    assert run("gate", STORED / "summary-1", "--policy", folder / "policy.yaml").status == 0


@pytest.mark.parametrize("folder", sorted(STORED.glob("module_names-*")), ids=lambda path: path.name)
def test_stored_module_names_extend_the_table(folder):
    names = load_module_names(folder / "names.yaml")

    assert names.usual_path("backbone.attention.wo") == "self_attn.o_proj" and len(names.fused["wqkv"]) == 3


@pytest.mark.parametrize(("action", "sides"), [("summary", 1), ("diff", 2)])
def test_todays_profile_reports_have_the_keys_and_numbers_of_stored_ones(action, sides):
    def holds(today, earlier):
        if isinstance(earlier, dict):
            return all(key in today and holds(today[key], value) for key, value in earlier.items())
        if isinstance(earlier, list):
            return len(today) == len(earlier) and all(map(holds, today, earlier))
        return isinstance(today, str) if isinstance(earlier, str) else today == earlier  # the wording may change

    _, today = profile(action, *[STORED / "profile-1/trace.json"] * sides)

    assert holds(today, json.loads((STORED / f"profile-1/profile_{action}.json").read_text()))


def test_the_messages_of_an_online_check_keep_their_bytes():
    messages = [({"kind": "hello", "rank": 0, "ranks": [0]}, b""), ({"kind": "bytes"}, X.tobytes())]
    stored, sent = (STORED / "online-1/messages.bin").read_bytes(), io.BytesIO()
    for message in messages:
        Link(sent, "a file").send(*message)

    reader = Link(io.BytesIO(stored), "a file")
    assert sent.getvalue() == stored and [reader.receive() for _ in messages] == messages
