import time

import pytest
from profiles import ascend_trace, gpu_trace, kernel_details, profile, save, span

NPU = [
    (
        ["aten::linear", "aten::matmul", "aten::mm"],
        {"aclnnMm_A_Cast": 8, "aclnnMm_B_TransData": 12, "aclnnMm_C_MatMulV2": 25},
    ),
    (["aten::gelu"], {"aclnnGelu_Gelu_Gelu": 4}),
    (["npu::npu_rms_norm"], {"RmsNorm1": 7}),
    (["c10d::allreduce_"], {"hcom_allReduce__1_0": 40}),
]
GPU = [
    (["aten::linear", "aten::addmm"], {"ampere_sgemm_32x32": 20}),
    (["aten::gelu"], {"void at::gelu_kernel<float>(int)": 6}),
    (["aten::rsqrt"], {"rsqrt_kernel": 1}),
    (["c10d::allreduce_"], {"ncclDevKernel_AllReduce_Sum_f32": 10}),
]


def lost(result, table="operators"):
    return [(row["name"], row["lost_us"]) for row in result[table]]


def test_traces_join_on_operators_however_each_side_decomposes_them(tmp_path):
    target, bench = save(tmp_path / "npu.json", ascend_trace(NPU)), save(tmp_path / "gpu.json", gpu_trace(GPU, steps=3))

    ran, result = profile("diff", target, bench)

    assert lost(result) == [("aten::linear", 25), ("npu::npu_rms_norm", 7), ("aten::rsqrt", -1), ("aten::gelu", -2)]
    assert result["operators"][0]["overhead_us"] == 20 and ran.status == 0
    assert lost(result, "overheads") == [("layout conversion", 12), ("cast", 8)]
    assert lost(result, "communication") == [("allreduce", 30)]
    assert [(row["name"], row["side"]) for row in result["unmatched"]] == [
        ("npu::npu_rms_norm", "target"),
        ("aten::rsqrt", "bench"),
    ]


def test_a_table_joins_a_gpu_trace_on_families_and_lists_the_rest(tmp_path):
    rows = [(1, "a", "BatchMatMulV2", "AI_CORE", 0, 50), (1, "b", "Gelu", "AI_VECTOR_CORE", 60, 3)]

    result = profile(
        "diff", save(tmp_path / "npu.csv", kernel_details(rows)), save(tmp_path / "gpu.json", gpu_trace(GPU[:3]))
    )[1]

    assert (result["joined_by"], lost(result)) == ("family", [("matmul", 30), ("other", -4)])
    assert [row["name"] for row in result["unmatched"]] == ["gelu_kernel", "Gelu", "rsqrt_kernel"]


def table(path, length, gap=0, talk=10, steps=1):
    rows = [
        row
        for step in range(steps)
        for start in [10_000 * step]
        for row in (
            (step, "a", "Add", "AI_CORE", start, length),
            (step, "hcom_x", "x", "HCCL", start + length + gap, talk),
        )
    ]
    return save(path, kernel_details(rows))


@pytest.mark.parametrize(
    ("target", "status", "text"),
    [
        ({"length": 110, "steps": 4}, 0, "passed"),
        ({"length": 111}, 1, "failed: compute and copies"),
        ({"length": 100, "talk": 40}, 1, "failed: with communication"),
        ({"length": 100, "gap": 50}, 1, "failed: elapsed"),
    ],
)
def test_the_gate_fails_on_slower_work_communication_or_waiting(tmp_path, target, status, text):
    ran, _ = profile(
        "diff", table(tmp_path / "a.csv", **target), table(tmp_path / "b.csv", 100), "--fail-on-slowdown", "10%"
    )

    assert ran.status == status and text in ran.stdout


def test_a_target_that_is_cut_off_never_passes_the_gate(tmp_path):
    target = table(tmp_path / "a.csv", 100, steps=2)
    target.write_bytes(target.read_bytes()[:-50])

    ran, _ = profile("diff", target, table(tmp_path / "b.csv", 100), "--fail-on-slowdown", 10)

    assert ran.status == 1 and "passed" not in ran.stdout


def test_a_side_without_step_marks_can_be_told_its_steps(tmp_path):
    target = save(tmp_path / "op_statistic.csv", "OP Type,Count,Total Time(us)\nAdd,4,400\n")
    bench = table(tmp_path / "b.csv", 100)

    assert "marks no steps" in profile("diff", target, bench)[0].stdout
    assert lost(profile("diff", target, bench, "--target-steps", 4)[1]) == [("Add", 0)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("slowed", ["gelu", "layer_norm", "softmax"])
def test_in_real_profiles_the_operator_that_was_made_slow_comes_first(tmp_path, slowed):
    torch = pytest.importorskip("torch")
    if not torch.profiler.kineto_available():
        pytest.skip("this build of PyTorch has only the legacy profiler")
    from torch.utils._python_dispatch import TorchDispatchMode

    class Slow(TorchDispatchMode):
        pause = 0.0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if slowed in function.__name__ and "backward" not in function.__name__:
                time.sleep(self.pause)
            return function(*args, **(kwargs or {}))

    nn = torch.nn
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 8), nn.Softmax(-1))
    for name, Slow.pause in (("bench", 0), ("target", 0.2)):
        with torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=1)) as profiler:
            for _ in range(3):
                with Slow():
                    model(torch.ones(4, 8)).sum().backward()
                profiler.step()
        profiler.export_chrome_trace(str(tmp_path / f"{name}.json"))

    result = profile("diff", tmp_path / "target.json", tmp_path / "bench.json")[1]

    assert slowed in result["operators"][0]["name"] and result["unmatched"] == []


