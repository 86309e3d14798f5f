"""Reading the parts that msprobe's monitor wrote for one rank, also while it goes on writing."""

import json
import zlib
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from msprobe.core.errors import UserError
from msprobe.core.files.names import SETUP_FILE
from msprobe.core.statistics.short_sketch import BUCKETS
from msprobe.dump.curves.model import Block, Channel, ChannelKey, Description, Graph, Steps
from msprobe.dump.curves.part_format import (
    ELEMENTS,
    MAGIC,
    NORM,
    SKETCH,
    VERSION,
    Header,
    list_parts,
)

_COPY_AGAIN = "copy the folder again as it was written"
_MAX_HEADER_BYTES = 1 << 28
_BYTES_AT_ONCE = 1 << 24


class Part(NamedTuple):
    path: Path
    header: Header
    offset: int  # of the first record
    steps: range

    def read(self, steps: range) -> NDArray[np.void]:
        dtype = self.header.record_dtype
        offset = self.offset + (steps.start - self.steps.start) * dtype.itemsize
        records = np.fromfile(self.path, dtype, len(steps), offset=offset)
        for index, step in enumerate(steps):
            if index >= len(records) or not _is_whole(records[index : index + 1]) or records["step"][index] != step:
                raise UserError(f"{self.path} is damaged at step {step}", _COPY_AGAIN)
        return records

    def read_all(self) -> Iterator[NDArray[np.void]]:
        count = max(_BYTES_AT_ONCE // self.header.record_dtype.itemsize, 1)
        return (self.read(self.steps[first : first + count]) for first in range(0, len(self.steps), count))


def open_parts(folder: Path) -> list[Part]:
    """Return the parts that count. A run that goes back to a checkpoint replaces all steps from there on."""
    parts: list[Part] = []
    for part in filter(None, map(_open_part, list_parts(folder).values())):
        while parts and parts[-1].steps.start >= part.steps.start:
            parts.pop()
        if parts and parts[-1].steps.stop > part.steps.start:
            parts[-1] = parts[-1]._replace(steps=range(parts[-1].steps.start, part.steps.start))
        parts.append(part)
    return parts


def _open_part(path: Path) -> Part | None:
    """Return None for a part without a whole step, which a process was writing or did not live to finish."""
    with path.open("rb") as file:
        first_line, text = file.readline(len(MAGIC) + 8), file.readline(_MAX_HEADER_BYTES)
        offset = file.tell()
    if not (first_line.startswith(MAGIC) or MAGIC.startswith(first_line)):
        raise UserError(f"{path} is no file of a monitored run", _COPY_AGAIN)
    if not text.endswith(b"\n"):
        return None
    if (version := first_line[len(MAGIC) :].strip().decode(errors="replace")) != str(VERSION):
        raise UserError(f"{path} has format version {version}, and this msprobe reads {VERSION}", "upgrade msprobe")
    try:
        header = Header.from_json(json.loads(text))
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        raise UserError(f"the header of {path} is damaged", _COPY_AGAIN) from None
    dtype = header.record_dtype
    if not (count := (path.stat().st_size - offset) // dtype.itemsize):
        return None
    if not _is_whole(first := np.fromfile(path, dtype, 1, offset=offset)):
        raise UserError(f"{path} is damaged at its first step", _COPY_AGAIN)
    start = int(first["step"][0])
    return Part(path, header, offset, range(start, start + count))


def _is_whole(record: NDArray[np.void]) -> bool:
    return bool(record["checksum"][0] == zlib.crc32(record.view(np.uint8)[4:].data))


class PartCurves:
    """The `Curves` of a rank's folder. Its channels and settings are those of all its parts."""

    def __init__(self, folder: Path, parts: list[Part]) -> None:
        self._parts = parts
        headers = [part.header for part in parts]
        channels, changes = _channels_and_changes(parts)
        self._columns = {key: column for column, key in enumerate(channels)}
        settings = list(dict.fromkeys(setting for header in headers for setting in header.settings))
        self._setting_columns = {setting: column for column, setting in enumerate(settings)}
        self.world_size = headers[-1].world_size
        self.description = Description(
            folder,
            np.concatenate([np.arange(part.steps.start, part.steps.stop) for part in parts]),
            list(channels.values()),
            settings,
            _read_setup(folder / SETUP_FILE),
            Graph.join(header.graph for header in headers),
            failure=_read_failure(folder, parts[-1]),
            omissions=list(dict.fromkeys(text for header in headers for text in header.omissions)),
            changes=changes,
        )

    def read(self, steps: Steps) -> Block:
        rows = np.zeros((len(steps), len(self._columns), 2 + BUCKETS), np.float32)
        settings = np.full((len(steps), len(self._setting_columns)), np.nan, np.float32)
        passes, loss_scales, is_skipped = np.zeros(len(steps)), np.ones(len(steps)), np.zeros(len(steps), bool)
        for part in self._parts:
            for at in _consecutive(steps, part.steps):
                records = part.read(range(steps[at.start], steps[at.stop - 1] + 1))
                rows[at, [self._columns[channel.key] for channel in part.header.channels]] = records["channels"]
                settings[at, [self._setting_columns[each] for each in part.header.settings]] = records["settings"]
                passes[at], loss_scales[at], is_skipped[at] = (
                    records[field] for field in ("passes", "loss_scale", "is_skipped")
                )
        elements, norms, sketches = rows[..., ELEMENTS], rows[..., NORM], rows[..., SKETCH]
        return Block(steps, elements, norms, sketches, settings, passes, loss_scales, is_skipped)


def _channels_and_changes(parts: list[Part]) -> tuple[dict[ChannelKey, Channel], list[tuple[int, Channel]]]:
    """Return each channel as it first was, and the steps from which one has another dtype, group or place."""
    first: dict[ChannelKey, Channel] = {}
    latest: dict[ChannelKey, Channel] = {}
    changes = []
    for part in parts:
        for channel in part.header.channels:
            known = first.setdefault(channel.key, channel)
            if channel.group is None:  # the shape is only that of the first tensor that a process saw
                channel = channel._replace(shape=known.shape)
            if latest.get(channel.key, channel) != channel:
                changes.append((part.steps.start, channel))
            latest[channel.key] = channel
    return first, changes


def _read_failure(folder: Path, last: Part) -> str | None:
    """Return why the run stopped in its last part, or in a later one that got no step."""
    number = next(number for number, path in list_parts(folder).items() if path == last.path)
    notes = [path for part, path in list_parts(folder, "failure").items() if part >= number]
    return read_reason(notes[-1]) if notes else None


def read_reason(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(500).decode(errors="replace").strip() or "the monitor could not write, as on a full disk"


def _consecutive(steps: Steps, among: range) -> list[slice]:
    """Return where `steps` has stretches of consecutive numbers that lie in a range."""
    first, end = np.searchsorted(steps, [among.start, among.stop]).tolist()
    cuts = [first, *(first + 1 + np.flatnonzero(np.diff(steps[first:end]) != 1)).tolist(), end]
    return [slice(start, stop) for start, stop in pairwise(cuts) if start < stop]


def _read_setup(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        setup = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        setup = None
    if not isinstance(setup, dict):
        raise UserError(f"{path} is damaged", _COPY_AGAIN)
    return setup
