"""Switches recording on when the process imports PyTorch. Python runs this file as it starts.

Every Python process of the command runs it, also one of another version or without msprobe. It therefore imports
nothing of msprobe until it must, and repeats two names from `msprobe.launcher.messages`.
"""

import contextlib
import importlib.util
import json
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_VARIABLE = "MSPROBE_RECORD"


class _TorchFinder:
    """Lets the other finders find `torch`, and adds a step to its loading."""

    is_searching = False

    def find_spec(self, name: str, *_: object) -> "Any":
        if name != "torch" or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is None or spec.loader is None:
            return spec
        load = spec.loader.exec_module

        def load_and_record(module: object) -> None:
            del spec.loader.exec_module
            load(module)
            sys.meta_path.remove(self)
            _switch_on()

        spec.loader.exec_module = load_and_record
        return spec


def _switch_on() -> None:
    try:
        from msprobe.launcher.process import record_this_process

        record_this_process()
    except Exception as error:
        _note("UNUSABLE_PYTHON", f"{sys.executable}: {error!r}")


def _note(name: str, detail: str = "") -> None:
    folder = json.loads(os.environ[_VARIABLE])["notes"]
    with contextlib.suppress(OSError), open(os.path.join(folder, name), "w", errors="replace") as file:
        file.write(detail)


def _run_hidden_sitecustomize() -> None:
    """Take this folder off the path, and run the `sitecustomize` that Python would have run without it."""
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    own = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, own)  # the import that is running this file expects an entry


if __name__ == "sitecustomize":
    if _VARIABLE in os.environ:
        _note("NO_TORCH")
        if "torch" in sys.modules:  # a .pth file has imported it
            _switch_on()
        else:
            sys.meta_path.insert(0, _TorchFinder())
    _run_hidden_sitecustomize()
