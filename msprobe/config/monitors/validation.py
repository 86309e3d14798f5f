"""Validating a monitor's config file. What would silently record nothing is an error or a warning."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from msprobe.config.config_json.fields import suggest_choice
from msprobe.config.config_json.schema import COMMENT
from msprobe.config.config_json.validation import as_one_error, describe_error
from msprobe.config.json_file import load_json
from msprobe.config.monitors.schema import MonitorV2Config, Schedule, Section, TrainerMonConfig, known_statistics
from msprobe.config.remarks import Remark, Severity, describe_setting
from msprobe.config.spelling import closest
from msprobe.core.text import printable
from msprobe.formats.monitor_folders import STATISTICS

log = logging.getLogger("msprobe")
MonitorConfig = TypeVar("MonitorConfig", bound=Schedule)
NO_MINDSPORE = (
    "msprobe monitors only PyTorch trainings",
    "record steps with PrecisionDebugger, or monitor with mindstudio-probe and give its folders to msprobe compare",
)
_EXAMPLES = {"TrainerMon": '{"wg_distribution": true}', "TrainerMonitorV2": '{"monitors": {"module": {}}}'}
_COLLECTORS = ("wg_distribution", "xy_distribution", "param_distribution", "mv_distribution", "mg_direction")


def recognise_monitor_config(keys: set[str], other_kinds: Iterable[Collection[str]]) -> type[Schedule] | None:
    """Return the monitor whose config has more of these keys than any other kind of file has, or None."""

    def shared(known: Collection[str]) -> int:
        return sum(closest(key, known) is not None for key in keys) + 2 * len(keys.intersection(known))

    schemas: tuple[type[Schedule], ...] = (TrainerMonConfig, MonitorV2Config)
    best = max(schemas, key=lambda schema: shared(schema.model_fields))
    return best if shared(best.model_fields) > max(map(shared, other_kinds)) else None


def load_monitor_config(path: Path, schema: type[MonitorConfig]) -> MonitorConfig:
    """Read a config and log its warnings. Raises one `UserError` that names all its errors."""
    config, remarks = check_monitor_config(load_json(path, _EXAMPLES[schema.MONITOR]), schema)
    if errors := [remark for remark in remarks if remark.severity is Severity.ERROR]:
        raise as_one_error(str(path), errors)
    for remark in remarks:
        log.warning("%s", printable(f"{path}: {remark.cause}; {remark.remedy}"))
    return config


def check_monitor_config(content: object, schema: type[MonitorConfig]) -> tuple[MonitorConfig, list[Remark]]:
    """Return the config, or the defaults if a value is refused, with all remarks on it."""
    if not isinstance(content, dict):
        return schema(), [Remark(Severity.ERROR, "it holds no JSON object", f"write {_EXAMPLES[schema.MONITOR]}")]
    try:
        config = schema.model_validate(_without_nulls(content))
    except ValidationError as failure:
        return schema(), [Remark(Severity.ERROR, *describe_error(error)) for error in failure.errors()]
    remarks = list(_unknown_names(config, ""))
    if isinstance(config, TrainerMonConfig):
        remarks += _check_trainer_mon(config)
    elif isinstance(config, MonitorV2Config):
        remarks += _check_v2(config)
    return config, sorted(remarks, key=lambda remark: remark.severity is not Severity.ERROR)


def _without_nulls(content: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in content.items() if value is not None}


def _unknown_names(section: Section, prefix: str) -> Iterator[Remark]:
    """Yield an error for each misspelt key, and a warning for other unknown keys and for unknown `ops`."""
    known = type(section).model_fields
    for key, value in (section.model_extra or {}).items():
        if re.match(COMMENT, key):
            continue
        cause = f"{describe_setting(prefix + key, value)}, but there is no such key"
        if close := closest(key, known):
            yield Remark(Severity.ERROR, cause, f'did you mean "{close}"?')
        else:
            yield Remark(Severity.WARNING, cause, f"use only these keys: {', '.join(known)}")
    for op in getattr(section, "ops", ()):
        if op not in STATISTICS:
            yield Remark(Severity.WARNING, f'"{op:.40}" in "{prefix}ops" is left out', suggest_choice(op, STATISTICS))
    for key in known:
        value = getattr(section, key)
        for inner in value if isinstance(value, list) else [value]:
            if isinstance(inner, Section):
                yield from _unknown_names(inner, f"{prefix}{key}.")


def _check_trainer_mon(config: TrainerMonConfig) -> Iterator[Remark]:
    has_features = config.recording_l2_features and config.l2_targets
    has_others = has_features or config.cc_distribution.enable or config.print_struct or config.stack_info
    turbulence = [rule for rule in config.alert.rules if rule.rule_name == "AnomalyTurbulence"]
    doubts = [
        (
            not (has_others or any(getattr(config, key) for key in _COLLECTORS)),
            "it switches no collector on, so nothing is recorded",
            'set "wg_distribution" to true for the gradients',
        ),
        (
            config.xy_distribution and config.forward_only and config.backward_only,
            '"forward_only" and "backward_only" are both true, so no module is recorded',
            "set at most one of them",
        ),
        (
            config.recording_l2_features != bool(config.l2_targets),
            'features need both "recording_l2_features" and "l2_targets"',
            "give both, or neither",
        ),
        (
            config.format != "csv",
            f"{describe_setting('format', config.format)}, but CSV files are written",
            "convert them with csv2tensorboard_by_step",
        ),
        (
            bool(turbulence) and "norm" not in known_statistics(config.ops),
            'AnomalyTurbulence tests the norm, which "ops" lacks',
            'add "norm" to "ops"',
        ),
        (config.ur_distribution, '"ur_distribution" has no effect', "msprobe.pytorch.monitor records the updates"),
    ]
    yield from (Remark(Severity.WARNING, cause, remedy) for holds, cause, remedy in doubts if holds)
    if any(rule.args.threshold is None for rule in turbulence):
        yield Remark(Severity.ERROR, "AnomalyTurbulence has no threshold", 'add "args": {"threshold": 0.5}')


def _check_v2(config: MonitorV2Config) -> Iterator[Remark]:
    if config.framework in ("mindspore", "ms"):
        yield Remark(Severity.ERROR, *NO_MINDSPORE)
    if not any(getattr(config.monitors, name).enabled for name in type(config.monitors).model_fields):
        cause = 'no entry of "monitors" is enabled, so nothing is recorded'
        yield Remark(Severity.WARNING, cause, 'write "monitors": {"weight_grad": {"enabled": true}}')
