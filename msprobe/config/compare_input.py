"""The `input.json` of `msprobe compare -i`. Checked by hand: importing pydantic takes as long as a small comparison."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from msprobe.config.json_file import load_json
from msprobe.config.spelling import require_known_keys
from msprobe.core.errors import UserError
from msprobe.core.files.reading import user_path

# Each key's spellings: mindstudio-probe's Python functions take the second.
_TARGET = ("npu_path", "npu_json_path")
_BENCH = ("bench_path", "bench_json_path")
_STACK = ("stack_path", "stack_json_path")
KEYS = (*_TARGET, *_BENCH, *_STACK, "is_print_compare_log", "rank_id", "step_id", "common", "map_dict")
_EXAMPLE = '{"npu_path": "target/step0", "bench_path": "bench/step0"}'


@dataclass(frozen=True, slots=True)
class CompareInput:
    target: Path
    bench: Path
    stack: Path | None
    log_rows: bool
    ranks: list[int] | None
    steps: list[int] | None
    common: bool = False  # loose files pair without the last two `_` fields of their names
    map_dict: Mapping[str, str] | None = None


def load_compare_input(path: Path) -> CompareInput:
    return parse_compare_input(load_json(path, _EXAMPLE), str(path))


def parse_compare_input(content: object, source: str) -> CompareInput:
    """Check the content of an `input.json`. `source` names the file or argument in messages."""
    if not isinstance(content, Mapping):
        raise UserError(f"{source} does not hold a JSON object", remedy=f"write {_EXAMPLE}")
    if "data" in content:
        raise UserError(f"{source} is a dump, not an input.json", remedy="msprobe compare TARGET BENCH")
    require_known_keys(content, KEYS, source)

    def wrong(key: str, expected: str) -> UserError:
        return UserError(f'{source}: "{key}" is {content[key]!r:.80}', remedy=f"make it {expected}")

    def optional_path(keys: tuple[str, ...]) -> Path | None:
        given = [key for key in keys if content.get(key) not in (None, "")]
        if not given:
            return None
        key = given[0]
        if content[key] != content[given[-1]]:
            raise UserError(f'{source} gives both "{key}" and "{given[-1]}"', remedy="remove one of them")
        if not isinstance(content[key], str | os.PathLike):
            raise wrong(key, "a path in quotes")
        return user_path(os.fspath(content[key]).strip())

    def required_path(keys: tuple[str, ...]) -> Path:
        if path := optional_path(keys):
            return path
        raise UserError(f'{source} gives no "{keys[0]}"', remedy=f"write {_EXAMPLE}")

    def numbers(key: str) -> list[int] | None:
        value = content.get(key)
        if value is None or (isinstance(value, list) and all(type(item) is int and item >= 0 for item in value)):
            return value
        raise wrong(key, "a list of whole numbers, such as [0, 1], or [] for all")

    def flag(key: str) -> bool:
        if not isinstance(content.get(key), bool | None):
            raise wrong(key, "true or false, without quotes")
        return bool(content.get(key))

    if not isinstance(content.get("map_dict"), Mapping | None):
        raise wrong("map_dict", 'an object of names, such as {"dense_out": "linear_out"}')
    return CompareInput(
        required_path(_TARGET),
        required_path(_BENCH),
        optional_path(_STACK),
        flag("is_print_compare_log"),
        numbers("rank_id"),
        numbers("step_id"),
        flag("common"),
        content.get("map_dict"),
    )
