"""Whichever parser takes a value, the result is that of the standard library."""

import json

import pytest

from msprobe.dump.read.json_stream import JsonStream

CONTENT = {
    "plain": {"a": [1, 2.5, None], "b": {"c": True}},
    "not finite": {"Max": float("nan"), "Min": -float("inf")},
    "large": [2**70, -(2**63) - 1, 1.7976931348623157e308],
    "text": ["\udc80", ',\n "key": ', "\u4e2d"],
    "": 5,
    "long": list(range(20_000)),
    "last": {"a": 1, "b": 2},
}


def read(text):
    stream = JsonStream(text)
    content = dict(stream.items())
    stream.expect_end()
    return content


@pytest.fixture(autouse=True, params=[1, 20, 8192])
def stretch(request, monkeypatch):
    monkeypatch.setattr("msprobe.dump.read.json_stream._STRETCH", request.param)


@pytest.mark.parametrize("indent", [None, 0, 1, "\t"])  # with 0, inner keys look like the next outer one
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_any_layout_gives_the_same_values(indent, line_end, ensure_ascii):
    text = json.dumps(CONTENT, indent=indent, ensure_ascii=ensure_ascii).replace("\n", line_end)

    assert repr(read(text)) == repr(CONTENT)


def test_damage_is_reported_at_its_place_in_the_file():
    with pytest.raises(ValueError, match="line 3 column 11"):
        read('{\n "a": 1,\n "b": [1, oops],\n "c": 3\n}')


def test_a_key_that_occurs_twice_is_given_twice():
    pairs = [(key, number) for number, key in enumerate("abccdefgghijklmnop")]
    text = "{" + ",".join(f'\n "{key}": {number}' for key, number in pairs) + "\n}"

    assert list(JsonStream(text).items()) == pairs


def test_the_members_of_the_next_object_are_left_alone():
    inner = {f"key{number}": number for number in range(9)}
    stream = JsonStream(json.dumps({"first": inner, "second": inner}, indent=1))

    assert [dict(stream.items()) for _ in stream.keys()] == [inner, inner]  # noqa: SIM118 (not a dict)
