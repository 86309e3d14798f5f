import csv
import json

import pytest
import torch
import torch.nn.functional as F
from command import run, run_on_full_disk
from faulty_kernels import Faulty, planted_in_every_process
from networks import ResNet, Stock, Transformer

from msprobe.pytorch.replay.check_call import check_call
from msprobe.pytorch.replay.find_function import Unreplayable, find_function
from msprobe.replay.outcomes import ReplayOptions
from msprobe.replay.recorded_calls import read_calls


def table(folder, kind="result"):
    (path,) = folder.glob(f"*_{kind}_*.csv")
    with path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    return {row[0]: dict(zip(header, row, strict=False)) for row in rows}


def statuses(folder):
    return {name: (row["Forward Test Success"], row["Backward Test Success"]) for name, row in table(folder).items()}


def run_ut(recording, out, *flags):
    return run("run_ut", "-api_info", recording.folder / "dump.json", "-d", "cpu", "-o", out, *flags)


def small():
    x = torch.randn(4, 8, requires_grad=True)
    F.gelu(torch.tanh(F.layer_norm(x, [8])) * 2).sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_clean_models_have_no_error_and_few_skips(record, tmp_path, task):
    torch.manual_seed(0)
    models = Transformer(), Transformer().bfloat16(), ResNet(), Stock()

    def train():
        for model in models:
            model().loss.backward()
        with torch.autocast("cpu"):
            models[0]().loss.backward()

    ran = run_ut(record(train, task=task), tmp_path / "out")

    forwards = [forward for forward, _ in statuses(tmp_path / "out").values()]
    assert ran.status == 0, ran.stdout
    assert len(forwards) > 100 and forwards.count("SKIP") < len(forwards) / 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operator", "wrong"),
    [("gelu", {"Functional.gelu.0": ("error", "pass")}), ("tanh_backward", {"Torch.tanh.0": ("pass", "error")})],
)
def test_a_faulty_kernel_fails_its_operator_and_no_other(record, tmp_path, monkeypatch, operator, wrong):
    recording = record(small)
    (tmp_path / "config.json").write_text(json.dumps({"task": "run_ut", "run_ut": {"error_data_path": str(tmp_path)}}))
    monkeypatch.setenv("PYTHONPATH", planted_in_every_process(tmp_path / "site", f"Faulty({operator!r}).__enter__()"))

    ran = run_ut(recording, tmp_path / "out", "-save_error_data", "-config", tmp_path / "config.json")

    assert {name: pair for name, pair in statuses(tmp_path / "out").items() if pair != ("pass", "pass")} == wrong
    assert ran.status == 1
    (saved,) = tmp_path.glob("ut_error_data*/*.output.device.0.pt")
    assert not torch.load(saved)[:, -1].any()


@pytest.mark.slow
def test_a_call_that_crashes_its_worker_affects_one_row(record, tmp_path, monkeypatch):
    recording = record(small)
    crash = "import os; Faulty('tanh', lambda _: os.abort()).__enter__()"
    monkeypatch.setenv("PYTHONPATH", planted_in_every_process(tmp_path / "site", crash))

    run_ut(recording, tmp_path / "out")

    assert [name for name, pair in statuses(tmp_path / "out").items() if "error" in pair] == ["Torch.tanh.0"]
    assert len(statuses(tmp_path / "out")) == 5


@pytest.mark.slow
def test_lists_skip_with_a_reason_and_a_stopped_run_is_resumed(record, tmp_path):
    recording, out, config = record(small), tmp_path / "out", tmp_path / "config.json"
    config.write_text(json.dumps({"task": "run_ut", "run_ut": {"black_list": ["tanh"]}}))
    run_ut(recording, out, "-config", config)
    whole = table(out), table(out, "details")
    (result,) = out.glob("*_result_*")
    result.write_bytes(b"".join(result.read_bytes().splitlines(keepends=True)[:4])[:-5])

    ran = run_ut(recording, out, "-config", config, "-csv_path", result)

    assert (table(out), table(out, "details")) == whole and ran.status == 0
    assert whole[0]["Torch.tanh.0"]["Message"] == "forward: it is on the black_list"


