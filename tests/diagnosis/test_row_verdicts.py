"""What one call's rows show by themselves."""

import ml_dtypes
import numpy as np
import pytest
from scenes import blamed, compare, compare_outputs, normal, rounded, rows

FLOATS = [ml_dtypes.bfloat16, np.float16, np.float32, np.float64]
CALL = "Torch.tanh.0.forward"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS)
def test_one_unit_in_the_last_place_passes(tmp_path, dtype):
    bench = normal(32, 64, dtype=dtype)

    assert compare_outputs(tmp_path, rounded(bench), bench).verdict == "pass"


@pytest.mark.parametrize(("dtype", "verdict"), [(np.float16, "pass"), (np.float32, "error")])
def test_the_tolerance_follows_the_dtype(tmp_path, dtype, verdict):
    bench = normal(32, 64)
    target = (bench + 2e-4 * normal(32, 64, seed=1)).astype(dtype)

    assert compare_outputs(tmp_path, target, bench).verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["tensor", "statistics", "md5"])
@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e15])
def test_zeros_fail_against_values_of_any_size(tmp_path, mode, scale):
    bench = normal(8, 8) * np.float32(scale)

    assert compare_outputs(tmp_path, np.zeros_like(bench), bench, mode=mode).verdict == "error"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "bench", "verdict"),
    [
        (np.inf, -np.inf, "error"),
        (np.nan, np.inf, "error"),
        (np.nan, 1.0, "error"),
        (1.0, np.nan, "error"),
        (np.inf, np.inf, "pass"),
        (np.nan, np.nan, "pass"),
    ],
)
def test_values_that_are_not_finite_must_agree(tmp_path, target, bench, verdict):
    result = compare_outputs(tmp_path, np.float32([1, target, 3]), np.float32([1, bench, 3]))

    assert result.verdict == verdict
    assert blamed(result) == ([(CALL, "overflow or NaN")] if verdict == "error" else [])


def test_a_nan_on_both_sides_hides_no_other_element(tmp_path):
    assert compare_outputs(tmp_path, np.float32([np.nan, 2, 3]), np.float32([np.nan, 2, 4])).verdict == "error"


def test_a_mask_constant_hides_no_other_element(tmp_path):
    bench = normal(16, 16)
    bench[np.triu_indices(16, 1)] = np.finfo(np.float32).min
    target = bench.copy()
    target[:, 0] += 0.5

    assert compare_outputs(tmp_path, target, bench).verdict == "error"


def test_integers_are_exact_beyond_float64(tmp_path):
    assert compare_outputs(tmp_path, np.int64([2**60 + 1, 5]), np.int64([2**60, 5])).verdict == "error"


def test_a_loss_without_dimensions_is_judged(tmp_path):
    assert compare_outputs(tmp_path, np.float32(2.5), np.float32(2.6)).verdict == "error"


def test_another_shape_is_an_error(tmp_path):
    bench = normal(4, 6)

    assert blamed(compare_outputs(tmp_path, bench.reshape(6, 4), bench)) == [(CALL, "another shape")]


@pytest.mark.slow
def test_one_bad_element_shows_through_half_precision_noise(tmp_path):
    bench = normal(256, 256, dtype=ml_dtypes.bfloat16)
    target = rounded(bench)
    target[100, 7] += 3

    result = compare_outputs(tmp_path, target, bench)

    assert result.verdict == "error"
    assert rows(result).loc[f"{CALL}.output.0", "RelativeL2"] < 4 * 2.0**-7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "target", "bench", "verdict"),
    [
        ("eps", 1e-5, 1e-6, "error"),
        ("approximate", "tanh", "none", "error"),
        ("alpha", 2, 2.0, "pass"),
        ("device", "npu:0", "cuda:0", "pass"),
        ("value", -65504.0, -3.4028234663852886e38, "pass"),
        ("dim", -1, 1, "warning"),
    ],
)
def test_arguments_that_are_no_tensors(tmp_path, key, target, bench, verdict):
    x = normal(4, 4)

    def record(dump, is_target):
        dump.forward(CALL, [x], [x + 1], {key: target if is_target else bench})

    assert compare(tmp_path, record).verdict == verdict


def test_a_damaged_file_affects_its_own_row_only(tmp_path):
    x = normal(8, 8)

    def record(dump, is_target):
        dump.forward(CALL, [x], [x + 1]).forward("Torch.sin.0.forward", [x + 1], [x + 2])
        if is_target:
            (dump.folder / "dump_tensor_data" / f"{CALL}.output.0.npy").write_bytes(b"\x93NUMPY")

    result = compare(tmp_path, record)

    assert (result.verdict, result.findings) == ("error", [])
    assert (result.coverage.compared, result.coverage.unreadable) == (3, 1)
    assert list(rows(result)["Verdict"]) == ["pass", "error", "pass", "pass"]
