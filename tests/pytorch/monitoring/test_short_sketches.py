"""The C loop, PyTorch's operators and NumPy give the same short sketch."""

import numpy as np
import pytest
import torch
from watched_trainings import assert_close, sketch_of

from msprobe.core.statistics.short_sketch import INTEGER_MODULUS, PERIOD, ROWS, sketch_array
from msprobe.dump.curves.part_format import ELEMENTS, NORM, SKETCH
from msprobe.pytorch.monitoring import device_sums, summaries

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
PLACES = [(1, 0), (209, 5), (3, PERIOD - 1), (2 * PERIOD + 7, 12), (4 * PERIOD, (ROWS - 2) * PERIOD), (50, 2**33)]


@pytest.fixture(params=["C", "operators"])
def row_of(request, monkeypatch):
    """Sums up pairs of a tensor and its start. Buffers are small, so that a tensor takes several."""
    monkeypatch.setattr(device_sums, "_BUFFER_BLOCKS", 3)
    if request.param == "operators":
        monkeypatch.setattr(summaries, "_CODES", {})

    def row_of(*parts):
        sums = summaries.Summaries()
        for tensor, start in parts:
            sums.add("key", tensor, start)
        return sums.take()["key"]

    return row_of


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_every_dtype_and_offset_agrees_with_numpy(row_of, dtype):
    for count, start in PLACES:
        tensor = torch.randn(count, generator=torch.Generator().manual_seed(count)).mul(30).to(dtype)
        exact = tensor.double().numpy()
        row, expected = row_of((tensor, start)), sketch_array(exact, start)

        assert (row[ELEMENTS], row[NORM]) == (count, pytest.approx(np.linalg.norm(exact), rel=1e-5))
        if dtype.is_floating_point:
            assert_close(row[SKETCH], expected)
        else:
            assert np.array_equal(row[SKETCH] % INTEGER_MODULUS, expected % INTEGER_MODULUS)


def test_shards_and_micro_batches_add_up_to_the_whole(row_of):
    whole = torch.randn(60_000)
    first, second = whole.split([26_100, 33_900])

    assert_close(row_of((first, 0))[SKETCH] + row_of((second, 26_100))[SKETCH], sketch_of(whole))
    assert_close(row_of((first, None), (second, None)), row_of((whole, 0)))


def test_the_last_bit_of_a_large_id_counts(row_of):
    ids = torch.full((40,), 2**62 + 1)

    assert np.array_equal(row_of((ids, 0))[SKETCH] % INTEGER_MODULUS, sketch_array(np.ones(40)) % INTEGER_MODULUS)


@pytest.mark.parametrize("value", [1e-30, 1e30, float("inf"), float("nan"), 0.0])
def test_a_norm_neither_underflows_nor_hides_an_overflow(row_of, value):
    assert row_of((torch.full((4,), value), 0))[NORM] == pytest.approx(2 * value, rel=1e-6, abs=0, nan_ok=True)


def test_the_layout_in_memory_does_not_count(row_of):
    plain = torch.randn(5, 8)
    for other in (plain.t().contiguous().t(), plain.to_sparse(), torch.view_as_complex(plain.view(5, 4, 2))):
        assert_close(row_of((other, 0)), row_of((plain, 0)))
