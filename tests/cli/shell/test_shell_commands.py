import csv
import json
import os
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from ascend_builder import TIME, dump_name, on_device, write_dump
from command import run

from msprobe.cli.shell import tensor_commands
from msprobe.inspection.distribution import describe, histogram
from msprobe.inspection.opening import Reading, open_tensor


def parse(line):
    return run("parse", *line.split())


def test_pt_prints_the_old_summary_and_writes_a_fresh_text_file(home):
    (home / "a.npy.txt").write_text("stale")

    ran = parse("pt -n a.npy")

    assert "[Shape: (4, 5)] [Dtype: float32] [Max: 4.75] [Min: 0.0] [Mean: 2.375]" in ran.stdout
    assert ran.status == 0 and "Path: a.npy\nTextFile: a.npy.txt" in ran.stdout
    np.testing.assert_array_equal(np.loadtxt("a.npy.txt"), np.load("a.npy"))


def test_pt_counts_odd_values_and_describes_the_rest():
    np.save("x.npy", np.array([np.nan, np.inf, np.inf, -np.inf, 0, 0, 3], np.float16))

    stdout = parse("pt x.npy").stdout

    assert "[Count: 7] [NaN: 1] [+Inf: 2] [-Inf: 1] [Zeros: 2]" in stdout
    assert "Finite elements: [Max: 3.0] [Min: 0.0] [Mean: 1.0]" in stdout


@pytest.mark.parametrize("scale", [1e-300, 1, 1e300])
def test_statistics_over_many_blocks_agree_with_numpy(home, scale):
    values = np.random.default_rng(0).normal(1000, 1, 200_000) + np.linspace(0, 5, 200_000)
    np.save("x.npy", values * scale)
    tensor = open_tensor(home / "x.npy", Reading()).tensor

    found = describe(tensor)

    assert (found.mean / scale, found.deviation / scale) == pytest.approx((values.mean(), values.std()), rel=1e-9)
    assert histogram(tensor, found, 12)[0].tolist() == np.histogram(values, 12)[0].tolist()


