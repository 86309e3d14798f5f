"""Numbering the steps of this rank, and writing them into its folder."""

import logging
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import nn
from torch.optim import Optimizer

from msprobe.dump.curves.model import Graph, Quantity, Setting
from msprobe.dump.curves.part_format import SKETCH, Header
from msprobe.dump.curves.resume import Beginning, find_first_step
from msprobe.dump.curves.write_parts import PartWriter
from msprobe.pytorch.monitoring.step_summaries import StepSummaries, StepSummary
from msprobe.pytorch.record.process_rank import rank_of_process, size_of_job
from msprobe.pytorch.record.setup import describe_setup

log = logging.getLogger("msprobe")


class StepWriter:
    """Made at the first update, by when the process group exists and a checkpoint has been loaded."""

    def __init__(
        self, folder: Path, models: Sequence[nn.Module], optimizers: Sequence[Optimizer], first_step: int | None
    ) -> None:
        self.next_step, self.has_begun = first_step, False
        self._earlier_updates = 0 if first_step is not None else _count_updates(optimizers)
        self._setup, self._world_size = describe_setup(models, optimizers), size_of_job()
        self._parts = PartWriter(folder, rank_of_process() or 0)
        self._header: Header | None = None
        self._settings: dict[Setting, None] = {}

    def write(self, summaries: StepSummaries, is_skipped: bool, loss_scale: float) -> None:
        step = summaries.take(loss_scale)
        weights, batch = (
            _checksum(row[SKETCH] for key, row in step.rows.items() if key.quantity is quantity)
            for quantity in (Quantity.WEIGHT, Quantity.BATCH)
        )
        if self.next_step is None:
            self.next_step = find_first_step(self._parts.folder, Beginning(weights, batch, self._earlier_updates))
        if not self.has_begun:
            self._parts.begin_at(self.next_step, self._setup, self._world_size)
            self.has_begun = True
            log.info("monitoring from step %d into %s", self.next_step, self._parts.folder)
        header = self._header_for(summaries, step)
        record = np.zeros(1, header.record_dtype)
        absent = np.zeros(record["channels"].shape[-1])
        with np.errstate(over="ignore"):
            record["channels"] = [step.rows.get(channel.key, absent) for channel in header.channels]
            record["settings"] = [step.settings.get(setting, np.nan) for setting in header.settings]
        record["step"], record["passes"] = self.next_step, min(step.passes, 0xFFFF)
        record["is_skipped"], record["loss_scale"] = is_skipped, loss_scale
        record["batch"], record["weights_before"] = batch, weights
        record["weights_after"] = _checksum(step.weights_after)
        self._parts.append(record)
        self.next_step += 1

    def close(self, failure: str | None) -> None:
        self._parts.close(failure)

    def _header_for(self, summaries: StepSummaries, step: StepSummary) -> Header:
        """Return the header of the current part, or begin another if the step has anything that it does not list."""
        self._settings |= dict.fromkeys(step.settings)
        channels, graph = list(summaries.channels.values()), summaries.graph.facts or Graph()
        header = Header(channels, list(self._settings), self._world_size, graph, list(summaries.omissions))
        if header != self._header:
            self._parts.begin_part(header)
            self._header = header
        return header


def _checksum(sketches: Iterable[NDArray[np.float64]]) -> int:
    return zlib.crc32(b"".join(sketch.tobytes() for sketch in sketches))


def _count_updates(optimizers: Sequence[Optimizer]) -> int:
    """Return how many updates the optimizers' state has seen. Fused optimizers of Apex count them in their groups."""
    holders = [each for optimizer in optimizers for each in (*optimizer.state.values(), *optimizer.param_groups)]
    return max((int(holder.get("step") or 0) for holder in holders if isinstance(holder, dict)), default=0)
