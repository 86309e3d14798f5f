"""A tensor on a device gets the numbers that it would get on the host, at little cost."""

import math
import sys
import threading
import types

import pytest
import torch
from networks import Transformer

import msprobe
from msprobe.core.statistics import sketch
from msprobe.pytorch.record.device.summaries import SMALL

LARGE = (5, 211, 131)
OPERATORS = torch.library.Library("device_tests", "DEF")
OPERATORS.define("look(Tensor x) -> ()")
OPERATORS.impl("look", lambda x: None, "CompositeExplicitAutograd")
OPERATORS.define("bump(Tensor x) -> ()")  # its schema does not admit the write
OPERATORS.impl("bump", lambda x: (x.data[2, 100].add_(1), None)[1], "CompositeExplicitAutograd")
OPERATORS.define("saturating(Tensor x, int factor) -> Tensor")
OPERATORS.impl(
    "saturating", lambda x, factor: (x.float() * factor).clamp(-65504, 65504).half(), "CompositeExplicitAutograd"
)
CACHES = []
OPERATORS.define("attend(Tensor query) -> ()")
OPERATORS.impl("attend", lambda query: (CACHES.pop().data[2, 100].add_(1), None)[1], "CompositeExplicitAutograd")
look = torch.ops.device_tests.look


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")


def on_device(tensor):
    return tensor.to(torch.empty(0).device)


def leaves(recording):
    return [record["input_args"][0] for name, record in recording.data.items() if ".look." in name or ".amax." in name]


def assert_same(found, expected):
    elements, rounded = math.prod(expected["shape"]), ("Mean", "Norm", "sketch", "weighted", "low_values", "source")
    exact = [{key: repr(value) for key, value in leaf.items() if key not in rounded} for leaf in (found, expected)]
    # Which of two zeros is the larger depends on the order in which a kernel meets them.
    exact = [{key: "0.0" if text == "-0.0" else text for key, text in leaf.items()} for leaf in exact]
    assert exact[0] == exact[1]
    for key, count in (("sketch", elements), ("weighted", 2), ("low_values", elements)):
        sums = [sketch.decode(leaf[key], count) if key in leaf else () for leaf in (found, expected)]
        assert math.dist(*sums) <= 1e-5 * math.hypot(*sums[1])
    slack = 1e-6 * abs(expected["Max"]) if math.isfinite(expected["Max"]) else 0
    for key in ("Mean", "Norm"):
        assert (found[key] or 0) == pytest.approx(expected[key] or 0, rel=1e-5, abs=slack, nan_ok=True)


CONTENTS = {
    "plain": lambda x: x,
    "bfloat16": lambda x: x.bfloat16(),
    "float16": lambda x: x.half(),
    "int8": lambda x: (x * 20).to(torch.int8),
    "int64": lambda x: (x * 1e6).long(),
    "bool": lambda x: x > 0,
    "zeros": lambda x: x * 0,
    "tiny": lambda x: x * 1e-30,
    "huge": lambda x: x.abs() * 1e30,
    "mask": lambda x: x + torch.full_like(x, torch.finfo(x.dtype).min).triu(1),
    "soft mask": lambda x: x.masked_fill(x > 1, -1e4),
    "infinities": lambda x: x.masked_fill(x > 2, math.inf).masked_fill(x < -2, -math.inf),
    "nan": lambda x: x.masked_fill(x > 2, math.nan),
}
VIEWS = {
    "transposed": lambda x: x.permute(2, 0, 1),
    "sliced": lambda x: x[1:, ::2, 3:],
    "expanded": lambda x: x[:, :1].expand(30, -1, 170, -1),
    "one column": lambda x: x.flatten()[5::2],
}


@pytest.mark.parametrize("shape", [(3, 7, 9), LARGE])
@pytest.mark.parametrize("content", CONTENTS)
def test_the_numbers_are_those_of_the_host(record, content, shape):
    host = CONTENTS[content](normal(*shape))
    device = on_device(host)

    assert_same(*leaves(record(lambda: (look(device), look(host)))))


@pytest.mark.parametrize("shape", [(3, 7, 9), (5, 511, 131)])
@pytest.mark.parametrize("content", ["plain", "mask"])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_read_in_its_own_order(record, view, content, shape):
    host = CONTENTS[content](normal(*shape))
    tensors = VIEWS[view](on_device(host)), VIEWS[view](host)

    assert_same(*leaves(record(lambda: list(map(look, tensors)))))


