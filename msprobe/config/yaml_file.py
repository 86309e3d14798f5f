"""The one place that reads YAML: plain data only, of bounded size. Import it only once a YAML file is given."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from msprobe.core.credentials import MASK, mask_text
from msprobe.core.errors import UserError
from msprobe.core.files.reading import read_bytes
from msprobe.core.text import printable

if TYPE_CHECKING or not yaml.__with_libyaml__:
    from yaml import SafeLoader
else:
    from yaml import CSafeLoader as SafeLoader

MAX_YAML_BYTES = 64 << 20  # a data mapping of 300,000 rows
_MAX_DEPTH = 32  # libyaml's composer recurses in C, where running out of stack is a crash
_MAX_ALIASED_VALUES = 1_000_000
_MERGE = "tag:yaml.org,2002:merge"
_FIX_SYNTAX = "indent with spaces, put a space after each colon, and quote text that starts with * or holds ': '"


class _Loader(SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError):  # the 13th month, `!!bool maybe`
            raise yaml.MarkedYAMLError(
                problem=f"cannot read {node.value!r:.60}", problem_mark=node.start_mark
            ) from None

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # A mapping that is merged into another comes here twice, the second time with the keys that it overrides.
        if not hasattr(node, "is_checked"):
            vars(node)["is_checked"] = True
            _refuse_repeated_keys(node)
        super().flatten_mapping(node)


class _TextLoader(_Loader):
    """Resolves no plain scalar but the empty one."""


class _ForeignLoader(_Loader):
    """Reads the tags of other programs, such as `!ref` and `!!python/object`, as the plain data below them."""

    def construct_tagged(self, node: yaml.Node) -> Any:
        if isinstance(node, yaml.MappingNode):
            return {"tag": node.tag, **self.construct_mapping(node, deep=True)}
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        return f"{node.tag} {node.value}"


_ForeignLoader.add_constructor(None, _ForeignLoader.construct_tagged)  # for any other tag
_TextLoader.yaml_implicit_resolvers = {}
_TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("^$"), [""])
_TextLoader.add_implicit_resolver(_MERGE, re.compile("^<<$"), ["<"])
# YAML 1.1 takes 1e-3 for text, since it has no decimal point.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+$"), list("-+.0123456789")
)


class _RepeatedKey(yaml.MarkedYAMLError):
    pass


def load_yaml(path: Path, *, as_text: bool = False) -> object:
    """Read a YAML file; None if it is empty. With `as_text`, scalars stay strings: `1.10` and `no` may be names."""
    return _load(path, _TextLoader if as_text else _Loader)


def load_foreign_yaml(path: Path) -> object:
    """Read a YAML file that was written for another program, whose tags msprobe does not know."""
    return _load(path, _ForeignLoader)


def _load(path: Path, loader: type[_Loader]) -> object:
    text = _decode(path, read_bytes(path, MAX_YAML_BYTES))
    try:
        _refuse_oversized(path, text)
        return yaml.load(text, loader)
    except yaml.MarkedYAMLError as error:
        where = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = printable(_describe_problem(error, text))[:300]
        remedy = "remove one of them" if isinstance(error, _RepeatedKey) else _FIX_SYNTAX
        raise UserError(f"{path}{where}: {problem}", remedy) from None
    except yaml.YAMLError:  # the only unmarked kind is the reader's
        line = text.count("\n", 0, next((i for i, c in enumerate(text) if not (c.isprintable() or c.isspace())), 0))
        raise UserError(f"{path}, line {line + 1}: it holds a control character", "save it as UTF-8 text") from None


def _describe_problem(error: yaml.MarkedYAMLError, text: str) -> str:
    """Return the parser's message, without the text that it quotes if that may be a part of a credential."""
    problem = ", ".join(filter(None, (error.context, error.problem)))
    end = error.problem_mark.line + 1 if error.problem_mark else 0
    lines = "\n".join(text.splitlines()[max(end - 2, 0) : end])  # a value may stand below its key
    is_safe = isinstance(error, _RepeatedKey) or mask_text(lines) == lines
    return mask_text(problem) if is_safe else re.sub(r"""['"].*""", MASK, problem)


def _decode(path: Path, raw: bytes) -> str:
    try:
        return raw.decode(json.detect_encoding(raw))  # by its byte order mark: PowerShell writes UTF-16
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: it is not UTF-8 text", remedy="save it as UTF-8") from None


def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
    first_lines: dict[tuple[str, str], int] = {}
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE:
            if first := first_lines.get((key.tag, key.value)):
                problem = f'the key "{key.value:.150}" is given twice, first on line {first}'
                raise _RepeatedKey(problem=problem, problem_mark=key.start_mark)
            first_lines[key.tag, key.value] = key.start_mark.line + 1


def _refuse_oversized(path: Path, text: str) -> None:
    """Raise if the text nests too deep or its aliases expand too far: nine lines can stand for a billion values."""
    sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    count = aliased = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            is_circular = any(anchor == event.anchor for anchor, _ in open_collections)
            size = _MAX_ALIASED_VALUES + 1 if is_circular else sizes.get(event.anchor, 1)
            count, aliased = count + size, aliased + size
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            sizes[anchor] = count - start
        count += 1
        if len(open_collections) > _MAX_DEPTH or aliased > _MAX_ALIASED_VALUES:
            where = f"{path}, line {event.start_mark.line + 1}"  # type: ignore[union-attr]  # parsed events have marks
            if aliased > _MAX_ALIASED_VALUES:
                raise UserError(f"{where}: its aliases stand for over a million values", remedy="use fewer aliases")
            raise UserError(
                f"{where}: it nests more than {_MAX_DEPTH} deep", remedy="check that this is the right file"
            )
