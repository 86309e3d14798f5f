import csv
import gzip
import io
import json
import re
import shutil
import subprocess

import openpyxl
import pytest
from command import run
from hypothesis import given, settings
from hypothesis import strategies as st
from profiles import EPOCH, ascend_trace, gpu_trace, kernel_details, profile, save, span, totals

from msprobe.profiler.readers import event_stream, timeline
from msprobe.profiler.task_names import ascend_work, gpu_work

ROWS = [
    (1, "MatMul1", "MatMul", "AI_CORE", 0, 1000.5),
    (1, "Cast2", "Cast", "AI_VECTOR_CORE", 500, 1000),  # on another stream
    (1, "hcom_allReduce__1_0", "hcom_allReduce_", "HCCL", 1000, 2000),
    (1, "AivKernel", "hcom_allReduce_", "COMMUNICATION", 1000, 2000),
    (1, "Cast3", "Cast", "AI_VECTOR_CORE", 4000, 1000),
    (2, "aclnnMm_MatMulCommon_MatMul", "N/A", "AI_CORE", 9000, 999.5),
]
TOTALS = {"MatMul": (2, 2000), "Cast": (2, 2000), "hcom_allReduce_": (1, 2000)}
CALLS = [
    (["aten::linear", "aten::addmm"], {"sgemm": 30, "void at::bias<float>(int)": 5}),
    (["aten::relu"], {"relu": 10}),
]


def test_a_table_gives_types_steps_and_busy_time(tmp_path):
    ran, result = profile("summary", save(tmp_path / "kernel_details.csv", kernel_details(ROWS)))

    assert (ran.status, totals(result)) == (0, TOTALS)
    assert [(row["mean_us"], row["share_percent"], row["per_step_us"]) for row in result["by_type"]] == [
        (1000, 50, 1000),
        (1000, 50, 1000),
        (2000, 100, 1000),
    ]
    first = result["steps"][0]
    assert [first[f"{key}_us"] for key in ("compute", "elapsed", "busy", "only_communicating")] == [
        3000.5,
        5000,
        4000,
        1500,
    ]
    assert [(row["step"], row["type"]) for row in result["by_step"]][-1] == (2, "MatMul")


def resaved(text, delimiter=",", number=str, lead=(), tail=()):
    rows = [
        [number(c.strip()) if re.fullmatch(r"[0-9.]+\s?", c) else c for c in row]
        for row in csv.reader(io.StringIO(text))
    ]
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([*lead, *rows, *tail])
    return out.getvalue()


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: resaved(text, "\t").encode("utf-16"),
        lambda text: resaved(text, ";", lambda n: n.replace(".", ","), lead=[["sep=;"]]),
        lambda text: resaved(text, ";", lambda n: n if len(n) > 12 else n.replace(".", ",")),
        lambda text: resaved(text, ",", lambda n: f"{float(n):,.1f}"),
        lambda text: resaved(text, lead=[["My run"], []], tail=[[""] * 7, ["Total", "", "", "", "", "8000", ""]]),
        lambda text: text.replace("Name", "Op Name").replace("Duration(us)", " task duration (us)"),
        lambda text: "\n".join(",".join(row[5::-1]) for row in csv.reader(io.StringIO(text))),
        lambda text: text + text.splitlines()[0],
    ],
    ids=[
        "BOM",
        "UTF-16",
        "decimal commas",
        "but for the start times",
        "thousands",
        "title and sum",
        "other titles",
        "reordered",
        "header again",
    ],
)
def test_a_table_that_was_saved_again_gives_the_same(tmp_path, change):
    ran, result = profile("summary", save(tmp_path / "any name.csv", change(kernel_details(ROWS))))

    assert (ran.status, totals(result), result["steps"][0]["busy_us"]) == (0, TOTALS, 4000)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
def test_a_table_that_libreoffice_saved_again_gives_the_same(tmp_path):
    source = save(tmp_path / "in/kernel_details.csv", kernel_details(ROWS))
    settings_folder = f"-env:UserInstallation={(tmp_path / 'office').as_uri()}"
    subprocess.run(
        ["soffice", settings_folder, "--convert-to", "csv", "--outdir", tmp_path / "out", source], check=True
    )

    assert totals(profile("summary", tmp_path / "out")[1]) == TOTALS


def test_rounded_start_times_are_not_used(tmp_path):
    text = resaved(kernel_details(ROWS), number=lambda n: f"{float(n):.5E}" if len(n) > 12 else n)

    ran, result = profile("summary", save(tmp_path / "x.csv", text))

    assert (totals(result), result["steps"][0]["busy_us"]) == (TOTALS, None) and "has rounded the start" in ran.stdout


def test_bad_rows_are_counted_and_make_it_incomplete(tmp_path):
    text = kernel_details(ROWS).replace("999.5", "fast") + "3,Add7,Ad"

    ran, result = profile("summary", save(tmp_path / "x.csv", text))

    assert (ran.status, totals(result)["MatMul"]) == (1, (1, 1000.5)) and "line 7, 8" in result["incomplete"][0]


