"""The quick part. `fuzz.py` and `inject.py` make the long runs."""

import gzip
import importlib.util
import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from command import MSPROBE
from small_runs import record_root

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits")
BOMB = 1 << 28


def capped(folder, line):
    """In a process that has too little memory to unpack a bomb."""
    command = ["sh", "-c", 'ulimit -d 250000; exec "$@"', "sh", *MSPROBE, *line.split()]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=60)
    assert "Traceback" not in done.stderr and "MemoryError" not in done.stdout + done.stderr, done.stdout + done.stderr
    return done


def add_bomb(archive, name, head=b"", filling=b"\0"):
    with archive.open(name, "w") as member:
        member.write(head)
        for _ in range(BOMB >> 20):
            member.write(filling * (1 << 20))


@pytest.mark.slow
def test_a_few_damaged_files_for_each_parser():
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("fuzz.py"), "40", "--quick"], capture_output=True, text=True
    )

    assert done.returncode == 0 and done.stdout.count("40 inputs, 0 faults") > 10, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("compare target bench -o out", 0),
        ("compare loose loose -o out", 0),
        ("compare self bench -o out", 2),
        ("compare target bench -o self", 2),
        ("overflow_check -i target -o out", 0),
        ("convert -d loose -out out", 2),
        ("profile summary target", 2),
        ("gate target", 2),
        ("grad_compare self target", 2),
    ],
)
def test_loops_of_links_end(tmp_path, line, status):
    (tmp_path / "loose").mkdir()
    np.save(tmp_path / "loose/x.npy", np.ones(3))
    for side in ("target", "bench"):
        record_root(tmp_path / side, "step0/rank0", "tensor")
    for folder in (".", "loose", "target", "target/step0", "target/step0/rank0"):
        for name, aim in (("self", "self"), ("here", "."), ("again", ".")):
            (tmp_path / folder / name).symlink_to(aim)

    assert capped(tmp_path, line).returncode == status


@pytest.mark.slow
def test_an_archive_that_unpacks_to_more_than_the_memory_is_streamed_or_refused(tmp_path):
    np.lib.format.write_array_header_1_0(
        head := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": (BOMB,)}
    )
    for name, member, lead in (("a.npz", "x.npy", head.getvalue()), ("a.pt", "a/data.pkl", b"\x80\x02")):
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            add_bomb(archive, member, lead)
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(b'[{"name": "') + gzip.compress(b"x" * (1 << 20)) * (BOMB >> 20))

    lines = ("compare a.npz a.npz", "compare a.pt a.pt", "profile summary a.json.gz")
    assert [capped(tmp_path, line).returncode for line in lines] == [0, 2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("part", ["xl/sharedStrings.xml", "xl/worksheets/sheet1.xml", "xl/styles.xml"])
def test_a_workbook_that_is_a_bomb_is_refused(tmp_path, part):
    capped(tmp_path, f"compare {record_root(tmp_path / 'dump', 'step0/rank0')} dump -o out")
    (table,) = tmp_path.glob("out/*.xlsx")
    with zipfile.ZipFile(table) as sound, zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in set(sound.namelist()) - {part}:
            archive.writestr(name, sound.read(name))
        add_bomb(archive, part, b"<a>", b"x")

    done = capped(tmp_path, "gate a.xlsx")

    assert done.returncode == 2 and "unpack" in done.stderr


def test_a_folder_that_may_not_be_written_is_named(tmp_path):
    record_root(tmp_path / "dump", "step0/rank0", "tensor")
    (tmp_path / "out").mkdir(0o555)
    without_privilege = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []

    for line in ("compare dump dump -o out", "compare dump dump -o out/new --resume"):
        done = subprocess.run(
            [*without_privilege, *MSPROBE, *line.split()], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 2 and "cannot write into out" in done.stderr and not os.listdir(tmp_path / "out")
