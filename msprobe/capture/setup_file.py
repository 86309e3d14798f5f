"""The `setup.json` beside a dump. It is a file of its own because an optimizer may be seen only after stop()."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msprobe.capture.environment import describe_process
from msprobe.core.files.names import SETUP_FILE
from msprobe.core.files.output import replacing


class SetupFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / SETUP_FILE
        self._content = describe_process()
        self._is_written = False

    def add(self, parts: Mapping[str, list[Any]]) -> None:
        """Add descriptions of models or optimizers. One that is there already is not repeated."""
        for key, descriptions in parts.items():
            known = self._content.setdefault(key, [])
            for description in descriptions:
                if description not in known:
                    known.append(description)
                    self._is_written = False

    def write(self) -> None:
        """Write the file, if anything was added since the last time. May raise `OSError`."""
        if not self._is_written:
            with replacing(self._path) as file:
                file.write(f"{json.dumps(self._content, indent=1)}\n".encode())
            self._is_written = True
