import csv
import json
import struct

import pytest
from command import run
from profiles import profile, save, totals

import msprobe

TASKS = "Default/net/Cast-op1 32 7 2\nGradients/net/Add-op2 1 30000 2\nclean_0 1 8 2\n"
GRAPH = (
    'op_name:Default/net/Cast-op1 op_type:Cast input_id:0 input_format:NCHW input_data_type:40 input_shape:"2,3" '
    'output_id:0 output_format:NCHW output_data_type:31 output_shape:"" later_key:x\n'
    "op_name:Gradients/net/Add-op2 op_type:Add\nop_name:Default/Reshape-op3 op_type:Reshape\n"
)
TABLE = (
    "task_id,stream_id,block_dim,full_op_name,op_name,op_type,subgraph,op_info\r\n"
    '7,2,32,Default/net/Cast-op1,Cast-op1,Cast,Default,"{""input_0"": {""format"": ""NCHW"", ""data_type"": '
    '""NUMBER_TYPE_FLOAT32"", ""shape"": ""2,3""}, ""output_0"": {""format"": ""NCHW"", ""data_type"": '
    '""NUMBER_TYPE_INT32"", ""shape"": """"}}"\r\n'
    "30000,2,1,Gradients/net/Add-op2,Add-op2,Add,Gradients,{}\r\n"
    ",,,Default/Reshape-op3,Reshape-op3,Reshape,Default,{}\r\n"
    "8,2,1,clean_0,,,,\r\n"
)


@pytest.fixture
def job(tmp_path):
    (tmp_path / "JOB_A-1").mkdir()
    return tmp_path / "JOB_A-1"


def write(folder, tasks=TASKS, graph=GRAPH, name="Framework.host.vm.{}.0", size=10_000):
    for kind, text in (("task_desc_info", tasks), ("graph_desc_info", graph), ("point", "1 Default/net/Cast-op1\n")):
        for number, start in enumerate(range(0, len(text), size)):
            save(folder / f"{name.format(kind)}.slice_{number}", text[start : start + size])


def parse(job, *flags):
    ran = run("profile", "framework", job, "-o", job.parent / "out", *flags)
    return ran, {path.name: path.read_bytes().decode() for path in job.parent.glob("out/*")}


@pytest.mark.parametrize(
    ("folder", "options"),
    [
        (".", {}),
        ("data", {"name": "Framework.vm_{}.0"}),
        ("../container/0/data", {"name": "Framework.host.vm.{}.0.JOB_A-1"}),
        (".", {"size": 7}),
        (".", {"tasks": "\ufeff\n" + TASKS.replace("\n", " \r\n\r\n"), "graph": GRAPH.rstrip()}),
    ],
    ids=["job", "data, with underscores", "container", "lines cut by many slices", "blank lines and spaces"],
)
def test_the_table_is_the_same_wherever_and_however_the_files_lie(job, folder, options):
    write(job / folder, **options)
    write(job.parent / "container/0/data", "other 1 1 1\n", name="Framework.host.vm.{}.0.JOB_B")
    for suffix in ("done", "zip"):
        save(job / f"Framework.host.vm.point.0.slice_0.{suffix}", b"PK\0")

    ran, files = parse(job)

    assert (ran.status, files) == (0, {"framework_raw_0.csv": TABLE})


def test_each_device_has_its_table_and_can_be_chosen(job):
    write(job, name="Framework.host.vm.{}.12")
    write(job, "only 1 1 1\n", "", name="Framework.host.vm.{}.1")

    assert parse(job, "--device", 12)[1] == {"framework_raw_12.csv": TABLE}
    assert sorted(parse(job)[1]) == ["framework_raw_1.csv", "framework_raw_12.csv"]
    assert "choose among 1, 12" in parse(job, "--device", 2)[0].stderr
    assert msprobe.read_framework(job, 1).task_map == {"1_1": "only"}


