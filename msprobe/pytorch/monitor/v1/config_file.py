"""A `TrainerMon`'s config file, which under `DYNAMIC_MONITOR` starts and stops the monitor. It is never written."""

import logging
from pathlib import Path

from msprobe.config.monitors.schema import TrainerMonConfig
from msprobe.config.monitors.validation import load_monitor_config
from msprobe.core.errors import UserError
from msprobe.core.text import printable

log = logging.getLogger("msprobe")


class ConfigFile:
    def __init__(self, path: Path, is_dynamic: bool) -> None:
        self._path, self._is_dynamic = path, is_dynamic
        self.config = load_monitor_config(path, TrainerMonConfig)
        self.is_on = not is_dynamic
        self._seen: tuple[int, int] | None = None  # the file's time and size

    def reload_if_changed(self) -> bool:
        """In dynamic mode, read the file again if it was saved since the last look, and say whether it was read."""
        if not self._is_dynamic:
            return False
        try:
            status = self._path.stat()
        except OSError:  # an editor is replacing it
            return False
        if self._seen == (seen := (status.st_mtime_ns, status.st_size)):
            return False
        self._seen = seen
        try:
            config = load_monitor_config(self._path, TrainerMonConfig)
        except UserError as error:
            log.error("the monitor keeps its settings: %s", printable(f"{error.cause}; {error.remedy}"))
            return False
        self.config, self.is_on = config.model_copy(update={"start_step": 0}), config.dynamic_on
        return True
