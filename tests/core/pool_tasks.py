"""What the pool's tests run in its workers."""

import os
import signal
import threading
import time
from pathlib import Path

from msprobe.core.errors import TensorFileError


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def act(action, argument=None):
    match action:
        case "echo":
            os.write(1, b"a stray line\n")
            return argument
        case "pid":
            return os.getpid()
        case "raise":
            raise ValueError(argument)
        case "refuse":
            raise TensorFileError(argument)
        case "unpicklable":
            return threading.Lock()
        case "unloadable":
            return Unloadable()
        case "die":
            os.kill(os.getpid(), signal.SIGKILL)
        case "die once":
            if not Path(argument).exists():
                Path(argument).touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return "alive"
        case "exit":
            raise SystemExit(argument)
        case "stick":
            if argument:
                Path(argument, str(os.getpid())).touch()
            time.sleep(600)
    return None
