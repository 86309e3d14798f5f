"""The YAML file that tells `merge_result` which rows and metrics to put side by side."""

from pathlib import Path
from typing import NamedTuple

from msprobe.config.spelling import require_known_keys
from msprobe.config.yaml_file import load_yaml
from msprobe.core.errors import UserError

_KEYS = ("api", "compare_index")


class MergeChoice(NamedTuple):
    path: Path
    apis: list[str]  # pieces of row names
    metrics: list[str]  # empty for all


def load_merge_choice(path: Path) -> MergeChoice:
    content = load_yaml(path, as_text=True)
    if not isinstance(content, dict) or not content.get("api"):
        raise UserError(f'{path} lists nothing under "api"', remedy="write, for example, api: [Distributed.all_reduce]")
    require_known_keys(content, _KEYS, str(path))
    return MergeChoice(path, *(_names(content.get(key), f'{path}: "{key}"') for key in _KEYS))


def _names(given: object, where: str) -> list[str]:
    items = [item for item in (given if isinstance(given, list) else [given]) if item]
    if not all(isinstance(item, str) for item in items):
        raise UserError(f"{where} is not a list of names", remedy='put each name on a line that starts with "- "')
    return list(map(str, items))
