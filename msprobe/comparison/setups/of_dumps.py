"""The set-up of a dump: what its header says, and the `setup.json` beside it."""

import os
from pathlib import Path
from typing import Any

from msprobe.comparison.setups.differences import find_differences
from msprobe.config.setups.model import Section, Setup, flatten
from msprobe.config.setups.recorded import load_description, setup_of
from msprobe.core.credentials import mask_settings
from msprobe.core.errors import UserError
from msprobe.core.files.names import SETUP_FILE
from msprobe.dump.model import Dump


def differing_settings(target: Dump, bench: Dump, notes: list[str]) -> list[str]:
    """Describe each difference that can matter. An unreadable `setup.json` adds a sentence to `notes`."""
    setups = [_setup_or_note(dump, notes) for dump in (target, bench)]
    if target.config and bench.config:
        for setup, config in zip(setups, shared_keys(target.config, bench.config), strict=True):
            setup[Section.RECORDER] = flatten(config)
    return [str(each) for each in find_differences(*setups) if each.can_matter]


def setup_beside(dump_file: Path, environment: object) -> Setup:
    """Return the set-up of a dump with this `environment` in its header. mindstudio-probe's dumps have none."""
    path = dump_file.with_name(SETUP_FILE)
    description = load_description(path) if os.path.exists(path) else {}
    return setup_of(description | mask_settings({"environment": environment}))


def shared_keys(target: dict[str, Any], bench: dict[str, Any]) -> list[dict[str, Any]]:
    """Return msprobe's settings without the keys that only one side has, as another task has another section."""
    return [{key: side[key] for key in target if key in bench} for side in (target, bench)]


def _setup_or_note(dump: Dump, notes: list[str]) -> Setup:
    if dump.is_original:
        return {}
    try:
        return setup_beside(dump.first_rank_file or dump.path, dump.environment)
    except UserError as error:
        notes.append(f"{error.cause}, so the command line, the model's config and the optimizer were not compared")
        return setup_of({"environment": dump.environment})
