import math
import struct
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from ascend_builder import DTYPE_CODES, Stored, dump_name, on_device, write_dump
from command import run
from hypothesis import given, settings
from hypothesis import strategies as st

import msprobe

X = np.arange(24, dtype=np.float16).reshape(1, 3, 2, 4)
NAME = dump_name("Relu", "act")


@pytest.mark.parametrize("form", ["binary", "protobuf", "nano"])
def test_each_form_gives_its_inputs_and_outputs(tmp_path, form):
    inputs = [Stored(np.arange(3, dtype=np.int32), logical_shape=(3,)), on_device(X + 1, "NC1HWC0")]
    path = write_dump(tmp_path / NAME, [on_device(X, "NC1HWC0")], inputs, form)

    for key, expected in {"input.0": inputs[0].array, "input.1": X + 1, "output.0": X}.items():
        np.testing.assert_array_equal(msprobe.load(path, key), expected, strict=True)


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
@pytest.mark.parametrize("name", DTYPE_CODES)
def test_each_dtype_keeps_its_values_and_its_shape(tmp_path, name, shape):
    array = np.arange(1, 1 + math.prod(shape)).reshape(shape).astype(getattr(ml_dtypes, name, name))

    (file,) = msprobe.convert(write_dump(tmp_path / NAME, [array]), tmp_path / "out")

    np.testing.assert_array_equal(np.load(file), array.astype("f4") if hasattr(ml_dtypes, name) else array, strict=True)


def test_hifloat8_has_its_published_values(tmp_path):
    path = write_dump(tmp_path / NAME, [Stored(np.arange(256, dtype=np.uint8), dtype=33)])

    values = msprobe.load(path)

    known = {0x00: 0, 0x01: 2**-22, 0x07: 2**-16, 0x08: 1, 0x0F: 1.875, 0x10: 2, 0x18: 0.5, 0x20: 4, 0x6E: 2**15}
    known |= {0x6F: math.inf, 0xEF: -math.inf, 0x7E: 2**-15, 0x88: -1}
    assert {code: values[code] for code in known} == known
    assert math.isnan(values[0x80]) and len(set(values[np.isfinite(values)])) == 253


def test_bits_come_highest_first_and_bytes_without_a_dtype_as_int8(tmp_path):
    bits = Stored(np.array([0b10100000, 0b01000000], np.uint8), dtype=29, shape=(2, 5))
    path = write_dump(tmp_path / NAME, [bits, Stored(np.array([1, 255], np.uint8), dtype=0, shape=())])

    assert msprobe.load(path, "output.0").tolist() == [[1, 0, 1, 0, 0], [0, 0, 0, 0, 1]]
    assert msprobe.load(path, "output.1").tolist() == [1, -1]


def test_slack_after_a_tensor_and_bytes_after_the_last_are_skipped(tmp_path):
    path = write_dump(tmp_path / NAME, [X], [Stored(np.arange(9, dtype=np.int8), shape=(4,))])
    path.write_bytes(path.read_bytes() + b"more")

    assert msprobe.load(path, "input.0").tolist() == [0, 1, 2, 3]
    np.testing.assert_array_equal(msprobe.load(path, "output.0"), X)


@pytest.mark.parametrize(
    ("tensor", "damage", "message"),
    [
        (Stored(X), lambda raw: raw[:6], "too few for a dump"),
        (Stored(X), lambda raw: raw[:-5], "cut short: it holds 43 of these 48 bytes"),
        (Stored(X), lambda raw: struct.pack("<Q", 2**42) + raw[8:], "claims a header of 4,398,046,511,104"),
        (Stored(X), lambda raw: raw[:8] + b"\xff" * len(raw), "header is damaged"),
        (Stored(X), lambda raw: bytes(len(raw)), "header is damaged"),
        (Stored(X, shape=(2**20, 2**21)), bytes, "needs 4,398,046,511,104 bytes"),
        (Stored(X, shape=(2**20, 2**23), dtype=29), bytes, "needs 1,099,511,627,776 bytes"),
        (Stored(X, shape=(2**64 - 1, 0)), bytes, "no sense"),
        (Stored(X, dtype=28), bytes, "INT4, whose encoding is not published"),
        (Stored(X, dtype=32), bytes, "COMPLEX32"),
        (Stored(X, dtype=99), bytes, "number 99"),
    ],
)
def test_damage_is_named_and_allocates_nothing(tmp_path, tensor, damage, message):
    run("convert", "-d", write_dump(tmp_path / NAME, [X]), "-out", tmp_path / "imports")
    path = write_dump(tmp_path / NAME, [tensor])
    path.write_bytes(damage(path.read_bytes()))

    tracemalloc.start()
    ran = run("convert", "-d", path, "-out", tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert (ran.status, list((tmp_path / "out").iterdir())) == (2, [])
    assert message in ran.stderr and peak < 5e6


@pytest.mark.slow
@pytest.mark.parametrize("form", ["binary", "protobuf", "nano"])
@settings(max_examples=150, deadline=None, derandomize=True)
@given(changes=st.lists(st.tuples(st.integers(0, 130), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_changed_header_gives_a_tensor_or_a_message(tmp_path_factory, form, changes):
    path = write_dump(tmp_path_factory.mktemp("dump") / NAME, [on_device(X, "FRACTAL_Z")], form=form)
    raw = bytearray(path.read_bytes())
    for place, byte in changes:
        raw[place] = byte
    path.write_bytes(raw)

    assert run("convert", "-d", path, "-f", "NHWC", "-out", path.parent / "out").status in (0, 2)


def test_atb_tensors_are_converted_and_printed(tmp_path):
    values = np.array([[1.5, -2, 3]], ml_dtypes.bfloat16)
    head = b"$Version=1.0\nformat=2\ndtype=27\ndims=1,3\n$Object.data=0,6\n$End=1\n"
    (tmp_path / "intensor0.bin").write_bytes(head + values.tobytes())
    (tmp_path / "intensor1.bin").write_bytes(head.replace(b"$Object.data=0,6", b"data=../other.bin"))

    ran = run("parse", "-d", tmp_path, "-t", "npy", "-o", tmp_path / "out")

    assert np.load(tmp_path / "out/intensor0.npy").tolist() == [[1.5, -2, 3]]
    assert ran.status == 1 and "in another file, ../other.bin" in ran.stdout
    assert "[Dtype: bfloat16] [Max: 3.0]" in run("parse", "pt", tmp_path / "intensor0.bin").stdout
