"""The layout of a part: one file of a monitored run, with a header and then a record of fixed size for each step.

A process begins a new part when it starts, and whenever its header no longer describes the step.
"""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from msprobe.core.statistics.short_sketch import BUCKETS
from msprobe.dump.curves.model import Channel, ChannelKey, Graph, Quantity, Setting

VERSION = 1
MAGIC = b"msprobe steps "  # then the version, a newline, and the header as one line of JSON
ELEMENTS, NORM, SKETCH = 0, 1, slice(2, None)  # in the row of a channel
_MAX_RANKS = 1 << 20
_GRAPH_KEYS = "backward_nodes", "after_choices", "compiled_dtypes", "ahead_of_kinks"  # the fields of `Graph`
_PART_STEM = re.compile(r"part([0-9]+)")


class Header(NamedTuple):
    channels: list[Channel]
    settings: list[Setting]
    world_size: int
    graph: Graph
    omissions: list[str]

    @property
    def record_dtype(self) -> np.dtype[np.void]:
        return np.dtype(
            [
                ("checksum", "<u4"),  # the CRC-32 of the rest
                ("passes", "<u2"),
                ("is_skipped", "<u2"),
                ("step", "<i8"),
                ("loss_scale", "<f8"),
                # CRC-32s of sketches, by which a resumed run finds its step.
                *[(name, "<u4") for name in ("batch", "weights_before", "weights_after")],
                ("settings", "<f4", (len(self.settings),)),
                ("channels", "<f4", (len(self.channels), 2 + BUCKETS)),
            ]
        )

    def to_bytes(self) -> bytes:
        content = {
            "channels": [[each.key.quantity.value, *each.key[1:], *each[1:]] for each in self.channels],
            "settings": self.settings,
            "world_size": self.world_size,
            "omissions": self.omissions,
            **{key: sorted(names) for key, names in zip(_GRAPH_KEYS, self.graph, strict=True)},
        }
        return MAGIC + f"{VERSION}\n{json.dumps(content)}\n".encode()

    @classmethod
    def from_json(cls, content: Any) -> "Header":
        """Raises `ValueError`, `TypeError` or `LookupError` for anything but a header."""
        channels = [
            Channel(
                ChannelKey(Quantity(quantity), str(name), str(state)),
                str(dtype),
                str(class_name),
                tuple(map(int, shape)),
                None if group is None else int(group),
                None if start is None else int(start),
            )
            for quantity, name, state, dtype, class_name, shape, group, start in content["channels"]
        ]
        world_size = int(content["world_size"])
        if not 0 < world_size <= _MAX_RANKS or len({channel.key for channel in channels}) < len(channels):
            raise ValueError
        return cls(
            channels,
            [Setting(int(group), str(name)) for group, name in content["settings"]],
            world_size,
            Graph(*(frozenset(map(str, content.get(key) or ())) for key in _GRAPH_KEYS)),
            list(map(str, content["omissions"])),
        )


def part_path(folder: Path, number: int) -> Path:
    return folder / f"part{number:05}.steps"


def failure_path(part: Path) -> Path:
    """Return the file that says why a run stopped in this part, if it did not end well."""
    return part.with_suffix(".failure")


def list_parts(folder: Path, suffix: str = "steps") -> dict[int, Path]:
    """Return the parts in a rank's folder by their numbers, the oldest first, or their files of another suffix."""
    matches = ((_PART_STEM.fullmatch(path.stem), path) for path in folder.glob(f"part*.{suffix}"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))
