"""Scalar curves as a TensorBoard event file."""

import time
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from msprobe.core.errors import UserError
from msprobe.core.files.output import writing_into


def write_scalar_events(folder: Path, points: Iterable[tuple[str, int, float]]) -> None:
    """Add an event file with these points to `folder`. Each point is a curve's tag, a step and a value."""
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.event_file_writer import EventFileWriter
    except ImportError:
        raise UserError("TensorBoard is not installed", remedy="pip install tensorboard") from None

    with writing_into(folder):
        # Absolute, because TensorBoard takes a relative path such as `s3://x` for a remote file system.
        writer, now = EventFileWriter(str(folder.absolute()), max_queue_size=1000), time.time()
        try:
            for step, own in groupby(points, itemgetter(1)):
                summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, _, value in own])
                writer.add_event(Event(wall_time=now, step=step, summary=summary))
        finally:
            writer.close()
