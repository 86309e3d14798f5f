"""The task `tensor`: each call's statistics, and a file for each of its tensors."""

from msprobe.capture.sinks.base import Sink
from msprobe.capture.step import PendingRecord, Step


class TensorSink(Sink):
    saves_tensors = keeps_layout = True

    def begin_call(self, step: Step, record: PendingRecord) -> bool:
        record.keep = step.save_tensor
        return True
