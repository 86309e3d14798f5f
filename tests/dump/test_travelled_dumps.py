"""Dumps arrive from other machines: moved, converted, and sometimes wrong."""

import codecs
import json
import os

import pytest
from small_runs import CULPRIT, record, two_sides

import msprobe

OUTPUT = f"{CULPRIT}.output.0"


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content, indent=1))


def test_a_moved_dump_is_read_where_it_lies(tmp_path):
    target, bench = two_sides(tmp_path, "tensor", factor=20)
    edit(target / "dump.json", lambda dump: dump.update(dump_data_dir=str(bench / "dump_tensor_data")))
    moved = target.rename(tmp_path / "精度 run+1")

    comparison = msprobe.compare(moved, bench)

    assert (comparison.findings[0].call, comparison.incomplete) == (CULPRIT, [])


def test_a_dump_written_on_windows_is_read(tmp_path):
    target, bench = two_sides(tmp_path, "tensor", factor=20)
    edit(target / "dump.json", lambda dump: dump.update(dump_data_dir=r"D:\dump\step0\rank\dump_tensor_data"))
    for path in target.glob("*.json"):
        text = path.read_text().replace("/home/user/", r"D:\\work\\").replace("\n", "\r\n")
        path.write_bytes(codecs.BOM_UTF8 + text.encode())

    comparison = msprobe.compare(target, bench)

    assert (comparison.findings[0].source, comparison.incomplete) == (r"D:\work\model.py:7: z = y * 2.0", [])


@pytest.mark.parametrize(
    "name",
    [
        "../../bench/dump_tensor_data/{file}",
        "..\\..\\bench\\dump_tensor_data\\{file}",
        "{bench}/dump_tensor_data/{file}",
        "{file}\0",
        "..",
    ],
)
def test_a_data_name_cannot_lead_out_of_its_folder(tmp_path, name):
    target, bench = two_sides(tmp_path, "tensor")
    data_name = name.format(bench=bench, file=f"{OUTPUT}.npy")
    edit(target / "dump.json", lambda dump: dump["data"][CULPRIT]["output"][0].update(data_name=data_name))

    comparison = msprobe.compare(target, bench)

    assert (comparison.verdict, comparison.coverage.unreadable, comparison.coverage.compared) == ("error", 1, 6)
    assert "not a plain file name" in comparison.incomplete[0]


def test_a_link_cannot_show_the_other_sides_tensor(tmp_path):
    target, bench = two_sides(tmp_path, "tensor")
    file = target / "dump_tensor_data" / f"{OUTPUT}.npy"
    file.unlink()
    file.symlink_to(bench / "dump_tensor_data" / file.name)

    assert "leads out of its folder" in msprobe.compare(target, bench).incomplete[0]


def test_the_tensor_folder_may_be_a_link_to_another_disk(tmp_path):
    target, bench = two_sides(tmp_path, "tensor")
    (target / "dump_tensor_data").symlink_to((target / "dump_tensor_data").rename(tmp_path / "disk"))

    assert msprobe.compare(target, bench).verdict == "pass"


def test_a_pipe_in_place_of_a_dump_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "dump.json")

    with pytest.raises(msprobe.UserError, match="Not a regular file"):
        msprobe.compare(tmp_path / "dump.json", record(tmp_path / "bench"))


@pytest.mark.parametrize("mode", ["statistics", "md5"])
def test_dumps_of_two_modes_compare_their_statistics_and_say_so(tmp_path, mode):
    comparison = msprobe.compare(record(tmp_path / "target", "tensor", factor=20), record(tmp_path / "bench", mode))

    assert comparison.findings[0].call == CULPRIT
    assert "only their statistics were compared" in repr(comparison)


def test_shapes_rewritten_as_floats_are_named_as_the_cause(tmp_path):
    target, bench = two_sides(tmp_path)
    path = target / "dump.json"
    path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float)))

    assert msprobe.compare(target, bench).incomplete[0].endswith("is malformed: its shape is not a list of sizes")
