"""What counts as one profile, and what must not go missing."""

import pytest
from profiles import EPOCH, ascend_trace, gpu_trace, kernel_details, profile, save, span, totals

CALLS = [(["aten::mm"], {"MatMul1": 30}), (["aten::relu"], {"Relu2": 10})]
ROWS = [(1, f"Add{n}", "Add", "AI_CORE", 100 * n, 10) for n in range(3)]
TABLE = kernel_details(ROWS)


def computes(path):
    ran, result = profile("summary", path)
    return ran.status, [row["compute_us"] for row in result["profiles"]]


def test_the_slices_of_a_trace_are_one_profile(tmp_path):
    events = ascend_trace(CALLS)
    for number, part in enumerate((events[:8], events[8:])):
        save(tmp_path / f"PROF_1/mindstudio_profiler_output/msprof_slice_{number}_20250101000000.json", part)

    assert computes(tmp_path) == (0, [40])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["kernel_details_0.csv", "kernel_details_1.csv"], [30, 30]),
        (["kernel_details.csv", "kernel_details_rank1.csv"], [30, 30]),
        (["op_summary_20250101000000.csv", "op_summary_slice_0_20250202000000.csv"], [30]),
        (["a/ASCEND_PROFILER_OUTPUT/kernel_details.csv", "a/PROF_1/device_0/summary/op_summary_0_1.csv"], [30]),
        (["PROF_1/mindstudio_profiler_output/op_summary.csv", "PROF_1/device_0/summary/op_summary_0_1.csv"], [30]),
        (["PROF_1/device_0/summary/op_summary_0_1_1.csv", "PROF_1/device_0/summary/op_summary_0_1_2.csv"], [60]),
    ],
)
def test_tables_are_grouped_by_run(tmp_path, names, expected):
    for name in names:
        save(tmp_path / name, TABLE)

    assert computes(tmp_path) == (0, expected)


def test_the_cycles_of_a_schedule_are_one_profile(tmp_path):
    for cycle in range(2):
        trace = gpu_trace(CALLS)
        trace["traceEvents"][0]["name"] = f"ProfilerStep#{cycle}"
        save(tmp_path / f"host_7.{EPOCH + cycle}.pt.trace.json", trace)

    result = profile("summary", tmp_path)[1]

    assert [(row["step"], row["compute_us"]) for row in result["steps"]] == [(0, 40), (1, 40)]
    assert len(result["profiles"]) == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [("profile_rank1.json", ""), ("profile_rank1.json", '{"schemaV'), ("b_ascend_pt/PROF_1/device_1/data/raw", "x")],
)
def test_a_rank_that_cannot_be_read_makes_the_result_incomplete(tmp_path, name, content):
    save(tmp_path / "profile_rank0.json", gpu_trace(CALLS))
    save(tmp_path / name, content)

    assert computes(tmp_path) == (1, [40])


def test_an_empty_table_gives_way_to_the_trace(tmp_path):
    save(tmp_path / "kernel_details.csv", kernel_details([]))
    save(tmp_path / "trace_view.json", ascend_trace(CALLS))

    assert computes(tmp_path) == (0, [40])


@pytest.mark.parametrize("row", [",,,,,30,", ",,,,Total,30,", ",Summe,,,,30,"])
def test_a_row_of_sums_is_known_by_its_value(tmp_path, row):
    assert computes(save(tmp_path / "a.csv", f"{TABLE}{row}\r\n")) == (0, [30])


def test_start_times_that_were_rounded_and_written_in_full_give_no_clock(tmp_path):
    text = "Name,Start Time(us),Duration(us)\n" + f"Add,{EPOCH},10\n" * 3

    assert profile("summary", save(tmp_path / "a.csv", text))[1]["profiles"][0]["elapsed_us"] is None


def test_a_step_of_no_length_is_one_bad_event(tmp_path):
    events = [span("ProfilerStep#1", "user_annotation", 0, float("nan")), span("aten::mm", "cpu_op", 0, 5)]

    assert computes(save(tmp_path / "a.json", events)) == (1, [5])


def test_a_collective_on_the_cpu_counts_once(tmp_path):
    events = [span("c10d::allreduce_", "cpu_op", 0, 5), span("gloo:all_reduce", "user_annotation", 2, 50, thread=2)]

    assert totals(profile("summary", save(tmp_path / "a.json", events))[1]) == {"gloo:all_reduce": (1, 50)}