@pytest.mark.parametrize(
    "name",
    [
        "Torch.save",
        "Torch.load",
        "Torch.hub.load",
        "Tensor.apply_",
        "Tensor.__class__",
        "Torch.manual_seed",
        "os.system",
    ],
)
def test_a_dump_cannot_name_anything_but_an_operator(name):
    with pytest.raises(Unreplayable):
        find_function(name)


@pytest.mark.slow
def test_the_five_standards_pass_a_device_against_itself_and_fail_a_faulty_one(record, tmp_path, monkeypatch):
    def work():
        x = torch.randn(2, 3, 8, 8)
        torch.tanh(torch.abs(torch.add(torch.mm(F.conv2d(x, x[:, :, :3, :3])[0, 0], x[0, 0, :6]), 1)))

    recording = record(work)
    run_ut(recording, tmp_path / "gpu")
    plant = "[Faulty(name).__enter__() for name in 'tanh abs add mm convolution'.split()]"
    monkeypatch.setenv("PYTHONPATH", planted_in_every_process(tmp_path / "site", plant))
    run_ut(recording, tmp_path / "npu")
    npu, gpu = (next((tmp_path / side).glob("*_details_*")) for side in ("npu", "gpu"))

    same = run("api_precision_compare", "-npu", gpu, "-gpu", gpu, "-o", tmp_path / "same")
    other = run("api_precision_compare", "-npu", npu, "-gpu", gpu, "-o", tmp_path / "other")

    assert (same.status, other.status) == (0, 1)
    assert [forward for forward, _ in statuses(tmp_path / "other").values()] == ["error"] * 5
    assert len({row["比对算法"] for row in table(tmp_path / "other", "details").values()}) == 5


def test_an_overflow_that_the_dtype_cannot_avoid_is_normal(record):
    recording = record(lambda: torch.full([3], 60000.0).half() * 2, task="tensor")

    ran = run("run_overflow_check", "-api_info", recording.folder, "-d", "cpu")

    assert ran.status == 0 and ran.stdout.startswith("Normal     Tensor.__mul__.0")


def halves(*shape):
    return torch.randn(shape).bfloat16().requires_grad_()


def take_the_last_of_equals(result):
    result.copy_(63 - TIED.flip(-1).max(-1).indices)


TIED = torch.arange(640).view(10, 64).remainder(7).bfloat16()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operator", "corrupt", "work", "status"),
    [
        ("argmax", torch.Tensor.zero_, lambda: halves(4, 1000).argmax(-1), 1),
        ("argmax", take_the_last_of_equals, lambda: TIED.argmax(-1), 0),
        ("gt", lambda result: result[0].logical_not_(), lambda: torch.gt(halves(64, 64), halves(64, 64)), 1),
        ("hardtanh_backward", lambda result: result.mul_(1.1), lambda: F.hardtanh(halves(64, 64)).sum().backward(), 1),
        (
            "max_pool2d_with_indices_backward",
            lambda result: result.mul_(1.1),
            lambda: F.max_pool2d(halves(4, 16, 16), 2).sum().backward(),
            1,
        ),
        ("cumsum", lambda result: result.resize_(2), lambda: torch.ones(4).cumsum(0), 1),
    ],
)
def test_rounding_excuses_nothing_in_a_choice_and_a_tie_any(record, operator, corrupt, work, status):
    torch.manual_seed(0)
    with Faulty(operator, corrupt):
        recording = record(work, task="tensor")

    assert (
        run("compare", recording.root, "--replay", "--fail-on", "error", "-o", recording.root / "out").status == status
    )


@pytest.mark.slow
def test_correct_kernels_that_amplify_rounding_pass(record, tmp_path):
    def work():
        F.interpolate(torch.randn(1, 1, 300, 300), size=457, mode="bilinear")
        F.cross_entropy(torch.eye(8).mul(25).requires_grad_(), torch.arange(8)).backward()
        F.gelu(torch.randn(1000) - 6)
        torch.eq(torch.full([4], 0.1), 0.1)
        torch.fft.fft2(torch.randn(4, 4, requires_grad=True)).abs().sum().backward()
        torch.nn.LSTM(4, 4)(torch.randn(3, 2, 4))[1][1].sum().backward()

    torch.manual_seed(0)
    ran = run_ut(record(work, task="tensor"), tmp_path / "out")

    assert ran.status == 0, ran.stdout