def test_a_table_that_ends_inside_a_number_is_incomplete(tmp_path):
    text = kernel_details(ROWS)

    ran, result = profile("summary", save(tmp_path / "x.csv", text[: text.index("999.5") + 2]))

    assert (ran.status, totals(result)["MatMul"]) == (1, (1, 1000.5))


def test_op_statistic_adds_up_the_cores_of_a_type(tmp_path):
    text = "Device_id,OP Type,Core Type,Count,Total Time(us)\n"
    text += "0,Cast,AI_CPU,2,5.5\n0,Cast,AI_VECTOR_CORE,3,4\n0,Sum,AI_CORE,1,1"

    assert totals(profile("summary", save(tmp_path / "op_statistic_1.csv", text))[1]) == {
        "Cast": (5, 9.5),
        "Sum": (1, 1),
    }


def test_each_rank_counts_once_however_many_forms_it_has_and_the_straggler_is_named(tmp_path):
    for rank in range(3):
        run_folder = tmp_path / f"host_{9 - rank}_ascend_pt"
        text = kernel_details(
            [(1, "Add1", "Add", "AI_CORE", 0, 30 if rank == 1 else 10), (1, "hcom_x", "x", "HCCL", 40, 99 - rank)]
        )
        save(run_folder / f"profiler_info_{rank}.json", {})
        save(run_folder / "ASCEND_PROFILER_OUTPUT/kernel_details.csv", text)
        save(run_folder / "ASCEND_PROFILER_OUTPUT/trace_view.json", ascend_trace(CALLS))
        save(run_folder / "ASCEND_PROFILER_OUTPUT/operator_details.csv", text)
        save(run_folder / "PROF_1/mindstudio_profiler_output/op_summary_20250101000000.csv", text)

    result = profile("summary", tmp_path)[1]

    assert [(row["profile"], row["compute_us"]) for row in result["profiles"]] == [
        ("rank 0", 10),
        ("rank 1", 30),
        ("rank 2", 10),
    ]
    assert result["straggler"] == "rank 1"


def test_of_two_exports_the_latest_counts_with_all_its_parts(tmp_path):
    for name in ("slice_0_20250101000000", "slice_0_20250202000000", "slice_1_20250202000000"):
        save(tmp_path / f"op_summary_{name}.csv", kernel_details([(1, "Add1", "Add", "AI_CORE", 0, int(name[-7]))]))

    assert totals(profile("summary", tmp_path)[1]) == {"Add": (2, 4)}


@pytest.mark.parametrize("pack", [str.encode, lambda text: gzip.compress(text.encode())])
def test_kernels_go_to_the_step_and_the_operator_that_launched_them(tmp_path, pack):
    result = profile("summary", save(tmp_path / "a.trace.json.gz", pack(json.dumps(gpu_trace(CALLS, 2, rank=3)))))[1]

    assert totals(result) == {"sgemm": (2, 60), "relu": (2, 20), "bias": (2, 10)}
    assert totals(result, "operator") == {"aten::addmm": (4, 70), "aten::relu": (2, 20)}
    assert [(row["profile"], row["step"], row["compute_us"]) for row in result["steps"]] == [
        ("rank 3", 0, 45),
        ("rank 3", 1, 45),
    ]


def test_an_ascend_trace_counts_no_derived_event_and_each_collective_once(tmp_path):
    listed = ascend_trace([(["aten::mm"], {"aclnnMm_X_MatMulV2": 30, "EVENT_WAIT_SQE": 9, "hcom_allReduce__1_0": 20})])
    listed += [
        span(name, None, f"{EPOCH + 11100}.001", 20, 700, n) for n, name in enumerate(["hcom_allReduce__1_0", "Memcpy"])
    ]

    result = profile("summary", save(tmp_path / "trace_view.json", listed))[1]

    assert totals(result) == {"MatMulV2": (1, 30), "hcom_allReduce_": (1, 20), "EVENT_WAIT_SQE": (1, 9)}
    assert (result["steps"][0]["busy_us"], totals(result, "operator")["aten::mm"][0]) == (50, 1)


@st.composite
def call_trees(draw, start=0, depth=0):
    """Events in any order, and each name's own time."""
    listed, own, clock = [], {}, start
    for _ in range(draw(st.integers(depth == 0, 3 - depth))):
        name, before, after = f"aten::op{draw(st.integers(0, 3))}", draw(st.integers(0, 2)), draw(st.integers(1, 3))
        inner, inner_own, end = draw(call_trees(clock + before, depth + 1))
        listed += [*inner, span(name, "cpu_op", clock, end + after - clock)]
        for key, time in (*inner_own.items(), (name, before + after)):
            own[key] = own.get(key, 0) + time
        clock = end + after
    return draw(st.permutations(listed)), own, clock


@pytest.mark.slow
@settings(max_examples=40, deadline=None, derandomize=True)
@given(tree=call_trees())
def test_on_the_host_each_moment_counts_for_the_innermost_operator_alone(tmp_path_factory, tree):
    listed, own, end = tree
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timeline, "CHUNK", 3)
        result = profile("summary", save(tmp_path_factory.mktemp("trace") / "cpu.json", {"traceEvents": listed}))[1]

    assert {name: time for name, (_, time) in totals(result).items()} == own
    assert result["steps"][0]["busy_us"] == end