@pytest.mark.parametrize("text", ["[1]", "[-1,::-2]", "[...,1:3]", "[5:]", "[2,3]", "[:,-2:,]"])
@pytest.mark.parametrize("file", ["a.npy", "fortran.npy", "zipped.npz"])
def test_slices_mean_what_they_mean_in_numpy(text, file):
    array = np.load("a.npy")
    np.save("fortran.npy", np.asfortranarray(array))
    np.savez_compressed("zipped.npz", array)
    expected = eval(f"array{text}")

    ran = parse(f"pt {file}{text} --txt cut.txt")

    assert f"[Shape: {expected.shape}]" in ran.stdout
    with open("cut.txt") as lines:
        assert list(map(float, lines.read().split())) == expected.ravel().tolist()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pt absent.npy", "No such file"),
        ("pt .", "it is a folder"),
        ("pt a.npy[9]", "no index 9"),
        ("pt a.npy[0,0,0]", "does not fit shape [4, 5]"),
        ("pt a.npy[::0]", "neither an index nor a slice"),
        ("pt a.npy --slice __import__('os')", "neither an index nor a slice"),
        ("pt a.npy --dtype bfloat16", "not as wide"),
        ("pt a.npy --txt a.npy", "is no text file"),
        ("pt two.npz", "choose with --key among x, y"),
        ("pt objects.npy", "only pickle could load"),
        ("cn a.npy", "needs two tensors"),
        ("cn a.npy a.npy -al -1", "from 0 up"),
        ("show add", "no dump is open"),
        ("tp", "no command 'tp'"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(line, message):
    np.savez("two.npz", x=[1], y=[2])
    np.save("objects.npy", np.array([{}]))

    ran = parse(line)

    assert ran.status == 2 and message in ran.stderr


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn"])
def test_raw_bytes_are_ambiguous_until_a_dtype_is_given(name):
    np.save("raw.npy", np.array([1.5, -2], getattr(ml_dtypes, name)))

    assert "ambiguous" in parse("pt raw.npy").stderr
    assert f"[Dtype: {name}] [Max: 1.5] [Min: -2.0]" in parse(f"pt raw.npy --dtype {name}").stdout


def test_a_large_text_file_must_be_asked_for(home, monkeypatch):
    monkeypatch.setattr(tensor_commands, "MAX_UNASKED_TEXT", 19)

    assert "TextFile: not written" in parse("pt a.npy").stdout and not (home / "a.npy.txt").exists()
    assert parse("pt a.npy --txt").status == 0 and (home / "a.npy.txt").exists()


def test_a_text_file_that_cannot_be_written_is_no_failure(home):
    (home / "a.npy.txt").mkdir()  # unlike a read-only folder, this also stops root

    ran = parse("pt a.npy")

    assert ran.status == 0 and "TextFile: not written: cannot write" in ran.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "values", [np.eye(3), np.zeros(4), [np.nan], [], np.eye(2, dtype=bool), [[1j, 2], [3, np.inf]]]
)
def test_plot_saves_a_picture_of_anything(home, values):
    np.save("$\\odd$.npy", values)

    assert parse("pt $\\odd$.npy --plot new/x.png").status == 0
    assert (home / "new/x.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_does_not_grow_with_the_file():
    np.lib.format.open_memmap("big.npy", "w+", np.float64, (1 << 12, 1 << 14), fortran_order=True)  # 512 MB, of holes
    code = (
        "from msprobe.cli.main import main; main(['parse', 'pt', 'big.npy']); print(open('/proc/self/status').read())"
    )

    stdout = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout

    assert f"[Zeros: {1 << 26}]" in stdout and int(stdout.split("VmHWM:")[1].split()[0]) < 250_000


@pytest.mark.parametrize(
    ("change", "status", "texts"),
    [
        (lambda x: x, 0, ["AllClose: True", "CosSim: 1.0", "Kind: none"]),
        (lambda x: np.nextafter(x, 9), 0, ["Kind: rounding"]),
        (lambda x: x * 2, 1, ["ErrorPer: 0.95  (rl= 0.001, al= 0.001)", "Kind: constant scale"]),
        (lambda x: np.where(x == 3.25, 9, x), 1, ["ErrorPer: 0.05", "5.75  [2, 3]", "Kind: bad region"]),
        (lambda x: np.where(x == 3.25, np.nan, x), 1, ["AllClose: False", "ErrorPer: 0.05", "Kind: overflow or NaN"]),
        (lambda x: x.reshape(5, 4), 1, ["Warning: the shapes differ", "Kind: another shape"]),
        (lambda x: np.append(x, 0).astype("f4"), 1, ["NumCnt: 21", "AllClose: False"]),
    ],
)
def test_cn_says_where_and_how_two_tensors_differ(change, status, texts):
    np.save("b.npy", change(np.load("a.npy")))

    ran = parse("cn -m b.npy -g a.npy")

    assert ran.status == status and [text for text in texts if text not in ran.stdout] == []


def test_cn_takes_a_tolerance_of_zero_and_tells_large_integers_apart():
    np.save("x.npy", [2**62, 7])
    np.save("y.npy", [2**62 + 1, 7])

    assert parse("cn -m x.npy -g x.npy -al 0 -rl 0").status == 0
    assert "ErrorPer: 0.5" in parse("cn -m x.npy -g y.npy -al 0 -rl 0").stdout


RECORDS = [
    ["add.1.forward.input.0", 1, [], "torch.float32", [2], [float("inf"), -1.5, float("nan"), 2.0]],
    ["add.1.forward.output", 1, "00ff00ff", "torch.float32", [2], []],
    ["add.1.forward.stack_info", [["net.py", "3", "forward", "x + 1"], ["run.py", "9", "<module>", "net()"]]],
    ["mul.0.forward.output", 1, [], "<class 'int'>", "[]", [3, 3, 3]],
]
FOUND = """Statistic Info:
  [add.1.forward.input.0][dtype: torch.float32][shape: [2]][max: inf][min: -1.5][mean: nan]
  [add.1.forward.output][dtype: torch.float32][shape: [2]][md5: 00ff00ff]
Trace back(add.1.forward.stack_info):
  File "run.py", line 9, in <module>
    net()
  File "net.py", line 3, in forward
    x + 1
"""


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(map(json.dumps, RECORDS)).encode(),
        "\r\n\r\n".join(map(json.dumps, [[], {"a": 1}, *RECORDS])).encode("utf-8-sig"),
        pickle.dumps(RECORDS),
    ],
    ids=["plain", "from Windows, with strays", "a real pickle"],
)
def test_pk_prints_statistics_and_stacks(home, content):
    (home / "run.pkl").write_bytes(content)

    assert parse("pk -f run.pkl -n add.1")[:2] == (0, FOUND)
    assert parse("pk -f run.pkl -n nothing")[:2] == (0, "")


