"""Call names and file names."""

import os
import re
import sys

from msprobe.core.errors import TensorFileError
from msprobe.dump.model import Phase

_PHASES = {phase.value: phase for phase in Phase}
_WRAPPERS = frozenset({"module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"})


def parse_call_name(name: str) -> tuple[str, int, Phase]:
    """Split a call's name into operator, number and phase, from the right: a module's path may hold any word."""
    rest, _, last = name.rpartition(".")
    operator, _, before_last = rest.rpartition(".")
    if last in _PHASES:
        if last != "parameters_grad" and _is_number(before_last):
            return sys.intern(operator), int(before_last), _PHASES[last]
        return rest, 0, _PHASES[last]
    if before_last in _PHASES and _is_number(last):
        return sys.intern(operator), int(last), _PHASES[before_last]
    return name, 0, Phase.FORWARD


def without_wrappers(path: str) -> str:
    """Return a module's or parameter's path as it is without DDP, FSDP and their like around the model."""
    return ".".join(name for name in path.split(".") if name not in _WRAPPERS)


def is_plain_file_name(name: str) -> bool:
    return not ("/" in name or "\\" in name or "\0" in name or name in ("", ".", "..") or os.path.splitdrive(name)[0])


def tensor_path(folder: str, name: str) -> str:
    """Return the file that a `data_name` means. It must lie in `folder`, or one side could read the other's file."""
    remedy = "record the dump again"
    if not is_plain_file_name(name) or re.search("[\ud800-\udc7f\udd00-\udfff]", name):  # no file has such a name
        raise TensorFileError("its data_name is not a plain file name", remedy)
    path = os.path.join(folder, name)
    if os.path.islink(path) and os.path.dirname(os.path.realpath(path)) != os.path.realpath(folder):
        raise TensorFileError("it is a link that leads out of its folder", remedy)
    return path


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 19