KERNELS = [span(f"k{n}", "kernel", 10 * n, 1, note='}, {"ph": ', inner=[{"name": "x"}]) for n in range(9)]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("window", [5, 64, 1 << 18])
@pytest.mark.parametrize(
    ("damage", "lost", "text"),
    [
        (lambda t: t, "", None),
        (lambda t: t.replace('"k3"', '"k3", "x": NaN, "y": "a\tb"'), "", None),
        (lambda t: t.replace("k3", "k\\3"), "3", "1 bad event left out, at line"),
        (lambda t: t.replace("k0", 'k"0').replace("k1", "k\\x").replace("k8", "k\\"), "018", "3 bad events"),
        (lambda t: t.replace('"ts": 50', '"ts": null').replace('"ts": 60', '"ts": "soon"'), "56", "2 bad events"),
        (lambda t: t[: t.index("k7")], "78", "cut off at line"),
        (lambda t: t[: t.rindex("]")], "", "cut off at line"),
    ],
    ids=["whole", "NaN and a tab", "an escape", "first, second and last", "no times", "cut", "cut between events"],
)
def test_a_broken_trace_gives_its_good_events(tmp_path, monkeypatch, indent, window, damage, lost, text):
    monkeypatch.setattr(event_stream, "_WINDOW", window)

    ran, result = profile(
        "summary", save(tmp_path / "t.json", damage(json.dumps({"traceEvents": KERNELS}, indent=indent)))
    )

    assert sorted(totals(result)) == [f"k{n}" for n in range(9) if str(n) not in lost]
    assert (ran.status, bool(result["incomplete"])) == (bool(text), bool(text))
    assert (text or "") in " ".join(result["incomplete"])


def test_the_place_of_a_bad_event_is_where_it_begins(tmp_path):
    text = json.dumps(KERNELS, indent=1).replace("k3", "k\\3")
    offset = text.rindex("{", 0, text.index("k\\3"))

    result = profile("summary", save(tmp_path / "t.json", text))[1]

    assert result["incomplete"][0].endswith(f"line {text[:offset].count(chr(10)) + 1}, offset {offset}")


def test_a_cut_archive_gives_the_events_ahead_of_the_cut(tmp_path):
    raw = gzip.compress(json.dumps([span("k", "kernel", n, 1) for n in range(5000)]).encode())

    ran, result = profile("summary", save(tmp_path / "t.json.gz", raw[: len(raw) // 2]))

    assert ran.status == 1 and 2000 < totals(result)["k"][0] < 3000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.json", "", "is empty"),
        ("x.json", '{"data": {}}', "not a Chrome trace"),
        ("x.json", "[1, 2]", "2 bad events"),
        ("x.json", '{"traceEvents": []}', "no operator and no device task"),
        ("x.json", "[" * 100_000, "bad event"),
        ("x.csv", "a,b\n1,2\n", "no rows under a header"),
        ("x.csv", 'Name,Duration(us)\nAdd,"1,234"\n', "decimal comma or a thousands separator"),
        ("x.xlsx", "PK", "name the profiler's CSV"),
    ],
)
def test_other_files_are_refused_with_the_cause(tmp_path, name, content, message):
    ran, _ = profile("summary", save(tmp_path / name, content))

    assert ran.status == 2 and message in ran.stderr


@pytest.mark.parametrize(
    ("work", "kind"),
    [
        (ascend_work("trans_TransData_12"), "TransData"),
        (ascend_work("Conv2D31"), "Conv2D"),
        (ascend_work("MaxPoolWithArgmaxV12"), "MaxPoolWithArgmaxV1"),
        (ascend_work("ReduceSum7_MemSet"), "MemSet"),
        (ascend_work("Default/net/BiasAdd-op3"), "BiasAdd"),
        (gpu_work("void a::(anonymous namespace)::pool<float>(int)", False), "pool"),
        (gpu_work("void cutlass::Kernel2<cutlass_80_gemm>(cutlass_80_gemm::Params)", False), "cutlass_80_gemm"),
    ],
)
def test_a_type_is_read_from_the_name(work, kind):
    assert work.type == kind


def test_all_files_agree_and_names_stay_text(tmp_path):
    name = "=<script>alert(1)</script>\x1b"

    ran = run("profile", "summary", save(tmp_path / "t.json", [span(name, "cpu_op", 0, 2.5)]), "-o", tmp_path / "out")

    files = {path.suffix: path for path in (tmp_path / "out").iterdir()}
    cell, _, count, total = next(openpyxl.load_workbook(files[".xlsx"]).worksheets[0].iter_rows(2))[:4]
    assert (cell.data_type, count.value, total.value) == ("s", 1, 2.5)
    assert files[".csv"].read_text().splitlines()[1].startswith(f"'{name},compute,1,2.5")
    assert "<script>" not in files[".html"].read_text() and "\x1b" not in ran.stdout
