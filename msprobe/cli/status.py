"""The command's exit statuses."""

import sys
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum

from msprobe.core.errors import MsprobeError, UserError
from msprobe.core.text import printable


class ExitStatus(IntEnum):
    OK = 0
    FAILED = 1  # incomplete, or the verdict reached --fail-on
    UNUSABLE = 2  # bad input or usage
    CRASHED = 3
    INTERRUPTED = 130


def run_guarded(command: Callable[[], int]) -> int:
    """Run a command and return its status. If it raises, print the error and return the status for that."""
    try:
        return command()
    except MsprobeError as error:
        from msprobe.cli.console import echo_error

        with suppress(OSError):
            echo_error(error)
        return ExitStatus.UNUSABLE if isinstance(error, UserError) else ExitStatus.CRASHED
    except OSError as error:  # a full disk or a failing one, also under standard output
        with suppress(OSError):
            print(f"msprobe: {printable(str(error))}\n  try: check the disk's free space and health", file=sys.stderr)
        return ExitStatus.CRASHED
    except KeyboardInterrupt:
        print("msprobe: interrupted", file=sys.stderr)
        return ExitStatus.INTERRUPTED
    except Exception:  # Python's own status for this is 1, which here means that the runs differ
        import traceback

        print(f"{traceback.format_exc()}msprobe: this is a bug in msprobe; please report it", file=sys.stderr)
        return ExitStatus.CRASHED
