"""The task `statistics`: each call's statistics, and the tensors of the calls that `tensor_list` names."""

from msprobe.capture.sinks.base import Sink
from msprobe.capture.step import PendingRecord, Rank, Step


class StatisticsSink(Sink):
    keeps_layout = True

    @property
    def saves_tensors(self) -> bool:  # type: ignore[override]
        return bool(self.config.statistics.tensor_list)

    def begin_step(self, number: int, rank: Rank, environment: object) -> None:
        self._has_matched = dict.fromkeys(self.config.statistics.tensor_list, False)

    def begin_call(self, step: Step, record: PendingRecord) -> bool:
        for piece in self._has_matched:
            if piece in record.name:
                record.keep, self._has_matched[piece] = step.save_tensor, True
        return True

    def unused_settings(self) -> list[str]:
        unused = [piece for piece, has_matched in self._has_matched.items() if not has_matched]
        return [f'"{piece}" in "tensor_list" is in no recorded call\'s name' for piece in unused]
