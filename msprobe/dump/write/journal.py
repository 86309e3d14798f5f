"""Writing one rank's step as it happens.

`dump.json` grows by a line for each call and gets its closing brackets last. So whatever kills the process leaves a
file that was cut off, which readers take for an incomplete dump.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from msprobe.core.files.output import replacing
from msprobe.dump.model import FORMAT_VERSION

_quoted = json.encoder.encode_basestring_ascii


def _make_encoder() -> Callable[[object], str]:
    """Return a compact `json.dumps` that reuses its encoder, since building one for each value is slow."""
    encoder = json.JSONEncoder(check_circular=False, separators=(",", ":"))
    try:
        chunks = json.encoder.c_make_encoder(None, encoder.default, _quoted, None, ":", ",", False, False, True)  # type: ignore[attr-defined]
    except (AttributeError, TypeError):  # it is not a public function
        return encoder.encode
    return lambda value: "".join(chunks(value, 0))


_encode = _make_encoder()


class Encoded(str):
    """A part of a record that is JSON already."""

    __slots__ = ()


def encode_ahead(value: object) -> Encoded:
    return Encoded(_encode(value))


def with_text(leaf: Encoded | dict[str, Any], key: str, text: str) -> Encoded | dict[str, Any]:
    """Add a string to a JSON object. A dictionary is changed in place, since its statistics may arrive later."""
    if isinstance(leaf, dict):
        leaf[key] = text
        return leaf
    return Encoded(f'{leaf[:-1]},"{key}":{_quoted(text)}}}')


def _to_json(node: Any) -> str:
    kind = type(node)
    if kind is Encoded:
        return node  # type: ignore[no-any-return]
    if kind is list:
        return f"[{','.join([item if type(item) is Encoded else _to_json(item) for item in node])}]"
    if kind is dict and type(node.get("type")) is not str:
        return f"{{{','.join([f'{_quoted(key)}:{_to_json(value)}' for key, value in node.items()])}}}" if node else "{}"
    return "null" if node is None else _encode(node)


def claim_folder(root: Path, place: Path, first_run: int) -> tuple[Path, int]:
    """Create `root/place`, or `root/runN/place` if an earlier recording has taken that. Returns it and its N."""
    for run in itertools.count(first_run):
        folder = (root if run == 1 else root / f"run{run}") / place
        folder.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder, run


class Journal:
    """Writes a `dump.json` call by call, and the files beside it. Any method may raise `OSError`."""

    def __init__(self, path: Path, header: Mapping[str, object], writes_stack_and_construct: bool) -> None:
        self._path, self._writes_stack_and_construct = path, writes_stack_and_construct
        self._file = path.open("xb", buffering=0)
        self._end = 0  # of the last whole record
        self._is_sealed = False
        self._separator = ""
        self._stacks: dict[tuple[str, ...], list[str]] = {}
        self._parents: dict[str, str | None] = {}
        self.module_spans: list[dict[str, Any]] = []
        fields = {**header, "format_version": FORMAT_VERSION}
        self._append("{\n" + "".join(f"{_encode(k)}: {_encode(v)},\n" for k, v in fields.items()) + '"data": {')

    def add(self, name: str, record: Any) -> None:
        self._append(f"{self._separator}\n{_quoted(name)}: {_to_json(record)}")
        self._separator = ","

    def set_parent(self, name: str, parent: str | None) -> None:
        self._parents[name] = parent

    def set_stack(self, name: str, stack: tuple[str, ...]) -> None:
        self._stacks.setdefault(stack, []).append(name)

    def seal(self, incomplete: str | None, omitted: Sequence[str], last: Mapping[str, Any] | None = None) -> None:
        """Write the closing brackets and the other files, so that the dump is valid. More calls may still follow.

        The records in `last` go with the brackets, and so `unseal` removes them too.
        """
        self.unseal()
        if self._writes_stack_and_construct:
            stacks = {str(index): [names, stack] for index, (stack, names) in enumerate(self._stacks.items())}
            self._replace("stack.json", stacks)
            self._replace("construct.json", self._parents)
        remarks = {"incomplete": incomplete, "omitted": omitted, "module_spans": self.module_spans}
        self._is_sealed = True
        if last:
            self._write(self._separator + ",".join(f"\n{_quoted(name)}: {_to_json(last[name])}" for name in last))
        self._write("\n}" + "".join(f',\n"{key}": {_encode(text)}' for key, text in remarks.items() if text) + "\n}\n")

    def write_layout(self, content: dict[str, Any]) -> None:
        with replacing(self._path.with_name("layout.json")) as file:
            lines = (f"\n{_quoted(key)}: {_to_json(value)}" for key, value in content.items())
            file.write(("{" + ",".join(lines) + "\n}\n").encode())

    def unseal(self) -> None:
        """Remove the closing brackets that `seal` wrote, so that more calls can be appended."""
        self._file.truncate(self._end)
        self._file.seek(self._end)
        self._is_sealed = False

    def close(self) -> None:
        self._file.close()

    def _append(self, text: str) -> None:
        if self._is_sealed:
            self.unseal()
        self._write(text)
        self._end += len(text)  # the encoder writes ASCII

    def _write(self, text: str) -> None:
        rest = text.encode()
        while rest:
            rest = rest[self._file.write(rest) :]

    def _replace(self, name: str, content: Mapping[str, object]) -> None:
        lines = (f"\n{_encode(key)}: {_encode(value)}" for key, value in content.items())
        with replacing(self._path.with_name(name)) as file:
            file.write(("{" + ",".join(lines) + "\n}\n").encode())
