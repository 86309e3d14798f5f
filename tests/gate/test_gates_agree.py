"""Every way to gate a comparison gives the same answer, for generated pairs of dumps."""

import tempfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from command import compare, read_table, run
from dump_builder import DumpBuilder
from hypothesis import given, settings
from hypothesis import strategies as st

OPERATORS = {"tanh": np.tanh, "neg": np.negative, "sin": np.sin, "abs": np.abs}
CHANGES = {
    "none": lambda y: y,
    "rounding": lambda y: np.nextafter(y, y + 1),
    "1% too large": lambda y: y * np.float32(1.01),
    "100 times too large": lambda y: y * np.float32(100),
    "reversed": lambda y: y[::-1].copy(),
    "one NaN": lambda y: np.where(y == y.max(), np.float32("nan"), y),
    "another shape": lambda y: y[1:],
    "float16": lambda y: y.astype(np.float16),
}
EVENTS = ["none", "none", "stops early", "extra call", "lost file", "cut off", "lost rank", "stale", "all NaN"]
FAILING = {"No", "error", "Warning", "Different"}


def record(folder, mode, operators, change=lambda y: y, place=None, event="none"):
    builder = DumpBuilder(folder, mode)
    x = np.random.default_rng(0).standard_normal((6, 8), np.float32) * np.float32(1e-3)
    for index, name in enumerate(operators[:-1] if event == "stops early" else operators):
        y = OPERATORS[name](x) * np.float32("nan" if event == "all NaN" and index else 1)
        builder.forward(f"Torch.{name}.{index}.forward", [x], [x := change(y) if index == place else y])
    if event == "extra call":
        builder.forward("Torch.isnan.0.forward", [x], [np.isnan(x)])
    path = builder.save()
    if event == "cut off":
        path.write_text(path.read_text()[:-200])
    elif event == "lost file":
        for file in sorted(folder.glob("dump_tensor_data/*"))[:1]:
            file.unlink()


@pytest.mark.slow
@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    mode=st.sampled_from(["statistics", "md5", "tensor"]),
    form=st.sampled_from(["paths", "-i", "-tp"]),
    operators=st.lists(st.sampled_from(sorted(OPERATORS)), min_size=2, max_size=4),
    change=st.sampled_from(list(CHANGES)),
    place=st.integers(0, 3),
    event=st.sampled_from(EVENTS),
    ranks=st.integers(1, 2),
)
def test_status_table_summary_junit_and_gate_agree(
    tmp_path_factory, mode, form, operators, change, place, event, ranks
):
    home = Path(tempfile.mkdtemp(dir=tmp_path_factory.getbasetemp()))
    for rank in range(ranks + (event == "lost rank")):
        bench_event = event if event == "all NaN" else "none"
        record(home / f"bench/step0/rank{rank}", mode, operators, event=bench_event if rank == ranks - 1 else "none")
    for rank in range(ranks):
        trouble = (CHANGES[change], place, event) if rank == ranks - 1 else ()
        record(home / f"target/step0/rank{rank}", mode, operators, *trouble)
    if event == "stale":
        record(home / "target/run2/step0/rank0", mode, operators)

    options = "--fail-on", "error", "--junit", home / "junit.xml", "--jobs", "1"
    ran = compare(home, home / "target", home / "bench", *options, form=form)

    rows = [row for table in ran.tables for row in read_table(table)]
    failing = [row for row in rows if row["Verdict"] == "error"]
    answers = {
        "status": ran.status,
        "Verdict": int(bool(failing)),
        "summary": int(ran.summary["verdict"] == "error"),
        "JUnit": int(ElementTree.parse(home / "junit.xml").find(".//failure") is not None),
        "gate on the folder": run("gate", ran.folder).status,
        "gate on the tables": run("gate", *ran.tables).status,
    }
    assert len(set(answers.values())) == 1, answers
    for row in failing:
        assert {row["Result"], row.get("Accuracy Reached or Not", "No")} <= FAILING
