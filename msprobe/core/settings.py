"""Comparing two trees of settings: two configs, or what two dumps say of their runs."""

import json
from collections.abc import Mapping

_MAX_DEPTH = 4


def compare_settings(target: Mapping[str, object], bench: Mapping[str, object]) -> list[str]:
    """Return a sentence for each setting that differs."""
    flat_target, flat_bench = _flatten(target, "", 0), _flatten(bench, "", 0)
    sides = ((key, flat_target.get(key, "not set"), flat_bench.get(key, "not set")) for key in flat_target | flat_bench)
    return [f"{key} is {a:.200} against {b:.200}" for key, a, b in sides if a != b]


def _flatten(settings: Mapping[str, object], prefix: str, depth: int) -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and depth < _MAX_DEPTH:
            flat |= _flatten(value, f"{prefix}{key}.", depth + 1)
        elif value is not None:
            flat[f"{prefix}{key}"] = json.dumps(value, ensure_ascii=False)
    return flat
