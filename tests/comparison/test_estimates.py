"""What two records of statistics reveal, held against what the kernel measures on the tensors."""

import math

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from msprobe.comparison.measure.estimate import estimate_deviation
from msprobe.core.dtypes import find_dtype
from msprobe.core.statistics import numpy_kernel, sketch
from msprobe.core.statistics.difference import Deviation
from msprobe.core.statistics.sample import sample_values, stored_places
from msprobe.core.statistics.sums import KernelOptions
from msprobe.dump.read.dump_json import read_dump
from msprobe.dump.samples import decode_sample
from msprobe.pytorch.record import host_statistics

GENERATOR = torch.Generator().manual_seed(0)
SCORES, NOISE = torch.randn(2, 96, 96, generator=GENERATOR)
MASK = torch.ones(96, 96).triu(1).bool()
ONE_MOVED = MASK.clone()
ONE_MOVED[40, 40:42] = torch.tensor([True, False])
WIDE = SCORES * 3e4
LOWEST = torch.finfo(torch.float32).min


@pytest.fixture(params=["in C", "in NumPy"])
def describe(request, record, monkeypatch):
    """Gives tensors as a reader finds them. The first is always summarised as on the host."""

    def describe(*tensors):
        model, found = torch.nn.Identity(), []
        for index, tensor in enumerate(tensors):
            if request.param == "in NumPy" and index == len(tensors) - 1:
                monkeypatch.setattr(host_statistics, "_CODES", {})
            folder = record(lambda tensor=tensor: model(tensor), model, name=str(index)).folder
            found.append(read_dump(folder / "dump.json").calls[0].values[0].content)
        return found

    return describe


def measured(target, bench):
    options = KernelOptions.for_dtypes(*(find_dtype(str(side.dtype)) for side in (target, bench)))
    arrays = (side.double().flatten().numpy() for side in (target, bench))
    return Deviation.from_sums(numpy_kernel.block_sums(*arrays, options._replace(drop_masks=True)))


def masked(constant, mask=MASK, dtype=torch.float32, scores=SCORES):
    return scores.to(dtype).masked_fill(mask, constant)


def with_outlier(value):
    return SCORES.index_put((torch.tensor(5), torch.tensor(7)), torch.tensor(value))


PAIRS = {
    "the same mask in two dtypes": (masked(-1e4, dtype=torch.bfloat16), masked(-1e4)),
    "each dtype's lowest": (masked(-65504, dtype=torch.float16), masked(LOWEST)),
    "-inf for a wider dtype's lowest": (masked(-math.inf, dtype=torch.float16), masked(LOWEST)),
    "an error beside a mask": (masked(-1e9, scores=SCORES + NOISE / 10), masked(-1e9)),
    "an error under and beside an added mask": (SCORES + NOISE / 10 - 1e4 * MASK, SCORES - 1e4 * MASK),
    "rounding across -9000 and -65504": (WIDE * (1 + NOISE / 300), WIDE),
    "one outlier across -9000": (with_outlier(-8990.0), with_outlier(-9010.0)),
    "large negative data": (torch.where((WIDE < -9000) & (WIDE.min() < WIDE), -9001.0, WIDE), WIDE),
    "all data below -9000": (SCORES * 1e3 - 1e5 + NOISE * 1e3, SCORES * 1e3 - 1e5),
}


@pytest.mark.parametrize("case", PAIRS)
def test_an_estimate_is_near_what_the_kernel_measures(describe, case):
    target, bench = PAIRS[case]
    estimate, truth = estimate_deviation(*describe(target, bench)), measured(target, bench)

    assert estimate.sketched and not estimate.nonfinite_mismatches
    if case == "an error under and beside an added mask":  # the kernel holds it against the mask's size
        assert estimate.relative_l2 == pytest.approx(0.1, rel=0.5)
    else:
        assert 0.4 < estimate.relative_l2 / truth.relative_l2 < 2.5


