"""Validating the content of a `config.json`, and reporting all that is wrong with it at once."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from msprobe.config.config_json.cross_checks import cross_check
from msprobe.config.config_json.fields import suggest_choice
from msprobe.config.config_json.schema import COMMENT, TASKS, Config, Jitter, Load, OnlineReplay, Section, Slice
from msprobe.config.json_file import load_json
from msprobe.config.remarks import Remark, Severity, describe_setting
from msprobe.config.spelling import closest
from msprobe.core.errors import UserError

EXAMPLE = '{"task": "statistics", "dump_path": "./dump", "level": "L1"}'
_ATB_KEYS = frozenset({"exec_range", "ids", "op_name", "save_child", "filter_level"})
_DEEPEST = 4  # the keys of a slice
_EXPECTED = {
    "bool_type": "make it true or false, without quotes",
    "int_type": "make it a whole number, without quotes",
    "float_type": "make it a number, without quotes",
    "string_type": "make it text, in quotes",
    "list_type": "make it a list, in [ ]",
    "model_type": "make it an object, in {{ }}",
    "dict_type": "make it an object, in {{ }}",
    "greater_than_equal": "make it {ge} or more",
    "less_than_equal": "make it {le} or less",
    "less_than": "make it less than {lt}",
    "missing": "add it",
    "too_short": "fill it in",
    "string_too_short": "fill it in",
}
_REPLAY_SECTIONS = ("run_ut", "acc_check")


class CheckedConfig(NamedTuple):
    config: Config  # where a key is at fault, it holds the default
    remarks: list[Remark]

    def require(self, source: str, *also_fatal: Severity) -> Config:
        """Return the config, or raise one `UserError` that names every error and every remark in `also_fatal`."""
        if remarks := [remark for remark in self.remarks if remark.severity in (Severity.ERROR, *also_fatal)]:
            raise as_one_error(source, remarks)
        return self.config


def as_one_error(source: str, remarks: list[Remark]) -> UserError:
    causes = [f"{source}: {describe_remark(remark)}" for remark in remarks]
    earlier = "".join(f"{c}\n  try: {r.remedy}\n" for c, r in zip(causes[:-1], remarks, strict=False))
    return UserError(earlier + causes[-1], remarks[-1].remedy)


def describe_remark(remark: Remark) -> str:
    if remark.severity is Severity.NOTE:
        return f"{remark.cause}, which is valid, but msprobe cannot record with it"
    return remark.cause


def check_config_file(path: Path, overrides: Mapping[str, object] | None = None) -> CheckedConfig:
    return check_config(load_json(path, EXAMPLE), str(path), overrides)


def load_replay_settings(path: Path | None) -> OnlineReplay:
    """Read the `run_ut` section, whatever task the file names: one file often serves a recording and its replay."""
    if path is None:
        return OnlineReplay()
    content = load_json(path, '{"task": "run_ut", "run_ut": {"white_list": []}}')
    keys = content if isinstance(content, dict) else {}
    task = next(
        (name for name in (keys.get("task"), *keys) if name in _REPLAY_SECTIONS and name in keys), _REPLAY_SECTIONS[0]
    )
    section = check_config_file(path, {"task": task}).require(str(path)).section
    assert isinstance(section, OnlineReplay)
    return section


def check_config(content: object, source: str, overrides: Mapping[str, object] | None = None) -> CheckedConfig:
    """Return the config with all remarks on it. Raises `UserError` only when `content` is no such config at all."""
    if not isinstance(content, dict):
        raise UserError(f"{source} does not hold a JSON object", remedy=f"write {EXAMPLE}")
    if not _ATB_KEYS.isdisjoint(content) and "dump_path" not in content:
        raise UserError(
            f"{source} configures an ATB inference dump, another tool's file of the same name",
            remedy="write a config for this one with: msprobe config init",
        )
    if "data" in content and "task" in content:
        raise UserError(f"{source} is a dump, not a config", remedy="name the config.json that it was recorded with")

    merged = {**content, **(overrides or {})}
    if isinstance(in_file := content.get("load"), dict) and isinstance(merged["load"], dict):
        merged["load"] = in_file | merged["load"]  # an argument names the bench, and the file may choose the modules
    given = _without_blanks(merged, 0)
    try:  # pydantic cannot word an error about a lone surrogate. In a path, one stands for a byte that is not UTF-8
        json.dumps({**given, "dump_path": None}, ensure_ascii=False, skipkeys=True, default=repr).encode()
    except UnicodeEncodeError as refusal:
        escape = ascii(refusal.object[refusal.start]).strip("'")
        raise UserError(f"{source} holds {escape}, which is half of a character", remedy="type it again") from None
    task = given.get("task", "statistics")
    remarks: list[Remark] = []
    faulty: set[str] = set()
    while True:  # once more without the keys at fault, so that the rules can look at the others
        try:
            config = Config.model_validate(given)
            break
        except ValidationError as failure:
            errors = failure.errors()
        for error in errors:
            place = error["loc"]
            is_unread = place[0] in TASKS and place[0] != task and task in TASKS
            if not (error["type"] == "missing" and _dotted(place) in faulty):  # it was there, and has been named
                remarks.append(_remark_for(error, given, Severity.WARNING if is_unread else Severity.ERROR))
        for error in errors:
            faulty |= _remove_faulty_key(given, error)
    if "task" not in faulty:
        remarks += [*cross_check(config, faulty), *_overlooked_sections(config)]
    return CheckedConfig(config, sorted(remarks, key=lambda remark: list(Severity).index(remark.severity)))


def _without_blanks(node: Any, depth: int) -> Any:
    """Return a copy without comments, and without the keys that mindstudio-probe takes for absent."""
    if isinstance(node, list) and depth < _DEEPEST:
        return [_without_blanks(item, depth + 1) for item in node]
    if not isinstance(node, dict) or depth >= _DEEPEST:
        return node
    return {
        key: _without_blanks(value, depth + 1)
        for key, value in node.items()
        if not re.match(COMMENT, key)
        and (value is not None or key not in _nullable_keys(depth))
        and not (value == "" and key in ("task", "level", "dump_path"))
    }


def _nullable_keys(depth: int) -> set[str]:
    """Return the keys that may be null. A null section is a mistake, and so is a misspelt key whatever it holds."""
    if depth == 0:
        return set(_keys(Config)) - set(TASKS)
    return {key for model in _SECTIONS.values() for key in _keys(model)} | set(_keys(Slice))


def _keys(model: type[Section]) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items()]


_SECTIONS: dict[str, type[Section]] = {
    **{task: type(getattr(Config(), task)) for task in TASKS},
    "load": Load,
    "jitter": Jitter,
}


def _dotted(place: tuple[int | str, ...]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).removeprefix(".")


def _remove_faulty_key(given: dict[str, Any], error: ErrorDetails) -> set[str]:
    """Take the key at fault out of `given`, and return the keys whose value is now unknown."""
    first, *rest = map(str, error["loc"])
    if first in _SECTIONS and rest and error["type"] != "missing":
        given.get(first, {}).pop(rest[0], None)
        model, prefix, key = _SECTIONS[first], f"{first}.", rest[0]
    else:
        given.pop(first, None)
        model, prefix, key = Config, "", first
    meant = closest(key, _keys(model)) if key not in _keys(model) else None
    inner = _keys(_SECTIONS[key]) if not prefix and key in _SECTIONS else []
    return {prefix + key, prefix + (meant or key), *(f"{key}.{name}" for name in inner)}


def describe_error(error: ErrorDetails) -> tuple[str, str]:
    """Word pydantic's refusal of a value as a cause and a remedy."""
    key, kind, context = _dotted(error["loc"]), error["type"], error.get("ctx", {})
    cause = f'"{key}" is not given' if kind == "missing" else describe_setting(key, error["input"])
    if kind == "literal_error":
        remedy = suggest_choice(error["input"], re.findall(r"'([^']*)'", context["expected"]))
    elif kind == "value_error":
        remedy = str(context["error"])
    else:
        remedy = _EXPECTED[kind].format(**context) if kind in _EXPECTED else error["msg"]
    return cause, remedy


