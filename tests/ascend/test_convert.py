import json
import struct

import ml_dtypes
import numpy as np
import pytest
from ascend_builder import DTYPE_CODES, TIME, Stored, dump_name, on_device, write_dump
from command import run

import msprobe
from msprobe.ascend.convert import batch

X = np.arange(2 * 19 * 3 * 5, dtype=np.float16).reshape(2, 19, 3, 5)
NAME = dump_name("Conv2D", "net_conv")


@pytest.fixture
def dump(tmp_path):
    outputs, inputs = [on_device(X, "NC1HWC0", "NCHW")], [np.array(2, np.int32)]
    return write_dump(tmp_path / "dumps" / NAME, outputs, inputs, name="net/conv", buffer=b"L1")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def names(folder):
    return sorted(path.name.replace(NAME, "P") for path in folder.iterdir())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "P.input.0.npy P.l1buffer.0.bin P.output.0.npy"),
        ("-f NCHW", "P.input.0..npy P.output.0.2x19x3x5.npy"),
        ("-f nhwc -o 0", "P.output.0.2x3x5x19.npy"),
        ("-f NCHW -o 0 -s 2,32,3,5", "P.output.0.2x32x3x5.npy"),
        ("-t bin", "P.input.0.1.int32.ND.bin P.l1buffer.0.bin P.output.0.960.float16.NC1HWC0.bin"),
        ("-t bin -f NCHW -o 0", "P.output.0.2_19_3_5.float16.NCHW.bin"),
        ("-t pt -f NCHW -o 0", "P.output.0.2x19x3x5.pt"),
        ("-t msnpy -f NCHW -o 0", f"Conv2D.conv.1.3.{TIME + 1}.output.0.NCHW.npy"),
    ],
)
def test_files_have_the_old_names(dump, out, flags, expected):
    assert run("convert", "-d", dump, "-out", out, *flags.split()).status == 0
    assert names(out) == expected.split()


@pytest.mark.parametrize("name", DTYPE_CODES)
def test_pytorch_loads_our_pt_files(tmp_path, out, name):
    torch = pytest.importorskip("torch")
    if name.startswith("uint") and not hasattr(torch, name):
        pytest.skip("PyTorch 2.3 brought this dtype")
    array = np.arange(6).reshape(2, 3).astype(getattr(ml_dtypes, name, name))

    run("parse", "-d", write_dump(tmp_path / NAME, [array]), "-o", out)

    expected = array.astype("f4") if hasattr(ml_dtypes, name) else array
    np.testing.assert_array_equal(torch.load(out / f"{NAME}.output.0.pt", weights_only=True), expected, strict=True)
    np.testing.assert_array_equal(msprobe.load(out / f"{NAME}.output.0.pt"), expected, strict=True)


@pytest.mark.parametrize("stored", [Stored(X.astype(ml_dtypes.bfloat16)), Stored(X.astype(np.uint8), dtype=33)])
def test_a_bin_holds_the_bytes_of_its_dtype(tmp_path, out, stored):
    (file,) = msprobe.convert(write_dump(tmp_path / NAME, [stored]), out, file_type="bin")

    assert file.read_bytes() == stored.array.tobytes() and "float" in file.name


@pytest.mark.parametrize("in_workers", [False, True])
def test_a_folder_goes_on_past_a_damaged_file(dump, out, monkeypatch, in_workers):
    monkeypatch.setattr(batch, "_FEW_FILES", 0 if in_workers else 99)
    broken = dump.with_name(dump_name("Add", "first"))
    broken.write_bytes(dump.read_bytes()[:20])
    dump.with_name("README").touch()

    ran = run("convert", "-d", dump.parent, "-f", "NCHW", "-out", out)

    assert ran.status == 1 and "README was skipped" in ran.stdout and "Add.first" in ran.stdout
    assert (out / "convert_failed_file_list.txt").read_text() == f"{broken}\n"
    np.testing.assert_array_equal(np.load(out / f"{NAME}.output.0.2x19x3x5.npy"), X)
    broken.unlink()
    assert run("convert", "-d", dump.parent, "-out", out).status == 0
    assert not (out / "convert_failed_file_list.txt").exists()


def test_long_names_go_through_mapping_csv_both_ways(dump, out):
    long = dump_name("Add", "x" * 300)
    for number in ("11", "12"):
        dump.with_name(number).write_bytes(dump.read_bytes())
    dump.with_name("mapping.csv").write_text(f"\ufeff11,{long}\r\n12, {dump_name('Add', '../../up')}\r\n")

    run("convert", "-d", dump.parent, "-f", "NCHW", "-out", out)

    short = {name: file for file, name in (line.split(",") for line in (out / "mapping.csv").read_text().split())}
    np.testing.assert_array_equal(np.load(out / short[f"{long}.output.0.2x19x3x5.npy"]), X)
    assert len(list(out.glob("Add..._.._up*"))) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-f NHCW", "no layout 'NHCW'"),
        ("-f NCHW -o 3", "no output.3"),
        ("-f NCHW -o 0 -s 2,40,3,5", "does not fit NC1HWC0"),
        ("-s 1,2", "needs a layout"),
        ("-f FRACTAL_ZZ", "no conversion from NC1HWC0 to FRACTAL_ZZ"),
        ("-f NCHW -c .", "holds no format_convert"),
    ],
)
def test_wishes_that_cannot_be_met_are_refused(dump, out, flags, message):
    ran = run("convert", "-d", dump, "-out", out, *flags.split())

    assert ran.status == 2 and message in ran.stderr


