"""The C kernel is held to the NumPy one, and both to exact arithmetic."""

import math
import os
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msprobe.core.dtypes import DTYPES
from msprobe.core.statistics import kernel, numpy_kernel
from msprobe.core.statistics.difference import Difference
from msprobe.core.statistics.kernel import measure_blocks
from msprobe.core.statistics.sums import BLOCK, SEGMENT, KernelOptions
from msprobe.formats.stored import StoredTensor, numpy_dtype

NAMES = [name for name in DTYPES if not name.endswith("complex32")]  # which the readers widen to complex64
REAL = [name for name in NAMES if DTYPES[name].kind != "complex"]
SHORT = [1, 2, 7, 8, 9, SEGMENT - 1, SEGMENT, SEGMENT + 1]
LONG = [2 * SEGMENT, 3 * SEGMENT + 1, 9 * SEGMENT - 1]
MASKS = [-8999.0, -9000.0, -1e4, -65504.0, -1e9, -3.3895e38, -3.4028234e38, -1.7976931348623157e308, -math.inf]

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)
needs_c = pytest.mark.skipif(kernel.KERNEL != "C" and not os.environ.get("CI"), reason="the C kernel was not built")


def cast(values, name):
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(numpy_dtype(name))


def edges(name):
    dtype = numpy_dtype(name)
    if name == "bool":
        return np.array([False, True])
    if DTYPES[name].kind == "int":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        wanted = (0, 1, low, low + 1, high - 1, high, 2**53 - 1, 2**53, 2**53 + 1, -(2**53) - 1, 2**63)
        return np.array([value for value in wanted if low <= value <= high], dtype)
    high = float(ml_dtypes.finfo(dtype).max)
    return cast([0.0, -0.0, 2.0**53, DTYPES[name].smallest, high, -high, math.nan, math.inf, *MASKS], name)


@st.composite
def pairs(draw, target_name, bench_names=NAMES, lengths=SHORT + LONG):
    """Hypothesis chooses the kind of pair, and a seeded generator fills it: drawing each element is too slow."""
    names = target_name, draw(st.just(target_name) | st.sampled_from(bench_names))
    length = draw(st.sampled_from(lengths))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    scale = draw(st.sampled_from([1, 100, 1e4, 1e-6, 1e18, 1e-40, 1e37, 1e-119, 1e119, 1e-310, 1e-170, 1e170, 1e306]))
    noise = draw(st.sampled_from([1e-3, 0, 1e-7, 1]))
    values = random.normal(size=(2, length)) * scale
    sides = []
    for name, (real, imaginary) in zip(names, (values * random.normal(1, noise, values.shape), values), strict=True):
        if draw(st.integers(0, 7)) == 7:  # any bits at all: subnormals, signalling NaN, the whole range at once
            side = random.integers(0, 2 if name == "bool" else 256, length * DTYPES[name].size, np.uint8)
            sides.append(side.view(numpy_dtype(name)))
        else:
            sides.append(cast(real + 1j * imaginary if DTYPES[name].kind == "complex" else real, name))
    for _ in range(draw(st.integers(0, 3))):
        start = random.integers(length)
        run = slice(start, start + draw(st.sampled_from([1, 3, 2 * SEGMENT])))
        choice = random.integers(100)
        for side in draw(st.sampled_from([(0, 1), (0,), (1,)])):
            sides[side][run] = np.roll(edges(names[side]), -choice)[0]
    return *sides, KernelOptions.for_dtypes(*(DTYPES[name] for name in names))


def assert_same_sums(found, expected):
    for field, value in expected._asdict().items():
        slack = 1e-10 if field in ("product", "gap_sum") else 0  # their terms cancel
        assert getattr(found, field) == pytest.approx(value, rel=1e-11, abs=slack), field


