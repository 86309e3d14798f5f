"""YAML files as people save them, and those that must be refused."""

from pathlib import Path

import pytest

from msprobe.config.yaml_file import load_yaml
from msprobe.core.errors import UserError

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


def load(folder: Path, content: str | bytes, as_text: bool = False) -> object:
    path = folder / "file.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_yaml(path, as_text=as_text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path: Path, encoding: str, newline: str) -> None:
    assert load(tmp_path, f"# 层{newline}层: b{newline}c: 1e-3".encode(encoding)) == {"层": "b", "c": 0.001}


def test_names_can_be_kept_as_typed(tmp_path: Path) -> None:
    assert load(tmp_path, "1.10: no\n007:\n", as_text=True) == {"1.10": "no", "007": None}


def test_a_merged_key_may_be_overridden(tmp_path: Path) -> None:
    content = load(tmp_path, "a: &a {x: 1}\nb: &b {<<: *a, x: 2}\nc: {<<: *b}\n")

    assert content == {"a": {"x": 1}, "b": {"x": 2}, "c": {"x": 2}}


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("a: 1\nb: 2\na: 3\n", 'line 3: the key "a" is given twice, first on line 1'),
        ("a:\n\tb: 1\n", "line 2"),
        ("a: 1\nb: !!python/object/apply:os.getcwd []\n", "line 2: could not determine a constructor"),
        ("a: 1\nb: 2026-13-45\n", "line 2: cannot read '2026-13-45'"),
        ("a: 1\nb: \0\n", "line 2: it holds a control character"),
        ("a: 1\n# 层\n".encode("gbk"), "line 2: it is not UTF-8"),
        ("[" * 100_000, "line 1: .*nest"),
        (BOMB, "aliases stand for"),
        ("&a [*a]", "aliases stand for"),
    ],
    ids=["repeat", "tab", "code", "date", "control", "gbk", "deep", "bomb", "circle"],
)
def test_refusals_name_the_file_and_line(tmp_path: Path, content: str | bytes, complaint: str) -> None:
    with pytest.raises(UserError, match=rf"file\.yaml, .*{complaint}"):
        load(tmp_path, content)
