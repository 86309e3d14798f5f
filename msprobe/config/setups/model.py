"""A `Setup`: the settings of one run, from whichever file they were read."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

SETUP_VERSION = 1


class Section(Enum):
    """The parts of a set-up, in the order in which their differences are reported."""

    OPTIMIZER = "the optimizer's settings"
    MODEL = "the model's config"
    ARGUMENTS = "the arguments"
    SWITCHES = "the framework's switches"
    VARIABLES = "the environment variables"
    PACKAGES = "the packages' versions"
    RECORDER = "msprobe's own settings"


Settings = dict[str, Any]  # by dotted names, with the credentials masked
Setup = dict[Section, Settings]  # a section of which the file says nothing is absent


def flatten(tree: Mapping[Any, Any], prefix: str = "", separator: str = ".") -> Settings:
    """Join the keys of nested mappings. A list stays whole, unless it holds mappings."""
    flat: Settings = {}
    for key, value in tree.items():
        if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}{separator}", separator)
        else:
            flat[f"{prefix}{key}"] = value
    return flat
