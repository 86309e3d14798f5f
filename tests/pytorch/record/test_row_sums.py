"""The row sums of the tensors at a module's boundary."""

import math

import numpy as np
import pytest
import torch
from networks import Transformer
from torch import nn

from msprobe.core.statistics.numpy_row_sums import row_sums_of
from msprobe.core.statistics.row_sums import kept_axes
from msprobe.pytorch.record import row_sums

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.fixture
def look(record):
    """Passes tensors to a module, one call for each. Returns the recording and their leaves."""

    def look(*tensors, **settings):
        model = nn.Identity()
        recording = record(lambda: list(map(model, tensors)), model, level="L0", **settings)
        return recording, [call["input_args"][0] for call in recording.data.values()]

    return look


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("task", ["statistics", "tensor"])
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float8_e5m2])
def test_a_row_has_its_sum_its_alternating_sum_its_moment_and_its_norm(look, task, dtype):
    recording, (leaf,) = look(torch.tensor([[[1.0, 2, 2, 0], [3, -4, 0, 0]]]).to(dtype), task=task)

    assert leaf["row_sums"] == [16, 2]
    assert recording.row_sums(leaf).tolist() == [[[5, 1, -3 / 8, 3], [-1, 7, -5 / 8, 5]]]
    assert (recording.folder / "row_sums.bin").read_bytes()[:16] == b"msprobe rows 1\n\0"


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor([[5, -100], [2**40 + 1, 0]]),
        torch.tensor([[1, 2], [3, 4]], dtype=torch.uint8).t(),
        torch.tensor([[True, False]]),
        torch.tensor([0.5, math.inf], dtype=torch.bfloat16),
        torch.tensor(0.1, dtype=torch.float64),
    ],
)
def test_token_ids_masks_and_vectors_are_stored_as_they_are(look, tensor):
    recording, (leaf,) = look(tensor)

    assert recording.row_sums(leaf).tolist() == tensor.tolist()


def test_some_tensors_have_none(look):
    tensors = torch.ones(2, 2, 2, dtype=torch.bool), torch.ones(2, 2, dtype=torch.cfloat), torch.ones(0, 3)
    quantized = torch.quantize_per_tensor(torch.ones(2, 2), 0.5, 0, torch.qint8)

    recording, leaves = look(*tensors, quantized, torch.ones(2**18 + 1), torch.ones(2, 2, device="meta"))

    assert ["row_sums" in leaf for leaf in leaves] == [False] * 6
    assert not (recording.folder / "row_sums.bin").exists()


@pytest.mark.parametrize(
    ("shape", "is_parameter", "kept"),
    [
        ((2**18, 5), False, 1),
        ((2**18 + 1, 5), False, None),
        ((2, 2**16, 5), True, 2),
        ((3, 2**16, 5), False, 1),
        ((4, 2**12, 5, 5), False, 2),
        ((5, 2**12, 5, 5), False, 1),
        ((4, 4, 3, 3), True, 1),
    ],
)
def test_fewer_axes_are_kept_of_a_tensor_with_many_rows(shape, is_parameter, kept):
    assert kept_axes(shape, is_exact=False, is_parameter=is_parameter) == kept


