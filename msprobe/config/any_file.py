"""Checking any file that msprobe takes settings from. Its content tells which kind it is."""

import os
from pathlib import Path
from typing import NamedTuple

from msprobe.config import compare_input
from msprobe.config.config_json.schema import Config
from msprobe.config.config_json.validation import EXAMPLE, check_config
from msprobe.config.json_file import load_json
from msprobe.config.mappings import load_matching
from msprobe.config.merge_choice import load_merge_choice
from msprobe.config.monitors.validation import check_monitor_config, recognise_monitor_config
from msprobe.config.policy import load_policy
from msprobe.config.remarks import Remark, Severity
from msprobe.config.spelling import closest
from msprobe.config.yaml_file import load_yaml
from msprobe.core.errors import UserError


class CheckedFile(NamedTuple):
    kind: str  # with its article
    remarks: list[Remark]


def check_file(path: Path) -> CheckedFile:
    """Return which kind of settings file this is, and what is wrong with it."""
    try:
        return _check_yaml(path) if path.suffix.lower() in (".yaml", ".yml") else _check_json(path)
    except UserError as error:
        return CheckedFile("a file", [Remark(Severity.ERROR, error.cause.removeprefix(f"{path}: "), error.remedy)])


def _check_json(path: Path) -> CheckedFile:
    content = load_json(path, EXAMPLE)
    keys = set(content) if isinstance(content, dict) else set()
    if schema := recognise_monitor_config(keys, [compare_input.KEYS, Config.model_fields]):
        return CheckedFile(f"a config for {schema.MONITOR}", check_monitor_config(content, schema)[1])
    if len(keys.intersection(compare_input.KEYS)) <= len(keys.intersection(Config.model_fields)):
        config, remarks = check_config(content, str(path))
        return CheckedFile(f"a config for the task {config.task}", remarks)
    given = compare_input.parse_compare_input(content, str(path))
    absent = [side for side in (given.target, given.bench, given.stack) if side and not os.path.exists(side)]
    remedy = "check the path; a relative one starts at the working folder"
    remarks = [Remark(Severity.WARNING, f"{side} does not exist here", remedy) for side in absent]
    return CheckedFile("an input.json", remarks)


def _check_yaml(path: Path) -> CheckedFile:
    content = load_yaml(path, as_text=True)
    if not content:
        raise UserError(f"{path} is empty", remedy="check that this is the file you meant")
    if not isinstance(content, dict):
        load_matching(api_mapping=path)
        return CheckedFile("an API mapping", [])
    if "dump_path" in content or "npu_path" in content:
        raise UserError(
            f"{path} holds the keys of a JSON file", remedy="write it as JSON, under a name ending in .json"
        )
    if "compare_index" in content or isinstance(content.get("api"), list):
        load_merge_choice(path)
        return CheckedFile("a choice of rows for merge_result", [])
    lists = [key for key, value in content.items() if isinstance(value, list)]
    if {"version", "tolerances", "accept"} & content.keys() or any(closest(k, ("tolerances", "accept")) for k in lists):
        load_policy(path)
        return CheckedFile("a policy", [])
    if any(isinstance(value, dict) for value in content.values()):
        load_matching(layer_mapping=path)
        return CheckedFile("a layer mapping", [])
    if any(word in str(key).split(".") for key in content for word in ("forward", "backward", "parameters_grad")):
        load_matching(data_mapping=path)
        return CheckedFile("a data mapping", [])
    load_matching(cell_mapping=path)
    return CheckedFile("a cell mapping", [])