def test_the_ge_back_end_has_codes_and_fused_names(job):
    name = "Default/a/Conv2D-op1Default/b/ReLU-op2"
    graph = f'op_name:{name} op_type:Conv2D input_id:0 input_format:25 input_data_type:5 input_shape:"1"\n'
    write(job, f"model {name} 2 3 4\nmodel {name} 1 5 4\n", graph, name="Framework.host.{}.0")

    rows = list(csv.DictReader(parse(job)[1]["framework_raw_0.csv"].splitlines()))

    assert [(row["task_id"], row["op_name"]) for row in rows] == [
        ("3", "Conv2D-op1+ReLU-op2"),
        ("5", "Conv2D-op1+ReLU-op2"),
    ]
    assert json.loads(rows[0]["op_info"])["input_0"] == {
        "format": "FORMAT_C1HWNCOC0",
        "data_type": "UNKNOWN",
        "shape": "1",
    }


def test_the_later_type_codes_are_recognised_or_chosen(job):
    write(job, graph=GRAPH.replace(":40", ":43").replace(":31", ":34"))

    assert parse(job)[1]["framework_raw_0.csv"] == TABLE
    assert "NUMBER_TYPE_UINT8" in parse(job, "--type-codes", "early")[1]["framework_raw_0.csv"]


def test_bad_lines_and_lost_slices_are_named_and_the_rest_is_written(job):
    write(job, TASKS + "half a\n")
    save(job / "Framework.host.vm.point.0.slice_2", "2 clean_0\n")

    ran, files = parse(job)

    assert (ran.status, files["framework_raw_0.csv"]) == (1, TABLE)
    assert "task_desc_info.0.slice_0, line 4" in ran.stdout and "the slice before" in ran.stdout


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("Framework.hash_dic.0.slice_0", b"x", "binary Framework files"),
        ("Framework.host.vm.point.0.slice_1", b"\x01\0\0\0", "binary Framework files"),
        ("Framework.host.point.0.slice_1", b"", "both the vm and the ge"),
    ],
)
def test_other_generations_are_refused_by_name(job, name, content, message):
    write(job)
    save(job / name, content)

    ran, files = parse(job)

    assert (ran.status, files) == (2, {}) and message in ran.stderr


def test_python_gets_the_maps_and_the_name_test(job):
    write(job)

    framework = msprobe.read_framework(job)

    assert framework.task_map == {"2_7": "Default/net/Cast-op1", "30000": "Gradients/net/Add-op2", "2_8": "clean_0"}
    assert framework.points == {1: "Default/net/Cast-op1"}
    assert framework.has_operator("Default/net") and not framework.has_operator("Default/net", is_prefix=False)
    assert not framework.has_operator("Default/Reshape")  # it has no task
    with pytest.raises(msprobe.UserError):
        framework.has_operator("")


def test_times_come_from_the_schedulers_log_also_where_streams_interleave(job):
    write(job)
    marks = [
        (0, 7, 0),
        (0, 30000, 50),
        (1, 7, 100),
        (2, 7, 110),
        (1, 30000, 650),
        (0, 7, 1000),
        (1, 7, 1300),
        (1, 9, 1400),
    ]
    log = b"".join(struct.pack("<B5xHQI44x", kind | 16, task, cycles, 2) for kind, task, cycles in marks)
    save(job / "data/hwts.log.data.45.dev.profiler_default_tag.0.slice_0", log[:100])
    save(job / "data/hwts.log.data.45.dev.profiler_default_tag.0.slice_1", log[100:])

    files = parse(job)[1]

    assert files["aicore_intermediate_0_type.csv"].split()[1:] == ["Cast,0.002,1,25.00", "Add,0.006,1,75.00"]
    assert files["output_op_compute_time_0.txt"].endswith("Gradients/net/Add-op2 0.006  2\ntotal op  0.008 0\n")
    assert files["output_format_data_hwts_0.txt"].splitlines()[4].split()[3:] == ["1", "0", "0", "2_7", "100", "2"]
    assert totals(profile("summary", job)[1]) == {"Add": (1, 6), "Cast": (2, 4)}