@pytest.mark.parametrize("has_c_loop", [True, False])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("columns", [1, 2, 15, 16, 17, 333, 2**18 + 3])
def test_the_c_loop_and_numpy_agree_with_plain_sums(monkeypatch, has_c_loop, dtype, columns):
    if has_c_loop:
        pytest.importorskip("msprobe.core.statistics._row_sums")
    else:
        monkeypatch.setattr(row_sums, "_CODES", {})
    tensor = normal(5, columns).to(dtype)
    tensor[1, -1], tensor[2, 0], tensor[3, columns // 2] = math.nan, -math.inf, torch.finfo(dtype).tiny / 4
    wide = tensor.double()
    signs = torch.tensor([1.0, -1.0]).repeat(columns)[:columns]
    places = (torch.arange(columns, dtype=torch.float64) - (columns - 1) / 2) / columns
    expected = torch.stack([wide.sum(1), (wide * signs).sum(1), (wide * places).sum(1), wide.square().sum(1).sqrt()], 1)

    found = np.frombuffer(row_sums.row_sums_on_host(tensor, 1), "<f8" if dtype is torch.float64 else "<f4")

    np.testing.assert_allclose(found.reshape(5, 4), expected, rtol=1e-7, atol=1e-37)
    np.testing.assert_allclose(row_sums_of(wide.numpy()), expected, rtol=1e-10, atol=1e-37)


@pytest.mark.parametrize("task", ["statistics", "tensor"])
def test_equal_tensors_share_their_numbers_and_others_do_not(look, task):
    x = normal(40, 50)
    first, second = torch.zeros(40, 50), torch.zeros(40, 50)
    first[7, 7] = second[8, 8] = math.nan  # which no other statistic tells apart

    recording, leaves = look(x, x.t().contiguous().t(), x.flip(0), first, second, task=task)

    assert leaves[0]["row_sums"] == leaves[1]["row_sums"]
    assert np.array_equal(recording.row_sums(leaves[2]), recording.row_sums(leaves[0])[::-1])
    assert [np.isnan(recording.row_sums(leaf)[:, 0]).argmax() for leaf in leaves[3:]] == [7, 8]


def test_modules_have_them_on_all_tensors_and_api_calls_on_none(record):
    model = Transformer()

    recording = record(lambda: model().loss.backward(), model)

    counts = {
        name: (str(call).count("'sketch'"), str(call).count("'row_sums'")) for name, call in recording.data.items()
    }
    assert all(
        found == (tensors if name.startswith(("Module.", "Optimizer.")) else 0)
        for name, (tensors, found) in counts.items()
    )
    (leaf,) = recording.data["Module.blocks.0.mlp.0.Linear.parameters_grad.0"]["weight"]
    expected = row_sums_of(model.blocks[0].mlp[0].weight.grad.numpy())
    np.testing.assert_allclose(recording.row_sums(leaf), expected, rtol=1e-6)


def test_a_convolution_keeps_one_axis_of_its_weight_and_two_of_its_input(record):
    model = nn.Conv2d(2, 3, 3)

    data = record(lambda: model(torch.ones(1, 2, 4, 4)).sum().backward(), model, level="L0").data

    forward, gradients = data["Module.root.Conv2d.forward.0"], data["Module.root.Conv2d.parameters_grad.0"]
    leaves = forward["input_args"][0], forward["parameters"]["weight"], gradients["weight"][0]
    assert [leaf["row_sums"][1] for leaf in leaves] == [2, 1, 1]


def test_a_slice_has_none(look):
    _, (leaf,) = look(normal(4, 6), slice=[{"dim": 0, "begin": 0, "end": 2}])

    assert leaf["shape"] == [2, 6]
    assert "row_sums" not in leaf


def test_the_numbers_are_on_the_disk_as_soon_as_their_record_is(record, tmp_path):
    """That is what a run leaves if it is killed."""
    model = nn.Identity()

    def work():
        model(torch.ones(2, 4))
        (folder,) = tmp_path.glob("dump/step0/*")
        return (folder / "dump.json").read_text(), (folder / "row_sums.bin").read_bytes()

    text, content = record(work, model, level="L0").result

    assert '"row_sums":[16,1]' in text
    assert np.frombuffer(content, "<f4", offset=16).tolist() == [4, 0, 0, 2] * 2


@pytest.mark.parametrize("name", ["row_sums.bin", "layout.json"])
def test_a_file_that_cannot_be_written_stops_the_recording_and_not_the_training(record, tmp_path, name):
    model = nn.Identity()

    def work():
        (next(tmp_path.glob("dump/step0/*")) / name).mkdir()
        return model(torch.ones(2, 4))

    recording = record(work, model, level="L0")

    assert recording.result.shape == (2, 4)
    assert "cannot write into" in recording.header["incomplete"]
