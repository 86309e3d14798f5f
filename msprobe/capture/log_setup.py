"""Where the recorder's messages go in a script that has not set up logging."""

import logging
import os

# mindstudio-probe's variable and numbers.
_LEVELS = {"0": logging.DEBUG, "1": logging.INFO, "2": logging.WARNING, "3": logging.ERROR, "4": logging.CRITICAL}


def show_messages() -> None:
    log = logging.getLogger("msprobe")
    log.setLevel(_LEVELS.get(os.environ.get("MSPROBE_LOG_LEVEL", "").strip(), log.level or logging.INFO))
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("msprobe: %(message)s"))
        handler.addFilter(lambda _: not logging.root.handlers)  # or a later `basicConfig` would show each twice
        log.addHandler(handler)
