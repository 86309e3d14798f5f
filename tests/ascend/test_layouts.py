import numpy as np
import pytest
from ascend_builder import Stored, on_device, packed, write_dump
from hypothesis import given, settings
from hypothesis import strategies as st

import msprobe
from msprobe.ascend.files import layouts
from msprobe.formats import lazy
from msprobe.inspection.opening import Reading, open_tensor
from msprobe.inspection.subscripts import apply_subscript

LETTERS = {"NC1HWC0": "NCHW", "FRACTAL_Z": "NCHW", "NDC1HWC0": "NCDHW", "FRACTAL_Z_3D": "NCDHW", "FRACTAL_NZ": "abNC"}
WIDTHS = ["uint8", "uint16", "uint32", "uint64", "complex128"]
quick = settings(max_examples=25, deadline=None, derandomize=True)


@st.composite
def tensors(draw, layout):
    """A logical tensor with its channels first, a C0, and a number of groups."""
    groups = draw(st.sampled_from([1, 1, 2, 3, 20])) if layout == "FRACTAL_Z" else 1
    limits = {"N": 3 if groups > 3 else 19, "C": 5 if groups > 3 else 35}
    shape = [draw(st.integers(1, limits.get(letter, 2))) for letter in LETTERS[layout]]
    shape[0] *= groups
    values = np.random.default_rng(draw(st.integers(0, 99))).integers(1, 250, shape)
    return values.astype(draw(st.sampled_from(WIDTHS))), draw(st.sampled_from([4, 8, 16, 32])), groups


@pytest.mark.slow
@pytest.mark.parametrize("layout", LETTERS)
@quick
@given(data=st.data())
def test_packing_puts_each_element_where_the_formula_says(layout, data):
    logical, c0, groups = data.draw(tensors(layout))

    device = layouts.pack(logical, LETTERS[layout], layout, c0, groups)

    np.testing.assert_array_equal(device, packed(logical, layout, c0, groups, padding=0), strict=True)


@pytest.mark.parametrize("layout", LETTERS)
@quick
@given(data=st.data())
def test_unpacking_undoes_packing_in_any_axis_order_whatever_the_padding_holds(layout, data):
    logical, c0, groups = data.draw(tensors(layout))
    own = LETTERS[layout]
    letters = own if layout == "FRACTAL_NZ" else "".join(data.draw(st.permutations(own)))
    logical = logical.transpose([own.index(letter) for letter in letters])

    device = layouts.pack(logical, letters, layout, c0, groups)
    device = np.where(device == 0, np.random.default_rng(0).integers(0, 255, device.shape).astype(device.dtype), device)

    restored = layouts.unpack(device, layout, dict(zip(letters, logical.shape, strict=True)), groups)
    np.testing.assert_array_equal(restored, logical, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LETTERS)
@quick
@given(data=st.data())
def test_a_file_read_in_small_slabs_and_slices_gives_the_same_elements(layout, data, tmp_path_factory):
    logical, c0, groups = data.draw(tensors(layout))
    stored = on_device(logical, layout, c0=c0, groups=groups)
    path = write_dump(tmp_path_factory.mktemp("dump") / "dump", [stored])
    parts = [data.draw(st.slices(size) | st.integers(-size, size - 1)) for size in logical.shape]
    text = ",".join(f"{p.start}:{p.stop}:{p.step}".replace("None", "") if type(p) is slice else str(p) for p in parts)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy, "_SLAB_BYTES", data.draw(st.sampled_from([256, 1000, 4096])))
        whole = open_tensor(path, Reading()).tensor
        for tensor, expected in ((whole, logical), (apply_subscript(whole, text), logical[tuple(parts)])):
            blocks = [block.copy() for block in tensor.blocks(50)]
            np.testing.assert_array_equal(np.concatenate([np.empty(0, logical.dtype), *blocks]), expected.ravel())
            np.testing.assert_array_equal(tensor.read(), expected, strict=True)