@pytest.mark.parametrize("mask", [ONE_MOVED, MASK.T, MASK.triu(2)], ids=["one moved", "transposed", "fewer"])
@pytest.mark.parametrize("constant", [-1e4, -65504, LOWEST, -math.inf])
def test_a_mask_in_other_places_is_a_gross_error(describe, mask, constant):
    scores = SCORES.masked_fill(mask != MASK, 0)  # so that the other elements do not give it away
    estimate = estimate_deviation(*describe(masked(constant, mask, scores=scores), masked(constant, scores=scores)))

    assert estimate.nonfinite_mismatches > 0 if constant == -math.inf else estimate.relative_l2 > 10


def test_an_infinity_against_large_data_is_a_mismatch(describe):
    estimate = estimate_deviation(*describe(masked(-math.inf, dtype=torch.float16), masked(-7e4)))

    assert estimate.nonfinite_mismatches == MASK.sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_swap_within_one_bucket_and_sign_is_seen(describe, dtype):
    signs, sampled = sketch.signs(), stored_places((5000,))
    first, second = [i for i in range(3, 5000, 31) if signs[i] > 0 and i not in sampled][:2]
    bench = torch.zeros(5000, dtype=dtype)
    bench[first], bench[second] = 5, -5
    ours, theirs = describe(-bench, bench)

    assert (ours.sketch.text, decode_sample(ours).any()) == (theirs.sketch.text, False)
    assert 0.1 < estimate_deviation(ours, theirs).relative_l2 <= 2


def test_equal_integers_agree_exactly_and_others_are_counted(describe):
    bench = torch.randint(150_000, (3 * sketch.PERIOD,), generator=GENERATOR)
    ours, other, theirs = describe(bench, bench + (torch.arange(len(bench)) < len(bench) // 4), bench)

    assert ours == theirs and theirs.mean == pytest.approx(bench.double().mean().item())
    assert estimate_deviation(other, theirs).differing == pytest.approx(len(bench) / 4, rel=0.1)


def test_a_gain_is_the_projection_on_the_bench(describe):
    assert estimate_deviation(*describe(-1.5 * SCORES, SCORES)).gain == pytest.approx(-1.5)


def test_a_tensor_that_is_kept_whole_is_measured_exactly(describe):
    bench = torch.tensor([1.0, -2, 3, -1e9, math.nan, 4, -math.inf])
    target = torch.tensor([1.0, 2, 3.5, -1e9, math.nan, 4, 0], dtype=torch.bfloat16)
    estimate, truth = estimate_deviation(*describe(target, bench)), measured(target, bench)

    assert estimate[:9] == pytest.approx(truth[:9]) and estimate.differing == 2
    assert (estimate.gain, estimate.offset) == pytest.approx((truth.gain, truth.offset))


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float16", "int64", "uint8", "bool"])
def test_a_sample_holds_the_elements_at_its_places(describe, dtype):
    tensor = (SCORES * 20).abs().to(getattr(torch, dtype))[:, :50].T
    expected = tensor.flatten()[list(stored_places(tensor.shape))].tolist()
    (found,) = describe(tensor)

    assert decode_sample(found).tolist() == list(sample_values(found.sample, find_dtype(dtype), 4800)) == expected


def test_unusual_dtypes_have_a_true_sample_or_none(describe):
    large, eighths, pairs = describe(torch.tensor([2**62 + 1, 2**62]), SCORES[0].to(torch.float8_e5m2), SCORES * 1j)

    assert (decode_sample(large).tolist(), large.mean, pairs.sample) == ([2**62 + 1, 2**62], None, None)
    assert np.allclose(decode_sample(eighths), SCORES[0, list(stored_places((96,)))], rtol=0.13, atol=1e-4)


@pytest.mark.parametrize("damage", ["", "zz", "00" * 7])
def test_damage_costs_only_the_evidence_in_it(describe, damage):
    ours, theirs = describe(masked(-1e4) * 2, masked(-1e4))

    assert decode_sample(ours._replace(sample=damage)) is None
    assert estimate_deviation(ours._replace(sample=damage), theirs).rms > 0
    for field in ("text", "weighted", "low_places", "low_values"):
        assert estimate_deviation(ours._replace(sketch=ours.sketch._replace(**{field: damage})), theirs).rms > 0