def test_pk_keeps_what_came_before_a_damaged_line(home):
    (home / "run.pkl").write_text("\n".join(map(json.dumps, RECORDS))[:-9])

    ran = parse("pk -f run.pkl -n add")

    assert ran[:2] == (2, FOUND) and "line 4" in ran.stderr


@pytest.mark.parametrize("command", ["pk -n x -f", "pt"])
@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickle_runs_nothing(home, command, protocol):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("sprung",)

    (home / "trap.pkl").write_bytes(pickle.dumps([Trap()], protocol))

    assert parse(f"{command} trap.pkl").status == 2 and not (home / "sprung").exists()


@pytest.mark.slow
def test_calls_are_listed_searched_and_shown(home):
    run("demo", "-o", home)
    dump = "-d demo/target"

    assert parse(f"list *matmul.1?.* {dump}").stdout.split()[:2] == ["Torch.matmul.10.forward", "float32"]
    assert "Torch.matmul.12.forward" in parse(f"search [64, 176] {dump}").stdout
    assert parse(f"search nan {dump}").status == 1
    assert "calls fit matmul" in parse(f"show matmul {dump}").stderr
    shown = parse(f"show Torch.matmul.12 {dump}").stdout
    assert "output.0  float32  [24, 176]" in shown and shown.splitlines()[-1].startswith("> ")
    found = parse("pk -f demo/target/step0/rank0/dump.json -n Torch.matmul.12").stdout
    assert "[shape: [24, 176]]" in found and "Trace back(Torch.matmul.12.forward)" in found


def test_dc_cad_and_vc_write_into_the_old_places(home):
    x = np.arange(6, dtype=np.float16).reshape(1, 3, 1, 2)
    for side, turn in (("my", 1), ("golden", 2)):
        outputs = [on_device(x, "NC1HWC0"), np.array([True, turn == 1]), np.array([turn], "u1"), np.ones(turn, "f4")]
        write_dump(home / side / "0/net/1/0" / f"{dump_name('Relu', 'act', turn)}.0.0.0.5", outputs)

    assert " - Relu.act." in parse("dc -n my/0/net/1/0 -f NCHW -cmp_path /nowhere/msaccucmp.py").stdout
    assert [parse(f"cad -m {side}").status for side in ("my", "golden")] == [0, 0]
    ours, theirs = sorted(home.glob("parse_data/batch_dump_convert/*"))
    assert parse(f"vc -m {ours} -g {theirs}").status == 1
    assert "Suspect    act" in parse("vc -m my -g golden").stdout

    np.testing.assert_array_equal(np.load(next(home.glob("parse_data/dump_convert/*.output.0.1x3x1x2.npy"))), x)
    assert len(list(ours.glob(f"act/{TIME + 1}/*.npy"))) == 4
    assert len(list(home.glob("parse_data/compare_result/*result_*.csv"))) == 1
    text = next(home.glob("parse_data/batch_compare_result/batch_compare_*.csv")).read_text("utf-8-sig")
    rows = [(row["Md5 Consistency"], row["Max Abs Error"], row["Reason"]) for row in csv.DictReader(text.splitlines())]
    assert rows == [
        ("True", "0.0", ""),
        ("False", "1.0", ""),
        ("False", "1.0", ""),
        ("False", "", "shape [1] against [2]"),
    ]
