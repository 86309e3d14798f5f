"""What a recording says of its run: the things, beside the model and its data, that change results."""

import contextlib
import os
import platform
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from msprobe.config.setups.fixed_lists import PACKAGES, VARIABLES
from msprobe.config.setups.model import SETUP_VERSION
from msprobe.core.credentials import mask_command, mask_text

SATURATES = "npu.saturates"  # present if an overflow gives the largest finite value, and no infinity
_MAX_WORDS, _MAX_WORD_LENGTH = 2000, 10_000  # a shell can expand a pattern to a whole data set


def describe_environment(questions: Mapping[str, Callable[[], object]]) -> dict[str, Any]:
    """Return the answers to the framework's `questions`, the libraries' versions and some environment variables."""
    answers: dict[str, Any] = {}
    for name, question in questions.items():
        # Not in this build (older PyTorch asserts as much), or set through another interface.
        with contextlib.suppress(AttributeError, AssertionError, RuntimeError):
            answers[name] = question()
    answers["python"] = platform.python_version()
    answers |= {name: str(getattr(sys.modules[name], "__version__", "")) for name in PACKAGES if name in sys.modules}
    return answers | cann_version() | listed_variables()


def describe_process() -> dict[str, Any]:
    """Return the part of a `setup.json` that needs no framework."""
    command = [word[:_MAX_WORD_LENGTH] for word in mask_command([str(word) for word in sys.argv[:_MAX_WORDS]])]
    return {"version": SETUP_VERSION, "command": command}


def listed_variables() -> dict[str, str]:
    return {name: mask_text(os.environ[name]) for name in VARIABLES if name in os.environ}


def cann_version() -> dict[str, str]:
    """Return the version of the CANN toolkit whose `set_env.sh` was run, under the key `cann`, or nothing."""
    home = os.environ.get("ASCEND_HOME_PATH")
    with contextlib.suppress(OSError):
        for path in Path(home).glob("*-linux/ascend_toolkit_install.info") if home else ():
            if version := re.search(r"^version=(\S+)", path.read_text(errors="replace"), re.MULTILINE):
                return {"cann": version[1]}
    return {}
