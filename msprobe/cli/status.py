"""The command's exit statuses."""

from enum import IntEnum


class ExitStatus(IntEnum):
    OK = 0  # the whole comparison ran, whatever it found: scripts written for the original expect that
    FAILED = 1  # incomplete, or the verdict reached --fail-on
    UNUSABLE = 2  # bad input or usage
    CRASHED = 3
    INTERRUPTED = 130
