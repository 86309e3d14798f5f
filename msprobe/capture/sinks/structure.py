"""The task `structure`: which calls run, where in the code and inside which module, without their values."""

from msprobe.capture.sinks.base import Sink


class StructureSink(Sink):
    records_values = False

    @staticmethod
    def choose_level(configured: str) -> str:
        return "L0" if configured == "L0" else "mix"
