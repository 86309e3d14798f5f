"""The policy file: tolerances by name, and differences that a team has accepted."""

import fnmatch
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from msprobe.config.spelling import require_known_keys
from msprobe.core.errors import UserError

VERSION = 1
LIMITS = ("relative_l2", "max_abs", "cosine")  # cosine is a floor, and the others are ceilings
_KEYS = {
    "tolerances": ("match", *LIMITS, "inherited_l2", "reason"),
    "accept": ("match", "reason", *LIMITS, "inherited_l2", "also"),
}


class Defect(Enum):
    """A difference that has no size. No tolerance covers it, and an `accept` rule only if its `also` names it."""

    NONFINITE = "nonfinite"
    SHAPE = "shape"


@dataclass(frozen=True, slots=True, eq=False)
class PolicyRule:
    match: str
    pattern: re.Pattern[str]  # fits a row's name, or any part of it that ends before a dot
    limits: dict[str, float]
    reason: str
    inherited_l2: float | None
    also: tuple[Defect, ...]  # no set, whose order would change the names of saved tables from run to run


@dataclass(frozen=True, slots=True)
class Policy:
    tolerances: tuple[PolicyRule, ...] = ()
    accept: tuple[PolicyRule, ...] = ()


def load_policy(path: Path) -> Policy:
    from msprobe.config.yaml_file import load_yaml

    content = _require_mapping(load_yaml(path), ("version", *_KEYS), str(path))
    version = content.get("version")
    if version is None:
        raise UserError(f"{path} has no version", remedy=f'start it with the line "version: {VERSION}"')
    if str(version) != str(VERSION):
        raise UserError(
            f"{path} has version {version!r:.40}, and this msprobe reads version {VERSION}",
            remedy="upgrade msprobe, or correct the version",
        )
    return Policy(_parse_rules(content, "tolerances", path), _parse_rules(content, "accept", path))


def _parse_rules(content: dict[str, Any], section: str, path: Path) -> tuple[PolicyRule, ...]:
    items = [] if content.get(section) is None else content[section]
    if not isinstance(items, list):
        raise UserError(f'{path}: "{section}" is not a list', remedy='start each entry with "- match:"')
    return tuple(_parse_rule(item, section, f'{path}: entry {n} of "{section}"') for n, item in enumerate(items, 1))


def _parse_rule(item: object, section: str, where: str) -> PolicyRule:
    fields = _require_mapping(item, _KEYS[section], where)
    match, reason = fields.get("match"), fields.get("reason")
    if not isinstance(match, str) or not (match := match.strip()):
        raise UserError(f'{where} has no text under "match"', remedy='give a quoted pattern, such as "Torch.matmul.*"')
    limits = {key: _parse_limit(fields, key, where) for key in LIMITS if key in fields}
    if section == "tolerances" and not limits:
        raise UserError(f"{where} sets no limit", remedy=f"add one of {', '.join(LIMITS)}")
    reason = " ".join(reason.split()) if isinstance(reason, str) else ""
    if section == "accept" and not reason:
        raise UserError(f'{where} has no text under "reason"', remedy="say why this difference is acceptable")
    return PolicyRule(
        match,
        re.compile(f"{fnmatch.translate(match)}|{fnmatch.translate(f'{match}[.:]*')}"),
        limits,
        reason,
        _parse_limit(fields, "inherited_l2", where) if "inherited_l2" in fields else None,
        _parse_defects(fields.get("also", []), where),
    )


def _require_mapping(content: object, keys: Collection[str], where: str) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise UserError(f"{where} holds no keys and values", remedy=f"give it the keys {', '.join(keys)}")
    require_known_keys(content, keys, where)
    return content


def _parse_limit(fields: dict[str, Any], key: str, where: str) -> float:
    try:
        number = float(str(fields[key]))  # by way of text: a quoted number counts, and `true` does not
    except ValueError:
        number = math.nan
    if not (0 <= number <= 1 if key == "cosine" else number >= 0):
        example = "from 0 to 1, such as 0.999" if key == "cosine" else "of 0 or more, such as 1e-3"
        raise UserError(f'{where}: "{key}" is {fields[key]!r:.60}', remedy=f"make it a number {example}")
    return number


def _parse_defects(words: object, where: str) -> tuple[Defect, ...]:
    try:
        return tuple(map(Defect, words if isinstance(words, list) else [words]))
    except ValueError:
        known = ", ".join(defect.value for defect in Defect)
        raise UserError(f'{where}: "also" is {words!r:.60}', remedy=f"list some of {known}") from None
