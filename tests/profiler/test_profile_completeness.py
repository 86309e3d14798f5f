"""A profile that stops early never passes the gate, and a whole one raises no alarm."""

import pytest
from profiles import EPOCH, gpu_trace, profile, save, span, task_table

STEP = ["Cast", "MatMul", "Gelu", "MatMul", "Add", "hcom_allReduce_"]
TOTALS_HEADER = "Step,Computing,Communication(Not Overlapped),Overlapped,Communication,Free\n"


def rows_of(*steps):
    return [(n, name, 2, 1000 * n + 100 * at, 50) for n, names in enumerate(steps) for at, name in enumerate(names)]


def table(path, *steps):
    return save(path, task_table(rows_of(*steps)))


def gate(target, bench, *options):
    return profile("diff", target, bench, "--fail-on-slowdown", 10, *options)[0]


def write_step_totals(folder):
    save(folder / "step_trace_time.csv", f"{TOTALS_HEADER}0,250,50,0,50,700\n1,250,50,0,50,250\n")


def write_trace(folder):
    events = [span(name, None, f"{EPOCH + start}.125", length, 8) for _, name, _, start, length in rows_of(STEP, STEP)]
    name = {"ph": "M", "name": "process_name", "pid": 8, "args": {"name": "Ascend Hardware"}}
    save(folder / "trace_view.json", [*events, name])


def write_statistic(folder):
    text = "OP Type,Count,Total Time(us)\nMatMul,4,200\nCast,2,100\nGelu,2,100\nAdd,2,100\n"
    save(folder / "op_statistic.csv", text)


@pytest.mark.parametrize("named", ["", "kernel_details.csv"], ids=["folder", "file"])
@pytest.mark.parametrize("kept", [2, 6, 10, 12])
@pytest.mark.parametrize("write_other", [write_step_totals, write_trace, write_statistic])
def test_the_files_beside_a_table_show_whether_it_is_cut_off(tmp_path, write_other, kept, named):
    write_other(tmp_path)
    save(tmp_path / "kernel_details.csv", task_table(rows_of(STEP, STEP)[:kept]))

    ran, result = profile("summary", tmp_path / named)

    assert (ran.status, "is cut off" in " ".join(result["incomplete"])) == (kept < 12, kept < 12)


@pytest.mark.parametrize("write_other", [write_step_totals, write_trace])
def test_a_table_that_lacks_only_its_last_collective_is_cut_off(tmp_path, write_other):
    write_other(tmp_path)

    assert profile("summary", table(tmp_path / "kernel_details.csv", STEP, STEP[:-1]))[0].status == 1


def test_a_closed_trace_with_less_than_the_profilers_totals_is_incomplete(tmp_path):
    write_trace(tmp_path)
    save(tmp_path / "step_trace_time.csv", f"{TOTALS_HEADER}0,900,50,0,50,700\n")

    assert "step_trace_time.csv says 900.0 us" in profile("summary", tmp_path)[1]["incomplete"][0]


@pytest.mark.parametrize("steps", [1, 2, 3])
@pytest.mark.parametrize("kept", range(1, len(STEP)))
def test_a_table_alone_that_is_cut_off_inside_a_step_fails_the_gate(tmp_path, steps, kept):
    target = table(tmp_path / "a.csv", *[STEP] * (steps - 1), STEP[:kept])

    ran = gate(target, table(tmp_path / "b.csv", *[STEP] * steps))

    assert ran.status == 1 and "cut off" in ran.stdout


@pytest.mark.parametrize(
    "steps",
    [
        [["ZerosLike", *STEP], STEP],
        [[*STEP, "Norm"], STEP, STEP],
        [STEP, STEP, [*STEP, "Adam"], STEP],
        [["MatMul"] * count for count in (9, 8, 5, 4)],
    ],
    ids=["warm-up inside", "warm-up at the end", "accumulated gradients", "varying lengths"],
)
def test_steps_that_differ_are_no_sign_of_a_cut(tmp_path, steps):
    path = table(tmp_path / "a.csv", *steps)

    assert gate(path, path).status == 0


def test_a_target_that_saves_a_kernel_passes(tmp_path):
    bench = table(tmp_path / "b.csv", STEP)

    assert gate(table(tmp_path / "a.csv", STEP[1:]), bench).status == 0
    assert gate(table(tmp_path / "a.csv", STEP[:-2]), bench, "--target-steps", 1).status == 0


def test_a_short_last_step_that_the_profiler_confirms_counts_in_part(tmp_path):
    save(tmp_path / "step_trace_time.csv", f"{TOTALS_HEADER}0,250,50,0,50,700\n1,250,50,0,50,700\n2,100,0,0,0,50\n")

    ran, result = profile("summary", table(tmp_path / "kernel_details.csv", STEP, STEP, STEP[:2]))

    assert (ran.status, result["profiles"][0]["compute_us"]) == (0, 250)


def test_kernels_that_a_trace_lost_do_not_hide_a_slowdown(tmp_path):
    target, bench = (gpu_trace([([f"aten::{op}"], {op: length}) for op in "abcd"], steps=2) for length in (12, 10))
    del target["traceEvents"][-6:]

    assert "failed: compute" in gate(save(tmp_path / "a.json", target), save(tmp_path / "b.json", bench)).stdout


@pytest.mark.parametrize(("ratios", "status"), [((66.667, 33.333), 0), ((67, 32), 0), ((66.667, 30.001), 1)])
def test_the_ratios_of_op_statistic_must_add_up(tmp_path, ratios, status):
    text = "OP Type,Count,Total Time(us),Ratio(%)\nAdd,1,20,{}\nMul,1,10,{}\n".format(*ratios)

    assert profile("summary", save(tmp_path / "a.csv", text))[0].status == status


def test_a_missing_slice_is_named(tmp_path):
    for number in (0, 2):
        table(tmp_path / f"op_summary_slice_{number}_20250101000000.csv", STEP)

    assert "lacks slice 1" in profile("summary", tmp_path)[1]["incomplete"][0]


def test_a_file_is_not_held_against_another_export_in_its_folder(tmp_path):
    short = table(tmp_path / "op_summary_20250101000000.csv", STEP)
    table(tmp_path / "op_summary_20250202000000.csv", STEP, STEP)
    write_statistic(tmp_path)
    (tmp_path / "op_statistic.csv").rename(tmp_path / "op_statistic_20250202000000.csv")

    assert profile("summary", short)[0].status == 0
