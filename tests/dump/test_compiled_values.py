"""The C code that makes the values of a record, against the Python code that it is a shortcut for."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msprobe.dump.read import records

pytest.importorskip("msprobe.dump.read._values")

TENSOR = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": [2, 3], "requires_grad": True}
TENSOR |= {"Max": 1.0, "Min": -1.0, "Mean": 0.5, "Norm": 2.0}
ODD_VALUES = [None, True, 1, 3.0, float("inf"), "inf", "text", [], [2], [-1], [2**63], [2.0], [True], [1] * 65, {}]
KEYS = st.sampled_from([*TENSOR, "md5", "data_name", "source", "class_type", "tensor", "value", "", ".weight"])
LEAVES = st.one_of(
    st.just(TENSOR),
    st.builds(lambda key, value: TENSOR | {key: value}, KEYS, st.sampled_from(ODD_VALUES)),
    st.builds(lambda old, new: {new if key == old else key: value for key, value in TENSOR.items()}, KEYS, KEYS),
    st.sampled_from([*ODD_VALUES, {"type": "int", "value": 1}]),
)
NODES = st.recursive(LEAVES, lambda nodes: st.lists(nodes, max_size=3) | st.dictionaries(KEYS, nodes, max_size=3))
RECORDS = st.dictionaries(st.sampled_from(["input_args", "input", "input_kwargs", "output", "changed_buffers"]), NODES)


def read(record, is_compiled):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "IS_COMPILED", is_compiled)
        reader = records.RecordReader()
    calls = [reader.read(f"Torch.add.{number}.forward", record) for number in range(2)]
    shared = [first.content is second.content for first, second in zip(*(call.values for call in calls), strict=True)]
    return repr(calls), shared, reader.tensor_types, reader.has_checksums, reader.has_files


@given(RECORDS)
@settings(max_examples=150, deadline=None)
def test_c_and_python_make_the_same_values(record):
    assert read(record, is_compiled=True) == read(record, is_compiled=False)


@pytest.mark.parametrize("key", TENSOR)
def test_each_member_of_a_tensor_is_checked(key):
    record = {"output": [TENSOR | {key: value} for value in ODD_VALUES]}

    assert read(record, is_compiled=True) == read(record, is_compiled=False)


def test_deep_lists_are_read_up_to_the_limit():
    node = TENSOR
    for _ in range(records.MAX_NESTING):
        node = [node]

    assert read({"output": node}, is_compiled=True) == read({"output": node}, is_compiled=False)
    with pytest.raises(RecursionError):
        read({"output": [[node]]}, is_compiled=True)
