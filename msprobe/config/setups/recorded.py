"""The set-up that a recording keeps in `setup.json`, and the `environment` of a dump's header."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msprobe.config.json_file import load_json
from msprobe.config.setups.command_line import parse_arguments
from msprobe.config.setups.fixed_lists import VARIABLES, VERSIONED
from msprobe.config.setups.model import SETUP_VERSION, Section, Settings, Setup, flatten
from msprobe.core.credentials import mask_settings
from msprobe.core.errors import UserError

_MAX_DEPTH = 32


def load_description(path: Path) -> dict[str, Any]:
    """Read a `setup.json`."""
    return checked_description(load_json(path, "it again, by recording again"), str(path))


def checked_description(content: object, name: str) -> dict[str, Any]:
    if not isinstance(content, dict) or "version" not in content or _is_deeper(content, _MAX_DEPTH):
        raise UserError(f"{name} does not describe a run's set-up", remedy="copy it again, or record again")
    if content["version"] != SETUP_VERSION:
        cause = f"{name} has version {content['version']!r:.40}, and this msprobe reads version {SETUP_VERSION}"
        raise UserError(cause, remedy="upgrade msprobe")
    return mask_settings(content)  # an earlier version may have known fewer kinds of credential


def setup_of(description: Mapping[str, Any]) -> Setup:
    """Sort what `describe_setup` returned into sections."""
    setup: Setup = {}
    for section, key in ((Section.OPTIMIZER, "optimizer"), (Section.MODEL, "model")):
        if isinstance(parts := description.get(f"{key}s"), list) and parts:
            setup[section] = flatten({f"{key}{place or ''}": part for place, part in enumerate(parts)})
    if isinstance(command := description.get("command"), list):
        setup[Section.ARGUMENTS] = parse_arguments([str(word) for word in command[1:]])
    if isinstance(environment := description.get("environment"), dict) and environment:
        setup |= {section: {} for section in (Section.SWITCHES, Section.VARIABLES, Section.PACKAGES)}
        for name, value in flatten(environment).items():
            _section_for(name, setup)[name] = value
    return setup


def _section_for(name: str, setup: Setup) -> Settings:
    if name in VERSIONED:
        return setup[Section.PACKAGES]
    return setup[Section.VARIABLES if name in VARIABLES else Section.SWITCHES]


def _is_deeper(value: object, depth: int) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth < 0 or any(_is_deeper(item, depth - 1) for item in items)