def root(square):
    """The square root of a fraction that may lie far outside float64."""
    try:
        return math.isqrt(square.numerator * 4**1200 // square.denominator) / 2**1200
    except OverflowError:
        return math.inf


def python_numbers(block):
    if block.dtype.kind in "biu":
        return block.tolist()
    return cast(block, "complex128" if block.dtype.kind == "c" else "float64").tolist()


def assert_exact(found, target, bench, zero_guard):
    kept, mismatches = [], 0
    for t, b in zip(python_numbers(target), python_numbers(bench), strict=True):
        if all(map(math.isfinite, (t.real, t.imag, b.real, b.imag))):
            kept.append([Fraction(part) for part in (t.real, t.imag, b.real, b.imag)])
        else:
            mismatches += t != b and not (t != t and b != b)
    gaps = [(tr - br) ** 2 + (ti - bi) ** 2 for tr, ti, br, bi in kept]
    targets, benches = [tr**2 + ti**2 for tr, ti, _, _ in kept], [br**2 + bi**2 for _, _, br, bi in kept]
    assert found.nonfinite_mismatches == mismatches
    assert (found.max_abs > 0) == any(gaps)
    if root(max([0, *gaps, *targets, *benches])) == math.inf:  # beyond float64, a magnitude saturates
        assert found.cosine is None or -1 <= found.cosine <= 1
        assert found.max_abs == pytest.approx(min(root(max(gaps)), np.finfo(float).max))
        return

    def close(value):
        return pytest.approx(value, rel=1e-11, abs=1e-322)

    relatives = [gap / (size or Fraction(zero_guard) ** 2) for gap, size in zip(gaps, benches, strict=True)]
    assert found.max_abs == close(root(max(gaps, default=0)))
    assert found.distance == close(root(sum(gaps)))
    assert found.max_relative == close(root(max(relatives, default=0)))
    for share, limit in ((found.within_thousandth, 1e-3), (found.within_five_thousandths, 5e-3)):
        # An element right on the limit may round to either side.
        fewest, most = (sum(r < bound for r in relatives) for bound in (limit**2 * (1 - 1e-12), limit**2 * (1 + 1e-12)))
        assert fewest <= round(share * len(kept)) <= most
    if not any(gaps):
        assert found.cosine == 1
    elif any(targets) and any(benches):
        product = sum(tr * br + ti * bi for tr, ti, br, bi in kept)
        cosine = root(product**2 / (sum(targets) * sum(benches))) * (-1 if product < 0 else 1)
        assert found.cosine == pytest.approx(cosine, abs=1e-11)
    else:
        assert found.cosine is None


def measure(target, bench, length=BLOCK):
    blocks = ([side[start : start + length] for start in range(0, side.size, length)] for side in (target, bench))
    return measure_blocks(*blocks, DTYPES[target.dtype.name], DTYPES[bench.dtype.name])


@needs_c
@pytest.mark.parametrize("name", REAL)
def test_ordinary_values_are_summed_in_c(name):
    """Or the tests below would hold the NumPy kernel to itself."""
    block = kernel._widen_float8(cast([1, 2, 4], name))
    side = block.view(np.uint8), kernel._code(block.dtype)

    assert kernel._compiled_sums(*side, *side, *KernelOptions.for_dtypes(DTYPES[name], DTYPES[name])) is not None


@pytest.mark.slow
@needs_c
@pytest.mark.parametrize("name", REAL)
@settings(seeded, max_examples=80)
@given(data=st.data(), drop_masks=st.booleans())
def test_the_c_kernel_agrees_with_numpy(name, data, drop_masks):
    target, bench, options = data.draw(pairs(name, REAL))
    options = options._replace(drop_masks=drop_masks)

    assert_same_sums(kernel.block_sums(target, bench, options), numpy_kernel.block_sums(target, bench, options))


@needs_c
@pytest.mark.parametrize("name", [name for name in REAL if DTYPES[name].kind == "float" and DTYPES[name].size <= 2])
def test_every_bit_pattern_of_a_narrow_float_is_widened_exactly(name):
    size = DTYPES[name].size
    values = np.arange(256**size, dtype=f"u{size}").view(numpy_dtype(name))

    difference = measure(values, cast(values, "float64"))

    assert (difference.max_abs, difference.nonfinite_mismatches) == (0, 0)


@needs_c
def test_the_c_kernel_refuses_blocks_that_it_would_read_past():
    options = KernelOptions.for_dtypes(DTYPES["float32"], DTYPES["float32"])
    for lengths in ((3, 4), (100 * BLOCK, 100 * BLOCK)):
        with pytest.raises(ValueError, match="differ in length, or are too long"):
            kernel.block_sums(*(np.zeros(length, np.float32) for length in lengths), options)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@seeded
@given(data=st.data(), block_length=st.sampled_from([BLOCK, 100]))
def test_metrics_equal_exact_arithmetic_and_leave_the_arrays_alone(name, data, block_length):
    target, bench, options = data.draw(pairs(name, lengths=SHORT))
    before = target.tobytes(), bench.tobytes()
    in_numpy = numpy_kernel.block_sums(target, bench, options)

    assert_exact(measure(target, bench, block_length), target, bench, options.zero_guard)
    assert_exact(Difference.from_sums(in_numpy, in_numpy), target, bench, options.zero_guard)
    assert (target.tobytes(), bench.tobytes()) == before


@pytest.mark.parametrize("name", NAMES)
@settings(seeded, max_examples=10)
@given(data=st.data(), order=st.permutations(range(3)), step=st.integers(0, 2), offset=st.integers(0, 5))
def test_a_view_in_a_file_measures_as_its_contiguous_copy(tmp_path_factory, name, data, order, step, offset):
    storage, bench, _ = data.draw(pairs(name, lengths=[1000]))
    path = tmp_path_factory.getbasetemp() / "storage.bin"
    path.write_bytes(storage.tobytes())
    shape, strides = (tuple(numbers[axis] for axis in order) for numbers in ((5, 7, 9), (200, 20, step)))
    view = StoredTensor(str(path), DTYPES[name], shape, strides, offset * storage.itemsize, storage.nbytes)
    copy = storage[offset + np.dot(strides, np.indices(shape).reshape(3, -1))]
    bench = bench[: copy.size]

    found = measure_blocks(view.blocks(SEGMENT), np.split(bench, [SEGMENT]), DTYPES[name], DTYPES[bench.dtype.name])

    np.testing.assert_equal(found, measure(copy, bench, SEGMENT))


@pytest.mark.parametrize("name", ["bfloat16", "float32", "int64", "complex64"])
@pytest.mark.parametrize("length", [BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK + SEGMENT + 1])
def test_one_wrong_element_is_found_at_any_border(name, length):
    bench = cast(np.full(length, 4), name)
    for index in {0, SEGMENT - 1, SEGMENT, min(BLOCK, length) - 1, min(BLOCK, length - 1), length - 1}:
        target = bench.copy()
        target[index] = 7

        difference = measure(target, bench)

        assert (difference.max_abs, difference.distance, difference.max_relative) == (3, 3, 0.75)
        assert difference.within_thousandth == (length - 1) / length
        assert difference.deviation.differing == 1
        assert difference.deviation.relative_l2 == pytest.approx(0.75 / math.sqrt(length))


def test_thousands_of_blocks_of_growing_magnitude_add_up_exactly():
    random = np.random.default_rng(0)
    bench = random.normal(size=1500) * np.geomspace(1e-200, 1e200, 1500)
    target = bench * random.normal(1, 0.01, 1500)

    assert_exact(measure(target, bench, 1), target, bench, 2.0**-52)


@pytest.mark.parametrize(
    ("target", "bench", "gap"),
    [
        (np.int64(2**53 + 1), np.int64(2**53), 1),
        (np.int64(-(2**63)), np.int64(-(2**63) + 1), 1),
        (np.uint64(2**64 - 1), np.uint64(2**64 - 2), 1),
        (np.uint64(2**63), np.int64(2**63 - 1), 1),
        (np.uint64(2**64 - 1), np.int64(-1), 2**64),
        (np.int64(2**53 + 1), np.float64(2**53), 1),
        (np.float32(2**64), np.uint64(2**64 - 1), 1),
        (np.int8(127), np.int8(-128), 255),
    ],
)
def test_integers_neither_merge_nor_wrap(target, bench, gap):
    assert measure(np.array([target]), np.array([bench])).max_abs == gap


@pytest.mark.parametrize(
    ("target_name", "target_mask", "bench_mask"),
    [
        ("float32", -1e9, -1e9),
        ("float32", -3.4028234e38, -3.4028234e38),
        ("bfloat16", -1e4, -1e4),
        ("bfloat16", -3.3895e38, -3.4028234e38),
        ("float16", -65504, -3.4028234e38),
        ("float16", -math.inf, -3.4028234e38),
    ],
)
def test_mask_constants_do_not_hide_the_error_beside_them(target_name, target_mask, bench_mask):
    difference = measure(cast([3, target_mask], target_name), cast([2, bench_mask], "float32"))

    assert difference.deviation.relative_l2 == 0.5
    assert difference.deviation.nonfinite_mismatches == 0


def test_a_mask_on_one_side_only_is_an_error():
    assert measure(cast([2, 0], "float32"), cast([2, -1e9], "float32")).deviation.max_abs == 1e9


def test_finite_elements_get_their_metrics_beside_nonfinite_ones():
    target, bench = np.array([3, np.nan, np.inf, np.inf, np.nan]), np.array([2, np.nan, np.inf, -np.inf, 1])

    difference = measure(target, bench)

    assert (difference.max_abs, difference.max_relative, difference.nonfinite_mismatches) == (1, 0.5, 2)
    assert (difference.deviation.target_nonfinite, difference.deviation.bench_nonfinite) == (4, 3)


def test_empty_tensors_agree():
    difference = measure(np.empty(0), np.empty(0))

    assert (difference.cosine, difference.max_abs, difference.deviation.relative_l2) == (1, 0, 0)
