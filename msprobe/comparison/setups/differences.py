"""The settings in which two set-ups differ, and whether each can change a number."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from msprobe.comparison.setups.harmless import is_harmless
from msprobe.comparison.setups.names import pair_names
from msprobe.comparison.setups.values import are_equal, are_same_version
from msprobe.config.setups.command_line import FOLDER
from msprobe.config.setups.fixed_lists import VARIABLES
from msprobe.config.setups.model import Section, Settings, Setup
from msprobe.config.setups.recorded import setup_of
from msprobe.core.credentials import MASK

_MAX_SHOWN = 200  # characters of a value
_NUMBER = re.compile(r"-?[0-9.]{1,30}([eE][-+]?[0-9]{1,3})?")


@dataclass(frozen=True, slots=True)
class SettingDifference:
    """One setting that differs. A side that does not have it has None for its name and its value."""

    section: Section
    target_name: str | None
    bench_name: str | None
    target: Any
    bench: Any

    @property
    def name(self) -> str:
        return self.target_name or self.bench_name or ""

    @property
    def is_bare_folder(self) -> bool:
        """Whether it is a folder that follows no flag on a command line, and so is taken for that of the output."""
        return self.section is Section.ARGUMENTS and re.fullmatch(rf"{FOLDER} \d+", self.name) is not None

    @property
    def can_matter(self) -> bool:
        if self.section is Section.RECORDER:
            return True
        is_credential = all(value in (MASK, None) for value in (self.target, self.bench))
        return not (is_credential or self.is_bare_folder or is_harmless(self.name, self.target, self.bench))

    def __str__(self) -> str:
        other_name = f" ({self.bench_name})" if self.bench_name not in (None, self.name) else ""
        return f"{self.name} is {_shown(self.target)} against {_shown(self.bench)}{other_name}"


def compare_setups(target: Mapping[str, Any], bench: Mapping[str, Any]) -> list[SettingDifference]:
    """Return the differences that can change a number, between two results of `describe_setup`."""
    return [each for each in find_differences(setup_of(target), setup_of(bench)) if each.can_matter]


def find_differences(target: Setup, bench: Setup) -> list[SettingDifference]:
    """Return every difference in the sections that both set-ups have, the likeliest causes first."""
    shared = [section for section in Section if section in target and section in bench]
    return [each for section in shared for each in _differences_in(section, target[section], bench[section])]


def _differences_in(section: Section, target: Settings, bench: Settings) -> Iterator[SettingDifference]:
    pairs = pair_names(target, bench)
    both = [pair for pair in pairs if None not in pair]
    # The configs of two libraries, such as Megatron's and Transformers', have only a few names in common.
    is_other_library = section is Section.MODEL and len(both) < len(pairs) / 2
    for target_name, bench_name in both + [pair for pair in pairs if None in pair and not is_other_library]:
        values = (None if name is None else side[name] for side, name in ((target, target_name), (bench, bench_name)))
        difference = SettingDifference(section, target_name, bench_name, *values)
        if not _is_same(difference):
            yield difference


def _is_same(pair: SettingDifference) -> bool:
    values = pair.target, pair.bench
    match pair.section:
        case Section.RECORDER:
            return bool(pair.target == pair.bench)
        case Section.PACKAGES if pair.name == "python":  # its bug fixes change no number
            return str(pair.target).split(".")[:2] == str(pair.bench).split(".")[:2]
        case Section.PACKAGES:
            return are_same_version(*values)
        case Section.VARIABLES:
            return are_equal(*(VARIABLES.get(pair.name) if value is None else value for value in values))
        case Section.MODEL | Section.OPTIMIZER if None in (pair.target_name, pair.bench_name):
            # These list their defaults too, so an option that is off on one side is only new in its library.
            return all(value is None or value is False for value in values)
        case Section.ARGUMENTS if None in (pair.target_name, pair.bench_name):
            return values == (None, None)  # the word `none` is a choice, and the program's default may be another
    return are_equal(*values)


def _shown(value: object) -> str:
    if value is None:
        return "not set"
    if isinstance(value, str) and _NUMBER.fullmatch(value):  # a command line has only text
        return value
    return json.dumps(value, ensure_ascii=False, default=str)[:_MAX_SHOWN]
