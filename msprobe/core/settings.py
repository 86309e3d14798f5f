"""Comparing two trees of settings: two configs, or what two dumps say of their runs."""

import json
from collections.abc import Mapping
from typing import NamedTuple

_MAX_DEPTH = 4


class SettingDifference(NamedTuple):
    key: str
    target: str
    bench: str

    def __str__(self) -> str:
        return f"{self.key} is {self.target} against {self.bench}"


def compare_settings(target: Mapping[str, object], bench: Mapping[str, object]) -> list[SettingDifference]:
    ours, theirs = _flat(target, "", 0), _flat(bench, "", 0)
    sides = ((key, ours.get(key, "not set"), theirs.get(key, "not set")) for key in ours | theirs)
    return [SettingDifference(key, f"{a:.200}", f"{b:.200}") for key, a, b in sides if a != b]


def _flat(settings: Mapping[str, object], prefix: str, depth: int) -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and depth < _MAX_DEPTH:
            flat |= _flat(value, f"{prefix}{key}.", depth + 1)
        elif value is not None:
            flat[f"{prefix}{key}"] = json.dumps(value, ensure_ascii=False)
    return flat
