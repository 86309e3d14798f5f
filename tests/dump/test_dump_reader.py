import json
import math

import numpy as np
import pytest
from dump_builder import DumpBuilder
from small_runs import record

from msprobe.core.errors import UserError
from msprobe.dump.frames import user_frame
from msprobe.dump.model import Constant, Malformed, Mode, Phase, Role, Tensor
from msprobe.dump.names import parse_call_name
from msprobe.dump.read.dump_json import MAX_JSON_BYTES, attach_parents, attach_stacks, read_dump
from msprobe.dump.read.find_dumps import find_dumps

CALL = "Torch.add.0.forward"
FRAME = "File /home/user/model.py, line 7, in forward, \n y = x + 1"


def tensor(**fields):
    statistics = {"Max": 4.0, "Min": 3.0, "Mean": 3.5, "Norm": 5.0}
    return {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [2], **statistics, **fields}


def write(folder, data, name="dump.json", **header):
    (folder / name).write_text(json.dumps({"task": "statistics", "level": "mix", **header, "data": data}, indent=1))
    return folder / name


def values_of(folder, record, call=CALL):
    return read_dump(write(folder, {call: record})).calls[0].values


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("Functional.linear.12.backward", ("Functional.linear", 12, Phase.BACKWARD)),
        ("Primitive.matmul.MatMul.1.forward", ("Primitive.matmul.MatMul", 1, Phase.FORWARD)),
        ("Module.h.0.output.dense.Linear.forward.3", ("Module.h.0.output.dense.Linear", 3, Phase.FORWARD)),
        ("Module.forward.0.Linear.backward.1", ("Module.forward.0.Linear", 1, Phase.BACKWARD)),
        ("Module.h.0.Linear.parameters_grad", ("Module.h.0.Linear", 0, Phase.PARAMETER_GRADIENTS)),
        ("Module.h.0.Linear.parameters_grad.2", ("Module.h.0.Linear", 2, Phase.PARAMETER_GRADIENTS)),
        ("logits.1.debug", ("logits", 1, Phase.SAVED)),
    ],
)
def test_call_names_of_every_generation_are_parsed_from_the_right(name, parts):
    assert parse_call_name(name) == parts


@pytest.mark.parametrize(
    ("header", "leaf", "expected"),
    [
        ({}, tensor(Max_except_inf_nan=4.0), ("pytorch", True)),
        ({}, tensor(type="mindspore.Tensor", dtype="Float32"), ("mindspore", True)),
        ({"framework": "pytorch"}, tensor(), ("pytorch", False)),
        ({"framework": "mindtorch"}, tensor(type="mindspore.Tensor"), ("mindtorch", False)),
    ],
)
def test_framework_and_generation_are_told_from_the_dump(tmp_path, header, leaf, expected):
    dump = read_dump(write(tmp_path, {CALL: {"output": [leaf]}}, **header))

    assert (dump.framework, dump.is_original_v1) == expected


@pytest.mark.parametrize(
    ("task", "leaf", "mode"),
    [
        ("tensor", tensor(data_name="a.pt"), Mode.TENSOR),
        ("statistics", tensor(), Mode.STATISTICS),
        ("statistics", tensor(data_name="chosen_by_tensor_list.pt"), Mode.STATISTICS),
        ("statistics", tensor(md5="4e0dadec"), Mode.CHECKSUM),
        ("statistics", {"type": "torch.Tensor", "dtype": "torch.int8", "shape": [2], "md5": 513}, Mode.CHECKSUM),
        ("overflow_check", tensor(data_name="a.pt"), Mode.TENSOR),
    ],
)
def test_the_mode_follows_from_the_task_and_the_tensors(tmp_path, task, leaf, mode):
    assert read_dump(write(tmp_path, {CALL: {"output": [leaf]}}, task=task)).mode is mode