def test_a_script_runs_only_when_it_is_named_and_its_result_is_cut(tmp_path, out):
    padded = np.arange(12, dtype=np.float32).reshape(3, 4)
    path = write_dump(tmp_path / NAME, [Stored(padded, "FRACTAL_ZN_LSTM", (3, 2))])
    script = tmp_path / "format_convert/convert_FRACTAL_ZN_LSTM_to_ND.py"
    script.parent.mkdir()
    script.write_text("def convert(shape_from, shape_to, array):\n    return array.reshape(shape_from).T\n")

    assert "name DIR with -c" in run("convert", "-d", path, "-f", "ND", "-out", out).stderr
    assert run("convert", "-d", path, "-f", "ND", "-out", out, "-c", tmp_path).status == 0
    np.testing.assert_array_equal(np.load(out / f"{NAME}.output.0.3x2.npy"), padded.T[:3, :2])


def test_the_devices_own_mapping_survives_a_conversion_into_its_folder(dump):
    dump.rename(dump.with_name("11"))
    dump.with_name("mapping.csv").write_text(line := f"11,{dump_name('Add', 'x' * 300)}")

    run("convert", "-d", dump.parent, "-out", dump.parent)

    assert dump.with_name("mapping.csv").read_text().splitlines()[0] == line


def test_an_empty_logical_shape_does_not_make_a_matrix_a_scalar(tmp_path, out):
    path = write_dump(tmp_path / NAME, [Stored(np.ones((1, 1, 16, 16), "f2"), "FRACTAL_NZ", ())])

    assert "no logical shape" in run("convert", "-d", path, "-f", "ND", "-out", out).stderr


def words(*numbers):
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def test_overflow_shows_the_earliest_records_with_their_operators(tmp_path, out):
    old = bytes(256) + words(1, 3, 7, 0, 16, 32).ljust(768, b"\0") + words(10, 2, 32).ljust(1024, b"\0")
    new = struct.pack("<6I", 0x5A5A5A5A, 1, 1, 1, 0, 112) + words(1, 3, 8, 0, 65535, 65535, 16, 32, 4, 2, 8, 0, 0, 0)
    for task, record in ((7, old), (8, new), (9, new[:30])):
        write_dump(tmp_path / dump_name("Opdebug", "Node_OpDebug", task), [np.frombuffer(record, np.uint8)])
    write_dump(tmp_path / dump_name("Mul", "scale", 7), [on_device(np.full((1, 1, 1, 1), 9, np.float16), "NC1HWC0")])
    write_dump(tmp_path / dump_name("Add", "sum", 8), [np.array([np.inf], np.float16)])

    ran = run("overflow", "-d", tmp_path, "-out", out, "-n", 2)

    summary = next(out.glob("overflow_summary_*.txt")).read_text()
    assert ran.status == 0 and "1 more came later" in ran.stdout
    assert "[Mul] scale\n [AI Core][TaskId:7][StreamId:3][Status:32]" in summary
    assert "[Add] sum\n [AIV][TaskId:8][StreamId:3][Status:[8, 0, 0, 0]]" in summary
    assert "[Max: 9.0] [Min: 9.0]" in summary and "[Max: inf]" in summary
    core = json.loads(next(out.glob("Opdebug.*.7.3.*.output.0.json")).read_text())["AI Core"]
    assert (core["pc_start"], core["kernel_code"], core["block_idx"]) == ("0x10", "0xa", 2)
    assert run("overflow", "-d", tmp_path, "-out", out, "-n", 3).status == 1


@pytest.mark.parametrize(
    ("kind", "source", "dumped", "restored"),
    [
        ("tf", f"conv.0.{TIME}.npy", f"conv.0.{TIME}.pb", "conv.0.npy"),
        ("quant", f"conv.1.{TIME}.npy", f"conv.1.{TIME}.quant", "conv.1.npy"),
        ("offline", f"Conv.conv.4.{TIME}.0.npy", f"Conv.conv.4.{TIME}", "conv.output.0.npy"),
    ],
)
def test_the_deprecated_conversion_goes_both_ways(tmp_path, kind, source, dumped, restored):
    np.save(tmp_path / source, X)
    command = ("msaccucmp", "dump_data_conversion", "-type", kind, "--unknown")

    there = run(*command, "-target", "dump", "-i", tmp_path, "-o", tmp_path / "dump")
    back = run(*command, "-target", "numpy", "-i", tmp_path / "dump" / dumped, "-o", tmp_path / "npy")

    assert (there.status, back.status) == (0, 0) and "deprecated" in there.stdout
    np.testing.assert_array_equal(np.load(tmp_path / "npy" / restored), X, strict=True)


def test_msaccucmp_never_fails_with_the_status_that_its_callers_take_for_success(dump, out):
    assert run("msaccucmp", "convert", "-d", dump, "-out", out).status == 0
    assert run("msaccucmp", "convert", "--nonsense").status == 6
    assert run("msaccucmp", "compare", "-m", out / "absent", "-g", out).status == 6
    dump.write_bytes(b"short")
    assert run("msaccucmp", "convert", "-d", dump, "-out", out).status == 11