def _remark_for(error: ErrorDetails, given: dict[str, Any], severity: Severity) -> Remark:
    cause, remedy = describe_error(error)
    if error["type"] == "extra_forbidden":
        cause += ", but there is no such key"
        remedy = _remedy_for_unknown_key(error["loc"], given.get("task", "statistics"))
    if severity is Severity.WARNING:
        cause += " (this task does not read that section)"
    return Remark(severity, cause, remedy)


def _remedy_for_unknown_key(place: tuple[int | str, ...], task: object) -> str:
    key = str(place[-1])
    model = Config if len(place) == 1 else _SECTIONS[str(place[0])] if len(place) == 2 else Slice
    owners = [name for name, section in _SECTIONS.items() if key in _keys(section)]
    if model is not Config and key in _keys(Config):
        return "move it to the top level"
    if model is Config and task in owners:
        return f'move it into the section "{task}"'
    if owners and model is not Slice:
        return f"remove it: it is a key of {', '.join(owners)}"
    if close := closest(key, _keys(model)):
        return f'did you mean "{close}"?'
    if model is Config and task in TASKS and (close := closest(key, _keys(_SECTIONS[task]))):
        return f'did you mean "{close}", in the section "{task}"?'
    return f"use only these keys: {', '.join(_keys(model))}" if _keys(model) else "remove it: this section has no keys"


def _overlooked_sections(config: Config) -> list[Remark]:
    """Warn if another task's section was edited and the task's own was not: `task` was probably not switched."""
    given, defaults = config.model_dump(warnings=False), Config().model_dump(warnings=False)
    edited = [task for task in TASKS if given[task] != defaults[task]]
    return [
        Remark(
            Severity.WARNING,
            f'the section "{task}" holds settings, and is not read, since {describe_setting("task", config.task)}',
            f'set "task" to "{task}", or move the settings',
        )
        for task in edited
        if config.task not in edited
    ]
