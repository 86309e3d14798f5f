"""The totals are those that the profiler itself gives."""

import pytest
from profiles import EPOCH, profile, save, span, task_table, totals

HARDWARE, HCCL = 800, 700


def task(name, task_type, stream, start, length, **arguments):
    return span(name, None, start, length, HARDWARE, stream, **{"Task Type": task_type}, **arguments)


def summary_of(tmp_path, events):
    processes = {HARDWARE: "Ascend Hardware", HCCL: "HCCL"}
    names = [{"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}} for pid, name in processes.items()]
    ran, result = profile("summary", save(tmp_path / "trace_view.json", [*events, *names]))
    assert ran.status == 0
    return result


def times(row, *keys):
    return [row[f"{key}_us"] for key in keys]


KERNELS = [task("MatMul1", "AI_CORE", 2, 0, 150), task("Add2", "AI_VECTOR_CORE", 2, 400, 50)]
ALLREDUCE = span("hcom_allReduce__1_0", None, 100, 200, HCCL, 0, connection_id=7)


@pytest.mark.parametrize(
    "parts",
    [
        [task(name, name, 4, 100, 190, connection_id=7) for name in ("Notify Wait", "SDMA", "Never Seen")],
        [task(name, name, 4, 100, 190) for name in ("NOTIFY_WAIT", "MEMCPY_ASYNC", "REDUCE_ASYNC_V2")],
        [task(name, "Other", 4, 100, 190) for name in ("NOTIFY_WAIT", "MEMCPY_ASYNC", "REDUCE_ASYNC_V2")],
        [task("MEMCPY_ASYNC", "SDMA_SQE", 2, 160, 100, connection_id=7)],
        [span("Reduce_Inline", None, 100, 190, HCCL, 1, **{"task type": "Reduce_Inline"})],
    ],
    ids=["by connection", "by stream", "without types", "on the kernels' stream", "among the collectives"],
)
def test_the_parts_of_a_collective_are_neither_compute_nor_copies(tmp_path, parts):
    (step,) = summary_of(tmp_path, [*KERNELS, ALLREDUCE, *parts])["steps"]

    assert times(step, "compute", "copies", "communication") == [200, 0, 200]
    assert times(step, "computing", "only_communicating", "overlapped", "free") == [200, 150, 50, 100]


def test_other_work_during_a_collective_still_counts(tmp_path):
    others = [
        task("MEMCPY_ASYNC", "PCIE_DMA_SQE", 5, 120, 30, connection_id=8),
        task("Mul3", "AI_CORE", 6, 160, 20, connection_id=7),
        task("NOTIFY_WAIT", "NOTIFY_WAIT", 6, 190, 5),
    ]

    (step,) = summary_of(tmp_path, [*KERNELS, ALLREDUCE, *others])["steps"]

    assert times(step, "compute", "copies") == [220, 30]


def test_a_task_that_is_named_after_its_type_is_no_kernel_unless_that_is_a_core(tmp_path):
    events = [task("LABEL_SWITCH", "LABEL_SWITCH", 2, 0, 9), task("KERNEL_AICORE", "KERNEL_AICORE", 2, 10, 5)]

    assert summary_of(tmp_path, events)["steps"][0]["compute_us"] == 5


def test_a_graphs_collective_is_known_by_its_process_and_its_iterations_are_steps(tmp_path):
    marks = [span(f"Iteration {n}", "Iteration Time", 350 * (n - 1), 340, HARDWARE, 99) for n in (1, 2)]

    result = summary_of(tmp_path, [*KERNELS, *marks, span("Default/AllReduce-op5_0", None, 100, 200, HCCL, 0)])

    assert totals(result)["AllReduce"] == (1, 200)
    assert [(row["step"], row["communication_us"]) for row in result["steps"]] == [(1, 200), (2, 0)]


def test_on_ascend_the_time_of_a_copy_is_free(tmp_path):
    copies = [task("MEMCPY_ASYNC", "PCIE_DMA_SQE", 2, start, 40) for start in (-100, 200)]

    (step,) = summary_of(tmp_path, [*KERNELS, *copies])["steps"]

    assert times(step, "copies", "computing", "elapsed", "free") == [80, 200, 450, 250]


def test_free_time_runs_up_to_the_next_step(tmp_path):
    rows = [(step, name, 2, 1000 * step + start, 10) for step in (1, 2, 5) for name, start in (("Mul", 0), ("Add", 50))]

    steps = profile("summary", save(tmp_path / "a.csv", task_table(rows)))[1]["steps"]

    assert [times(row, "idle", "free") for row in steps] == [[40, 980], [40, 40], [40, 40]]


LATE = [("Softmax", 0, 900), ("Add", 101, 200), ("Mul", 303, 700)]


@pytest.mark.parametrize("form", ["GPU", "Ascend", "table"])
def test_a_kernel_whose_end_was_stamped_late_counts_up_to_the_next(tmp_path, form):
    if form == "Ascend":
        result = summary_of(tmp_path, [task(name, "AI_CORE", 2, start, length) for name, start, length in LATE])
    elif form == "GPU":
        events = [span(name, "kernel", start, length) for name, start, length in reversed(LATE)]
        result = profile("summary", save(tmp_path / "a.json", events))[1]
    else:
        rows = [(1, name, 2, start, length) for name, start, length in LATE]
        result = profile("summary", save(tmp_path / "a.csv", task_table(rows)))[1]

    assert totals(result) == {"Softmax": (1, 101), "Add": (1, 200), "Mul": (1, 700)}
    assert "leaves out 0.799 ms" in result["notes"][0]


def test_kernels_of_different_streams_and_subtasks_may_overlap(tmp_path):
    events = [task(name, "AI_CORE", stream, start, length) for stream, (name, start, length) in enumerate(LATE)]
    events += [task("Cast", "AI_CORE", 9, n, 50, **{"Subtask Id": n}) for n in range(3)]

    result = summary_of(tmp_path, events)

    assert (result["steps"][0]["compute_us"], result["notes"]) == (1950, [])


def test_start_times_that_lost_a_digit_shorten_no_kernel(tmp_path):
    text = "Name,Stream ID,Start Time(us),Duration(us)\n" + "".join(f"Add,2,{EPOCH + n},14\n" for n in (0, 10, 30, 40))

    assert totals(profile("summary", save(tmp_path / "a.csv", text))[1]) == {"Add": (4, 56)}


@pytest.mark.parametrize(("last_start", "compute"), [(1000, 310), (100, 110)])
def test_repeated_rows_count_only_while_their_step_has_room_for_them(tmp_path, last_start, compute):
    rows = [*[(1, "Add", 2, 0, 100)] * 3, (1, "Mul", 2, last_start, 10)]

    (step,) = profile("summary", save(tmp_path / "a.csv", task_table(rows)))[1]["steps"]

    assert step["compute_us"] == compute <= step["elapsed_us"]