def test_rows_are_named_by_their_path_and_ordered_as_in_the_original(tmp_path):
    call = "Module.fc.Linear.forward.0"
    values = values_of(
        tmp_path,
        {
            "input_args": [[tensor(), None], [], {}],
            "input_kwargs": {"dim": {"type": "int", "value": 1}, "mask": tensor(data_name=f"{call}.kwargs.mask.pt")},
            "output": [{"logits": tensor()}],
            "parameters": {"weight": tensor()},
            "is_recompute": False,
        },
        call,
    )

    assert [(value.name.removeprefix(call), value.role) for value in values] == [
        (".input.0.0", Role.INPUT),
        (".input.0.1", Role.INPUT),
        (".input.dim", Role.INPUT),
        (".kwargs.mask", Role.INPUT),
        (".parameters.weight", Role.PARAMETER),
        (".output.0.logits", Role.OUTPUT),
    ]


@pytest.mark.parametrize("call", ["Module.fc.Linear.parameters_grad", "Module.fc.Linear.parameters_grad.0"])
def test_a_parameter_gradient_has_no_index(tmp_path, call):
    assert [value.name for value in values_of(tmp_path, {"weight": [tensor()]}, call)] == [f"{call}.weight"]


def test_values_saved_by_hand_have_no_section(tmp_path):
    data = {"logits.0.debug": tensor(), "batch.0.debug": {"pair": [tensor()]}}
    dump = read_dump(write(tmp_path, data, "debug.json", level="debug"))

    assert [value.name for call in dump.calls for value in call.values] == ["logits.0.debug", "batch.0.debug.pair.0"]


@pytest.mark.parametrize(
    ("leaf", "content"),
    [
        ({"type": "slice", "value": [0, 1, None]}, Constant("slice", (0, 1, None))),
        ({"type": "torch.memory_format", "format": "preserve"}, Constant("torch.memory_format", "preserve")),
        (
            {"type": "torch.ProcessGroup", "group_ranks": [0, 1], "group_id": "7"},
            Constant("torch.ProcessGroup", (0, 1)),
        ),
        ({"class_type": "torch.distributed.P2POp", "tensor": tensor()}, Tensor("torch.float32", (2,), 4, 3, 3.5, 5)),
        (tensor(type="DTensor", placements=[{"Shard": {"dim": 0}}]), Tensor("torch.float32", (2,), 4, 3, 3.5, 5)),
        (tensor(dtype="torch.int64", Max=4, Min=3, Mean=None, Norm=None), Tensor("torch.int64", (2,), 4, 3)),
        (tensor(Max=math.inf, Min="-inf"), Tensor("torch.float32", (2,), math.inf, -math.inf, 3.5, 5)),
    ],
)
def test_each_kind_of_leaf_is_one_value(tmp_path, leaf, content):
    assert [value.content for value in values_of(tmp_path, {"input_args": [leaf]})] == [content]


@pytest.mark.parametrize(
    "fields",
    [{"shape": 2}, {"shape": [-1]}, {"shape": [1] * 65}, {"dtype": 3}, {"Max": "n/a"}, {"Max": [1]}, {"Min": 10**400}],
)
def test_a_malformed_tensor_affects_only_its_own_value(tmp_path, fields):
    values = values_of(tmp_path, {"output": [tensor(**fields), tensor()]})

    assert [type(value.content) for value in values] == [Malformed, Tensor]


