"""The task `overflow_check`: only the calls where NaN or infinity begins, with their tensors."""

import logging
from collections.abc import Mapping
from typing import Any

from msprobe.capture.environment import SATURATES
from msprobe.capture.sinks.base import Sink
from msprobe.capture.step import PendingRecord, Rank, Step
from msprobe.config.config_json.schema import Config
from msprobe.diagnosis.nonfinite.while_recording import OriginFinder

log = logging.getLogger("msprobe")


class _HeldTensors:
    """A `KeepTensor` that holds one call's tensors until it is known whether to save them."""

    def __init__(self, origins_before: int) -> None:
        self.origins_before = origins_before
        self.tensors: list[tuple[Any, ...]] = []

    def __call__(self, *tensor: Any) -> None:
        self.tensors.append(tensor)


class OverflowCheckSink(Sink):
    needs_inputs_and_outputs = keeps_few_calls = saves_tensors = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._finder = OriginFinder()
        self._has_checked = False

    def is_done(self) -> bool:
        return 0 < self.config.overflow_check.overflow_nums <= self._finder.origin_count

    def begin_step(self, number: int, rank: Rank, environment: object) -> None:
        self._finder.begin_step()
        self._has_checked = True
        saturates = isinstance(environment, Mapping) and SATURATES in environment
        if saturates and not self._finder.saturates:
            log.warning(
                "this device saturates instead of giving infinities, so a result that reaches its dtype's largest "
                "value counts as an overflow. One that stays inside a kernel cannot be seen"
            )
        self._finder.saturates = saturates

    def begin_call(self, step: Step, record: PendingRecord) -> bool:
        record.keep = _HeldTensors(self._finder.origin_count)
        return not self.is_done()

    def end_call(self, step: Step, record: PendingRecord) -> bool:
        call, held = record.call, record.keep
        assert isinstance(held, _HeldTensors)
        step.describer.fetch()
        if self.is_done():
            return False
        if not self._finder.add_call(call.operator, call.number, record.phase, record.data, held.origins_before):
            return False
        for tensor in held.tensors:
            step.save_tensor(*tensor)
        ending = '; that is "overflow_nums", so the recording ends' if self.is_done() else ""
        log.warning("NaN or an infinity appears in %s, recorded in %s%s", record.name, step.folder, ending)
        return True

    def finish(self, rank: Rank | None, incomplete: str | None) -> None:
        if self._has_checked and not self._finder.origin_count:
            log.info("no recorded call produced NaN or an infinity")