def distances():
    x = torch.randn(40, 16).requires_grad_()  # so many points that the kernel subtracts their squares
    torch.cdist(x, x).backward(torch.randn(40, 40))


def logits(dtype, eps):
    x = torch.tensor([0, 0.3, 1], dtype=dtype, requires_grad=True)
    torch.logit(x, eps).backward(torch.ones_like(x))


def repeated_rows(lookup):
    rows = lookup(torch.randint(8, (4096,)), halves(8, 16))
    rows.backward(torch.randn_like(rows))


@pytest.mark.parametrize(
    ("work", "operator", "factor", "status"),
    [
        (distances, "_euclidean_dist", 1.01, "pass"),
        (lambda: logits(torch.float32, 1e-6), "logit", 1.01, "pass"),
        (lambda: logits(torch.bfloat16, 1e-3), "logit", -1, "warning"),  # its upper bound rounds to 1
        pytest.param(
            lambda: repeated_rows(lambda rows, table: table[rows]),
            "index_put",
            1.5,
            "pass",
            marks=pytest.mark.skipif(torch.__version__ < "2.2", reason="its backward calls another kernel"),
        ),
        (lambda: repeated_rows(F.embedding), "embedding", 1.2, "pass"),
        (
            lambda: F.embedding_bag(torch.randint(32, (2, 2048)), torch.rand(32, 16)),
            "_embedding_bag_forward_only",
            1.001,
            "pass",
        ),
    ],
)
def test_a_kernel_may_lose_what_its_formula_loses_and_no_more(record, work, operator, factor, status):
    def worst(name, factor):
        torch.manual_seed(0)
        with Faulty(operator, lambda result: result.mul_(factor)):
            recording = record(work, task="tensor", name=name)
        checks = [check_call(call, ReplayOptions()) for call in read_calls(recording.folder / "dump.json")[1]]
        found = {phase.status.value for check in checks for phase in check.values()}
        return next(each for each in ("error", "warning", "pass") if each in found)

    assert (worst("clean", 1), worst("faulty", factor)) == (status, "error")


def compare_details_with_themselves(folder):
    (details,) = folder.glob("*_details_*")
    return run("api_precision_compare", "-npu", details, "-gpu", details, "-o", folder / "judged")


@pytest.mark.slow
def test_a_run_that_fills_the_disk_leaves_failing_tables_until_it_is_resumed(record, tmp_path):
    recording, out = record(small), tmp_path / "out"

    stopped = run_on_full_disk(tmp_path, "run_ut", "-api_info", recording.folder, "-d", "cpu", "-o", out, room=1500)

    assert stopped.status == 3 and statuses(out)["(incomplete)"][0] == "error"
    assert table(out, "details")["(incomplete)"]["Status"] == "error"
    assert run_ut(recording, out, "-csv_path", next(out.glob("*_result_*"))).status == 0
    assert "(incomplete)" not in {*table(out), *table(out, "details")}
    assert compare_details_with_themselves(out).status == 0


@pytest.mark.slow
def test_the_details_of_a_dump_that_is_cut_off_do_not_pass_the_precision_comparison(record, tmp_path):
    recording, out = record(small), tmp_path / "out"
    dump = recording.folder / "dump.json"
    text = dump.read_text()
    dump.write_text(text[: text.index("Functional.gelu")])
    run_ut(recording, out)

    ran = compare_details_with_themselves(out)

    assert ran.status == 1 and "incomplete" in ran.stdout
    assert statuses(out / "judged")["(incomplete)"][0] == "error"


def test_a_dump_that_is_cut_off_in_its_first_call_is_refused_for_that(record, tmp_path):
    recording = record(small)
    dump = recording.folder / "dump.json"
    text = dump.read_text()
    dump.write_text(text[: text.index("input_args")])

    ran = run_ut(recording, tmp_path / "out")

    assert ran.status == 2 and "cut off" in ran.stderr