def test_a_dump_cut_at_any_byte_gives_its_whole_calls_or_a_refusal(tmp_path):
    path = record(tmp_path)
    text, whole = path.read_bytes(), read_dump(path).calls
    counts = set()
    for size in range(0, len(text), 3):
        path.write_bytes(text[:size])
        try:
            dump = read_dump(path)
        except UserError:
            continue
        counts.add(len(dump.calls))
        assert "cut off" in dump.damage
        assert dump.calls == whole[: len(dump.calls)]

    assert counts == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"[1, 2]", "is not a dump"),
        (b"\x80\x02PK\x00", "is not a dump"),
        (b'{"npu_path": "a"}', 'no "data" key'),
        (b'{"data": {"a": {}, "a": {}}}', "records a twice"),
        (b'{"data": {"a": {"output": ' + b"[" * 500 + b"]" * 500 + b"}}}", "nests values more than 450 deep"),
        (b'{"data": {"a": ' + b"[" * 1_000_000, "nests values more than 450 deep"),
    ],
    ids=range(7),
)
def test_what_is_no_dump_is_refused_by_name(tmp_path, content, cause):
    (tmp_path / "dump.json").write_bytes(content)

    with pytest.raises(UserError, match=rf"dump\.json .*{cause}"):
        read_dump(tmp_path / "dump.json")


def test_the_deepest_nesting_that_the_original_writes_is_read(tmp_path):
    (tmp_path / "dump.json").write_text('{"data": {"a": {"output": ' + "[" * 400 + "null" + "]" * 400 + "}}}")

    assert read_dump(tmp_path / "dump.json").calls[0].values[0].slot == "output" + ".0" * 400


def test_a_file_past_the_size_limit_is_refused_unread(tmp_path):
    with (tmp_path / "dump.json").open("wb") as sparse:
        sparse.truncate(MAX_JSON_BYTES + 1)

    with pytest.raises(UserError, match="the limit for this kind of file"):
        read_dump(tmp_path / "dump.json")


@pytest.mark.parametrize("stacks", [{CALL: [FRAME]}, {"0": [["Torch.other.0.forward", CALL], [FRAME]]}])
def test_both_shapes_of_stack_json_are_read(tmp_path, stacks):
    dump = read_dump(write(tmp_path, {CALL: {}}))
    (tmp_path / "stack.json").write_text(json.dumps(stacks))
    attach_stacks(dump)

    assert dump.calls[0].stack == (FRAME,)


@pytest.mark.parametrize("parent", ["Module.fc.Linear.forward.0", ["Module.fc.Linear.forward.0", 3]])
def test_parents_are_read_with_or_without_a_micro_step(tmp_path, parent):
    dump = read_dump(write(tmp_path, {CALL: {}}))
    (tmp_path / "construct.json").write_text(json.dumps({CALL: parent, "megatron_micro_step_number": 4}))
    attach_parents(dump)

    assert dump.calls[0].parent == "Module.fc.Linear.forward.0"


@pytest.mark.parametrize("content", ["", '{"0": [[', "[]"])
def test_a_damaged_stack_json_costs_only_a_note(tmp_path, content):
    dump = read_dump(DumpBuilder(tmp_path).forward(CALL, [], [np.ones(2)]).save())
    (tmp_path / "stack.json").write_text(content)
    attach_stacks(dump)

    assert dump.damage is None
    assert ["stack.json" in note for note in dump.notes] == [True]


@pytest.mark.parametrize("own", ["/home/user/model.py", "/home/user/msprobe/model.py", r"C:\work\model.py"])
def test_the_source_line_is_the_innermost_of_the_users_own_code(own):
    stack = [
        "File /env/site-packages/msprobe/pytorch/hook.py, line 1, in hook, \n ...",
        "File C:\\env\\Lib\\site-packages\\torch\\nn\\linear.py, line 2, in forward, \n return F.linear(x)",
        f"File {own}, line 7, in forward, \n y = self.fc(x)",
        "File /home/user/train.py, line 9, in main, \n model(x)",
    ]

    assert str(user_frame(stack)) == f"{own}:7: y = self.fc(x)"


def test_the_files_of_grad_probe_are_refused_with_the_command_for_them(tmp_path):
    (tmp_path / "rank0").mkdir()
    (tmp_path / "rank0/grad_summary_0.csv").write_text("param_name\n")

    with pytest.raises(UserError, match="holds the files of grad_probe"):
        find_dumps(tmp_path)