def host_trace(*steps):
    """Each step is its length, and that of its one operator, which comes last."""
    events, clock = [], 0
    for number, (length, work) in enumerate(steps):
        events += [span(f"ProfilerStep#{number}", "user_annotation", clock, length)]
        events += [span("aten::mm", "cpu_op", clock + length - work, work)]
        clock += length
    return events


@pytest.mark.parametrize(
    ("target", "bench", "verdict"),
    [
        ([host_trace((900, 100))], [host_trace((110, 100))], "failed: from mark to mark"),
        ([host_trace((200, 190), (10, 2))], [host_trace((200, 100))], "failed: compute and copies"),
        ([host_trace((110, 100), (900, 2))], [host_trace((110, 100))], "passed"),
        ([*[host_trace((200, 100))] * 7, host_trace((200, 170))], [host_trace((200, 100))], "failed: the slowest rank"),
        ([host_trace((200, 100))] * 2, [host_trace((200, 100))] * 3, "not known: the target has 2 profiles"),
        ([host_trace((200, 1))], [gpu_trace(GPU)], "not known: the target has no device tasks"),
        ([host_trace((200, 0))], [host_trace((200, 100))], "not known: the target has no work"),
    ],
)
def test_the_gate_sees_what_the_mean_of_the_operators_hides(tmp_path, target, bench, verdict):
    for side, traces in (("target", target), ("bench", bench)):
        for rank, events in enumerate(traces):
            save(tmp_path / side / f"rank{rank}.json", events)

    ran, _ = profile("diff", tmp_path / "target", tmp_path / "bench", "--fail-on-slowdown", "10")

    assert f"slower, {verdict}" in ran.stdout and ran.status == (verdict != "passed")


def test_the_headline_names_both_sides_and_covers_collectives_and_elapsed_time(tmp_path):
    target, bench = table(tmp_path / "new.csv", 90, gap=445, talk=15), table(tmp_path / "old.csv", 100)

    ran, result = profile("diff", target, bench)

    changes = "compute and copies -10.0%, collectives +50.0%, elapsed +400.0%"
    assert result["headline"].startswith(f"{target} against {bench}: {changes}") and changes in ran.stdout
    assert (result["verdict"], result["target"], result["bench"]) == ("warning", str(target), str(bench))
    assert profile("diff", bench, bench)[1]["verdict"] == "pass"


def unmarked(path, *starts):
    return save(path, kernel_details([("N/A", "a", "Add", "AI_CORE", start, 100) for start in starts]))


def test_a_long_stall_without_steps_does_not_pass(tmp_path):
    target, bench = unmarked(tmp_path / "a.csv", 0, 900), unmarked(tmp_path / "b.csv", 0, 100)

    ran, result = profile("diff", target, bench, "--fail-on-slowdown", 10)

    assert ran.status == 1 and result["gate"].startswith("not known") and "elapsed +400.0%" in result["headline"]


def marked(path, *starts):
    return save(path, kernel_details([(step, "a", "Add", "AI_CORE", start, 100) for step, start in enumerate(starts)]))


def test_a_stall_between_the_steps_of_a_table_fails_the_gate(tmp_path):
    target, bench = marked(tmp_path / "a.csv", 0, 900), marked(tmp_path / "b.csv", 0, 200)

    result = profile("diff", target, bench, "--fail-on-slowdown", 10)[1]

    assert result["gate"] == "failed: from step to step" and "from step to step +350.0%" in result["headline"]


def test_a_bench_without_marks_that_covers_several_steps_must_be_told_them(tmp_path):
    sides = marked(tmp_path / "a.csv", 0, 500, 1000), unmarked(tmp_path / "b.csv", 0, 500, 1000)

    assert "3.0 times the kernels" in profile("diff", *sides, "--fail-on-slowdown", 10)[1]["gate"]
    for words in ((*sides, "--bench-steps"), (*reversed(sides), "--target-steps")):
        result = profile("diff", *words, 3, "--fail-on-slowdown", 10)[1]
        assert [round(slowdown["percent"]) for slowdown in result["slowdowns"]] == [0, 0] and result["gate"] == "passed"


@pytest.mark.parametrize("vendor", ["Ascend", "GPU"])
def test_copies_that_a_table_cannot_list_do_not_make_up_for_slower_kernels(tmp_path, vendor):
    if vendor == "Ascend":
        bench = ascend_trace([(["aten::add"], {"Add1": 40, "MEMCPY_ASYNC": 45})])
    else:
        bench = [span("add", "kernel", 0, 40), span("Memcpy HtoD", "gpu_memcpy", 50, 45)]
    target = save(tmp_path / "a.csv", kernel_details([(1, "Add1", "Add", "AI_CORE", 0, 60)]))

    result = profile("diff", target, save(tmp_path / "b.json", bench), "--fail-on-slowdown", 10)[1]

    assert result["gate"].startswith("failed: compute")