X = np.arange(2 * 3 * 4 * 5, dtype=np.float32).reshape(2, 3, 4, 5)
ORDERS = {"NCHW": X, "NHWC": X.transpose(0, 2, 3, 1), "HWCN": X.transpose(2, 3, 1, 0)}


@pytest.mark.parametrize("wanted", ORDERS)
@pytest.mark.parametrize("own", ORDERS)
@pytest.mark.parametrize("layout", ["NC1HWC0", "FRACTAL_Z", "plain"])
def test_padding_is_cut_by_letter_whichever_order_is_asked_for(tmp_path, layout, own, wanted):
    stored = Stored(ORDERS[own], own, ORDERS[own].shape) if layout == "plain" else on_device(X, layout, own)
    path = write_dump(tmp_path / "dump", [stored], [stored])  # an input does not name its logical layout

    for key in ("input.0", "output.0"):
        np.testing.assert_array_equal(msprobe.load(path, key, layout=wanted), ORDERS[wanted], strict=True)


@pytest.mark.parametrize("layout", ["NC1HWC0", "FRACTAL_Z", "FRACTAL_NZ"])
def test_a_plain_tensor_can_be_packed(tmp_path, layout):
    source = Stored(X) if layout == "FRACTAL_NZ" else Stored(ORDERS["NHWC"], "NHWC")

    device = msprobe.load(write_dump(tmp_path / "dump", [source]), layout=layout)

    np.testing.assert_array_equal(device, packed(X, layout, padding=0), strict=True)


@pytest.mark.parametrize("c0", [2, 4, 8, 16, 32])
def test_the_layouts_with_c0_in_their_name_convert_both_ways_or_are_refused_by_name(tmp_path, c0):
    layout, matrix = f"FRACTAL_NZ_C0_{c0}", np.arange(19 * 37, dtype=np.float32).reshape(19, 37)
    stored = [on_device(matrix, layout, c0=c0), Stored(matrix), on_device(matrix, layout, c0=2 * c0)]
    path = write_dump(tmp_path / "dump", stored)

    np.testing.assert_array_equal(msprobe.load(path, "output.0"), matrix, strict=True)
    np.testing.assert_array_equal(msprobe.load(path, "output.1", layout=layout), packed(matrix, layout, c0, padding=0))
    with pytest.raises(msprobe.UserError, match=f"does not fit {layout} "):
        msprobe.load(path, "output.2", layout="ND")


def test_the_default_layout_goes_by_rank_and_can_be_overridden(tmp_path):
    video, bias = X[:, :, None], np.arange(20, dtype=np.float32)
    vector = Stored(packed(bias.reshape(1, 20, 1, 1), "NC1HWC0"), "NC1HWC0", (20,))
    path = write_dump(tmp_path / "dump", [on_device(X, "NC1HWC0", "NHWC"), on_device(video, "NDC1HWC0"), vector])

    for index, expected in enumerate((X, video, bias)):
        np.testing.assert_array_equal(msprobe.load(path, f"output.{index}"), expected, strict=True)
    assert msprobe.load(path, "output.1", default_layouts={5: "NDHWC"}).shape == (2, 1, 4, 5, 3)
    assert msprobe.load(path, "output.1", default_layouts={5: "NDC1HWC0"}).shape == (2, 1, 1, 4, 5, 16)
    for wrong in ({"5": "NDHWC"}, {5: "NOPE"}, ["NCHW"]):
        with pytest.raises(msprobe.UserError):
            msprobe.load(path, "output.1", default_layouts=wrong)


def test_a_shape_that_fits_two_layouts_is_reported_as_a_guess(tmp_path, caplog):
    weights = np.arange(2 * 3 * 5 * 3, dtype=np.float32).reshape(2, 3, 5, 3)  # as NHWC, it would pack to the same shape

    loaded = msprobe.load(write_dump(tmp_path / "dump", [], [on_device(weights, "FRACTAL_Z")]))

    np.testing.assert_array_equal(loaded, weights)
    assert "[2, 3, 5, 3] was taken as NCHW" in caplog.text
