"""A full disk gives a message and a failing status, and leaves nothing that misleads or blocks the next try."""

import os
import subprocess

import numpy as np
import pytest
from ascend_builder import dump_name, write_dump
from command import MSPROBE, compare, run, run_on_full_disk
from dump_builder import DumpBuilder
from profiles import gpu_trace, save
from small_runs import X, record_root, two_sides


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    sides = [record_root(folder / side, "rank0 rank1", "tensor") for side in ("target", "bench")]
    compare(folder, *sides).folder.rename(folder / "tables")
    (folder / "merge.yaml").write_text("api: [Torch.mul]\ncompare_index: []")
    DumpBuilder(folder / "nan").forward("Torch.log.0.forward", [X], [X * np.nan]).save()
    write_dump(folder / "device" / dump_name("Add", "add"), [np.ones(100, np.float32)])
    save(folder / "trace.json", gpu_trace([(["aten::mm"], {"gemm": 10})]))
    np.save(folder / "x.npy", np.arange(100.0))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "compare IN/target IN/bench -o out",
        "compare IN/target IN/bench -da -o out",
        "gate IN/tables --junit junit.xml",
        "merge_result -i IN/tables -config IN/merge.yaml -o out",
        "overflow_check -i IN/nan -o out",
        "config init config.json",
        "convert -d IN/device -out out",
        "profile summary IN/trace.json -o out",
        "parse pt IN/x.npy --txt x.txt",
        "demo -o out",
    ],
)
def test_a_command_says_so_and_works_once_there_is_room(inputs, tmp_path, monkeypatch, line):
    words = [word.replace("IN", str(inputs)) for word in line.split()]

    ran = run_on_full_disk(tmp_path, *words)

    assert ran.status and "Traceback" not in ran.stderr and "space" in ran.stdout + ran.stderr
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and "demo" not in path.parts]
    monkeypatch.chdir(tmp_path)
    assert run(*words).status == 0


def test_an_earlier_pass_does_not_stay_in_the_junit_file(tmp_path):
    junit, sides = tmp_path / "junit.xml", two_sides(tmp_path)
    compare(tmp_path, *sides, "--junit", junit)

    assert run_on_full_disk(tmp_path, "compare", *sides, "--junit", junit).status == 3
    assert not junit.exists()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_under_standard_output_gives_a_message():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*MSPROBE, "config", "schema"], stdout=full, stderr=subprocess.PIPE, text=True)

    assert done.returncode == 3 and "No space left" in done.stderr and "Traceback" not in done.stderr
