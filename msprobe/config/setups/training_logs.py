"""Finding the settings that verl, slime and Megatron print at the start of their logs."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from msprobe.config.setups.plain_data import plain_data
from msprobe.config.setups.text_lines import read_lines
from msprobe.core.credentials import mask_settings
from msprobe.core.errors import UserError

_VERL_START = "{'actor_rollout_ref':"
_MEGATRON_START, _MEGATRON_END = re.compile(r"(?<!-)-{3,} arguments -{3}"), re.compile(r"--- end of arguments ---")
_MEGATRON_LINE = re.compile(r"\s*(\w+) (?:\.+|(?<=\w{48} )) ?(.*)")  # a name of 48 letters leaves no room for dots
_NOISE = re.compile(r"\x1b\[[0-9;]*m| ?\[repeated \d+x across cluster\].*")  # Ray's colours and counts
_PROCESS = re.compile(r"\([\w.:]{0,100} ?pid=\d+[^()]*\) ?|\[(?:rank|default)\d+\]:")
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_MAX_LINES = 50_000  # of one config
_WHOLE_LOG = "give the whole log of the run's first process"


def read_verl_log(path: Path) -> dict[str, Any] | None:
    """Return the last config that verl printed, or None if there is none."""
    config, lines = None, _clean_lines(path)
    for line in lines:
        if (start := line.find(_VERL_START)) >= 0:
            config = _literal(_until_balanced(line[start:], _following(line[:start], lines)))
            if not isinstance(config, dict):
                raise UserError(f"{path}: verl's config is cut off, or mixed with other output", _WHOLE_LOG)
    return config and mask_settings(config)


def read_megatron_log(path: Path) -> dict[str, Any] | None:
    """Return the first list of arguments that Megatron or slime printed, or None if there is none."""
    lines = _clean_lines(path)
    banner = next(filter(None, map(_MEGATRON_START.search, lines)), None)
    if banner is None:
        return None
    arguments: dict[str, Any] = {}
    for line in _following(banner.string[: banner.start()], lines):
        if _MEGATRON_END.search(line):
            return mask_settings(arguments)
        if named := _MEGATRON_LINE.fullmatch(line):
            arguments[named[1]] = _literal(named[2].strip())
    raise UserError(f"{path}: the list of arguments is cut off", _WHOLE_LOG)


def _clean_lines(path: Path) -> Iterator[str]:
    return (_NOISE.sub("", line) if "[" in line else line for line in read_lines(path))


def _following(prefix: str, lines: Iterable[str]) -> Iterator[str]:
    """Yield the lines of the process that wrote `prefix`, without their own prefixes."""
    process = _PROCESS.search(prefix)
    # A time stamp differs from line to line only in its digits. A logger writes one only on a message's first line.
    stamp = re.compile(re.sub(r"\d+", r"\\d+", re.escape(prefix[process.end() if process else 0 :].rstrip())))
    for line in lines:
        if process is None or process[0].rstrip() in line:
            own = line.partition(process[0].rstrip())[2].removeprefix(" ") if process else line
            yield own[found.end() :] if (found := stamp.match(own)) else own


def _until_balanced(first: str, following: Iterator[str]) -> str:
    """Join the lines of a dictionary that `pprint` wrote. Lines that are not indented are other output."""
    lines, depth, line = [], 0, first
    for _ in range(_MAX_LINES):
        if line is first or line.startswith(" "):
            lines.append(line)
            bare = re.sub(_STRING, "", line)
            depth += bare.count("{") - bare.count("}")
        if depth <= 0 or (line := next(following, "\0")) == "\0":
            break
    return "\n".join(lines)


def _literal(text: str) -> Any:
    """Return the value that Python printed as `text`, or else the text. Nothing is run."""
    quoted = re.sub(rf"({_STRING})|<[^<>\n]*>", lambda found: found[1] or repr(_without_address(found[0])), text)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they would quote the text
            node = ast.parse(quoted, mode="eval").body
        is_collection = isinstance(node, ast.Dict | ast.List | ast.Tuple) and text[0] in "{[("
        return plain_data(_value_of(node) if is_collection else ast.literal_eval(node))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return _without_address(text)


def _value_of(node: ast.expr) -> Any:
    """Return a literal's value. What is no literal, such as `inf` or `torch.bfloat16`, stays text."""
    if isinstance(node, ast.Dict):
        return {str(key and _value_of(key)): _value_of(item) for key, item in zip(node.keys, node.values, strict=True)}
    if isinstance(node, ast.List | ast.Tuple):
        return [_value_of(item) for item in node.elts]
    try:
        return ast.literal_eval(node)
    except ValueError:
        return ast.unparse(node)


def _without_address(text: str) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", text)