WRITES = {
    "in place": lambda x: x[2, 100].add_(1),
    "through data": lambda x: x.data[2, 100].add_(1),
    "by out": lambda x: torch.add(x[2, 100], 1, out=x[2, 100]),
    "by foreach": lambda x: torch._foreach_add_([x.data[2, 100]], 1),
    "by a custom operator": lambda x: torch.ops.device_tests.bump(x),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_large_tensor_is_summarised_again_after_a_write(record, write, mode):
    with mode():
        x = on_device(normal(*LARGE))
        before, after, expected = leaves(record(lambda: (x.amax(), WRITES[write](x), x.amax(), x.cpu().amax())))

    assert_same(after, expected)
    assert after["sketch"] != before["sketch"]


def test_a_custom_operator_may_write_a_cache_that_it_is_not_given(record):
    CACHES.append(cache := on_device(normal(*LARGE)))

    before, after = leaves(record(lambda: (cache.amax(), torch.ops.device_tests.attend(torch.ones(1)), cache.amax())))

    assert after["sketch"] != before["sketch"]


def test_a_copy_to_the_host_is_read_after_it_has_arrived(record):
    x, host = torch.ones(4), normal(4)

    (call,) = record(lambda: host.copy_(x, non_blocking=True)).data.values()

    assert call["output"][0]["Min"] == call["output"][0]["Max"] == 1


def test_a_write_that_nothing_announces_is_noticed(record):
    x = on_device(normal(*LARGE))

    def work():
        x.amax()
        with torch._C.DisableTorchFunction():
            x.data.mul_(2)
        x.amax()

    before, after = leaves(record(work))
    assert after["Max"] == 2 * before["Max"]


def test_a_reshaped_tensor_shares_the_sums_and_has_its_own_sample(record, stand_in):
    x = on_device(normal(*LARGE))

    _, flat, expected = leaves(record(lambda: (x.amax(), x.view(-1, 131).amax(), normal(*LARGE).view(-1, 131).amax())))

    assert_same(flat, expected)
    assert stand_in.launches["aminmax"] == 1


@pytest.mark.parametrize("width", [32, 256])
def test_a_summary_takes_at_most_four_launches_on_average(record, stand_in, width):
    model = Transformer(width=width, length=200)
    model().loss.backward()
    stand_in.launches.clear()
    model().loss.backward()
    bare = stand_in.launches.total()

    recording = record(lambda: model().loss.backward(), model)

    tensors = str(recording.data).count("'sketch'")
    assert (stand_in.launches.total() - 2 * bare) / tensors <= 4


@pytest.mark.parametrize("task", ["statistics", "tensor", "overflow_check"])
@pytest.mark.parametrize("fill", [1.0, -1e30])
def test_a_huge_view_is_never_copied_whole_on_its_device(record, stand_in, task, fill):
    view = torch.full((64, 64), fill).expand(4500, 64, 64)  # 70 MiB
    stand_in.memory.peak = before = stand_in.memory.live

    record(lambda: look(view), task=task)

    assert stand_in.memory.peak - before < 64 << 20


@pytest.mark.parametrize("task", ["statistics", "tensor", "overflow_check"])
def test_the_recorder_waits_only_for_streams_that_it_has_used(record, stand_in, backend, task):
    used, receiving = backend.Stream(), backend.Stream()

    def work():
        with backend.stream(used):
            torch.ones(4).tanh()
        torch.ones(SMALL + 1).tanh()

    record(work, task=task)

    assert (stand_in.launches["synchronize"], receiving.waits) == (0, 0)
    assert used.waits > 0


@pytest.mark.parametrize("size", [8, SMALL + 1])
@pytest.mark.parametrize("task", ["statistics", "tensor", "overflow_check"])
def test_a_tensor_that_kernels_refuse_is_read_on_the_host(record, stand_in, size, task):
    odd = torch.full((size,), math.inf if task == "overflow_check" else 3.0, dtype=torch.bfloat16)

    def refuse(name, tensors):
        if name != "to_host" and any(tensor.data_ptr() == odd.data_ptr() for tensor in tensors):
            raise RuntimeError("this dtype is not supported")

    stand_in.refusals.append(refuse)
    recording = record(lambda: look(odd), task=task)

    assert "incomplete" not in recording.header
    assert [leaf["Max"] for leaf in leaves(recording)] == ([] if task == "overflow_check" else [3.0])


def test_a_tensor_that_cannot_be_read_spoils_one_row(record, stand_in):
    odd = torch.ones(8)

    def refuse(name, tensors):
        if any(tensor.data_ptr() == odd.data_ptr() for tensor in tensors):
            raise RuntimeError("no")

    stand_in.refusals.append(refuse)
    target, bench = (record(lambda: (look(odd), look(torch.ones(8))), name=name) for name in ("target", "bench"))

    assert [leaf["Max"] for leaf in leaves(target)] == [None, 1.0]
    assert msprobe.compare(target.root, bench.root, jobs=1).verdict == "warning"


def test_no_kernel_is_given_a_tensor_in_a_tiled_layout(record, stand_in, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", types.SimpleNamespace(get_npu_format=lambda tensor: 29))
    weight = torch.ones(LARGE, dtype=torch.int8)
    stand_in.launches.clear()

    (leaf,) = leaves(record(lambda: look(weight)))

    assert (leaf["Max"], dict(stand_in.launches)) == (1, {"to_host": 1})


def test_backward_on_the_devices_thread_gives_the_records_of_the_host(record):
    threads, weights = set(), Transformer().state_dict()

    def run(device, name):
        with torch.device(device):
            model = Transformer(reentrant=True).eval()
        model.load_state_dict(weights)
        model.embed.weight.register_hook(lambda _: threads.add(threading.get_ident()))
        return record(lambda: model().loss.backward(), model, name)

    target, bench = run(torch.empty(0).device, "target"), run("cpu", "bench")

    assert target.names == bench.names and len(threads) == 2
    assert msprobe.compare(target.root, bench.root, jobs=1).verdict == "pass"


@pytest.mark.parametrize(("factor", "overflows"), [(300, True), (-300, True), (3, False)])
def test_overflow_check_takes_the_largest_value_for_an_overflow_where_the_device_saturates(
    record, stand_in, backend, monkeypatch, factor, overflows
):
    monkeypatch.setattr(backend, "utils", types.SimpleNamespace(is_support_inf_nan=lambda: False), raising=False)
    x = torch.full((4,), 300.0).half()

    recording = record(
        lambda: torch.ops.device_tests.saturating(x, factor) * 1, task="overflow_check", overflow_nums=-1
    )

    assert recording.names == (["device_tests.saturating.0.forward"] if overflows else [])
