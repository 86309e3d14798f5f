"""The config that `msprobe config init` writes: a task's everyday keys, with their defaults."""

import json
import re
from typing import Any

from msprobe.config.config_json.schema import Config

_FILTERS = ("scope", "list", "data_mode")
_REPLAY = ("white_list", "black_list", "error_data_path")
EVERYDAY_KEYS: dict[str, tuple[str, ...] | None] = {  # None for all
    "statistics": (*_FILTERS, "summary_mode", "tensor_list"),
    "tensor": _FILTERS,
    "overflow_check": (*_FILTERS, "overflow_nums"),
    "structure": None,
    "free_benchmark": None,
    "grad_probe": None,
    "run_ut": _REPLAY,
    "acc_check": _REPLAY,
}


def starter_config(task: str) -> dict[str, Any]:
    section = Config.model_validate({"task": task}).effective()[task]
    keys = EVERYDAY_KEYS[task]
    common: dict[str, Any] = {}
    if keys is not _REPLAY:
        # Tensors of every step would fill a disk.
        common = {"dump_path": "./dump", "rank": [], "step": [0] if task in ("tensor", "structure") else []}
        if task != "grad_probe":
            common["level"] = "mix" if task in ("statistics", "tensor", "structure") else "L1"
    return {"task": task, **common, task: {key: section[key] for key in keys or section}}


def as_json(config: dict[str, Any]) -> str:
    """Return indented JSON, with each list of plain values on one line."""
    text = json.dumps(config, indent=2, ensure_ascii=False)
    return re.sub(
        r"\[\n(?:.*[^{\[\n]\n)*? *\]", lambda match: json.dumps(json.loads(match[0]), ensure_ascii=False), text
    )
