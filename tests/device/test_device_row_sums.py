"""A tensor on a device gets the row sums that it would get on the host, at little cost."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from msprobe.pytorch.record.device import row_reduction

CONTENTS = {
    "plain": lambda x: x,
    "bfloat16": lambda x: x.bfloat16(),
    "float64": lambda x: x.double(),
    "transposed": lambda x: x.transpose(0, -1),
    "nan": lambda x: x.masked_fill(x > 3, math.nan),
}


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")


def on_device(tensor):
    return tensor.to(torch.empty(0).device)


def row_sums(record, *tensors, level="L0"):
    model = nn.Identity()
    recording = record(lambda: list(map(model, tensors)), model, level=level)
    return [recording.row_sums(call["input_args"][0]) for call in recording.data.values()]


@pytest.mark.parametrize("shape", [(3, 7, 9), (5, 211, 131), (1100, 128), (140_000,)])
@pytest.mark.parametrize("content", CONTENTS)
def test_the_row_sums_are_those_of_the_host(record, content, shape):
    host = normal(*shape)

    found, expected = row_sums(record, CONTENTS[content](on_device(host)), CONTENTS[content](host))

    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("shape", [(300, 500), (301, 499), (3, 50_001), (2, 2, 2, 20_000)])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.mT.contiguous().mT])
def test_a_tensor_is_summed_in_pieces_of_rows_or_of_one_row(record, monkeypatch, shape, view):
    monkeypatch.setattr(row_reduction, "_PIECE", 10_000)
    monkeypatch.setattr(row_reduction, "_SEGMENT", 3000)
    host = normal(*shape)

    found, expected = row_sums(record, view(on_device(host)), host)

    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-3)


def test_an_unchanged_tensor_is_summed_once(record, stand_in):
    x = on_device(normal(1100, 128))

    first, *later = row_sums(record, x, x, x, level="mix")

    assert all(np.array_equal(first, each) for each in later)
    assert stand_in.launches["linalg_vector_norm"] == 2  # one is for the statistics


def test_a_huge_view_is_never_copied_whole_for_its_row_sums(record, stand_in):
    view = torch.ones(64, 64).expand(1, 1, 4500, 64, 64)  # one row of 70 MiB
    stand_in.memory.peak = before = stand_in.memory.live

    (found,) = row_sums(record, view, level="mix")

    assert found.ravel().tolist() == pytest.approx([view.numel(), 0, 0, math.sqrt(view.numel())], rel=1e-3, abs=1)
    assert stand_in.memory.peak - before < 64 << 20


def test_the_host_sums_the_rows_that_the_device_refuses(record, stand_in):
    def refuse(name, tensors):
        if name == "sum" and tensors[0].shape[1:] == (3, 128):
            raise RuntimeError("no such kernel")

    stand_in.refusals.append(refuse)
    host = normal(1100, 128)

    found, expected = row_sums(record, on_device(host), host)

    assert np.array_equal(found, expected)
