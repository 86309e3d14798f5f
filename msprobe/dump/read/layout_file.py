"""`layout.json`: what a rank recorded of its place in a parallel job, and of the calls of its model."""

import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from msprobe.core.errors import UserError
from msprobe.core.files.reading import read_bytes

_VERSION = 1
_MAX_BYTES = 1 << 30


class RecordedPass(NamedTuple):
    """One call of a model. The records of `data` from the index `first` up to `end` were made during it."""

    name: str
    model: str  # the prefix of its modules' paths
    first: int
    end: int
    record: dict[str, Any]  # like a module's forward record


@dataclass(slots=True)
class RankLayout:
    """The facts of one rank. A dump without the file has the defaults."""

    world_size: int | None = None
    groups: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the ranks of each named group that it is in
    layers: dict[str, int] = field(default_factory=dict)  # the global number of a layer, by its path
    stages: dict[str, int] = field(default_factory=dict)  # the pipeline stage of each model, by its prefix
    parameter_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    partition_axes: dict[str, int] = field(default_factory=dict)  # of the parameters that Megatron marks as split
    passes: list[RecordedPass] = field(default_factory=list)
    loss_scale: float = 1.0  # a `GradScaler`'s factor on the gradients of the backward pass


def read_layout(dump: Path) -> RankLayout:
    """Read the `layout.json` beside a dump file."""
    path = dump.with_name("layout.json")
    if not os.path.exists(path):
        return RankLayout()
    try:
        content = json.loads(read_bytes(path, _MAX_BYTES))
        if content["version"] != _VERSION:
            cause = f"{path} has version {content['version']!r:.40}, and this msprobe reads version {_VERSION}"
            raise UserError(cause, remedy="upgrade msprobe")
        return _parse(content)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        raise UserError(f"{path} is cut off or damaged", remedy="copy it again, or record again") from None


def _parse(content: dict[str, Any]) -> RankLayout:
    parameters = content.get("parameters", {})
    return RankLayout(
        int(size) if (size := content.get("world_size")) else None,
        {str(group["name"]): tuple(map(int, group["ranks"])) for group in content.get("groups", ()) if group["name"]},
        {path: int(number) for path, number in content.get("layers", {}).items()},
        {model: int(stage) for model, stage in content.get("stages", {}).items()},
        {name: tuple(map(int, marks["shape"])) for name, marks in parameters.items()},
        {name: int(marks["partition_dim"]) for name, marks in parameters.items() if "partition_dim" in marks},
        [
            RecordedPass(
                str(each["name"]), str(each["model"]), int(each["first"]), int(each["end"]), {**each["record"]}
            )
            for each in content.get("passes", ())
        ],
        scale if 0 < (scale := float(content.get("loss_scale", 1))) < math.inf else 1.0,
    )
