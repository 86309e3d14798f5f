"""Comparing the settings in two logs of verl or slime, and checking those in one log against required values."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msprobe.comparison.setups import SettingDifference
from msprobe.comparison.setups.values import are_equal
from msprobe.config.setups.files import read_tree
from msprobe.config.setups.model import Section, Settings, flatten
from msprobe.config.setups.training_logs import read_megatron_log, read_verl_log
from msprobe.config_check.fixed_names import write_keeping_earlier
from msprobe.core.errors import UserError
from msprobe.formats.tables.csv_writer import csv_text

# mindstudio-probe's columns: the name, the values in force, and whether they agree.
_COMPARED = ("超参名称", "NPU生效值", "bench生效值", "是否一致")
_VERIFIED = ("关键参数名称", "bench生效值", "target生效值", "是否一致")
_YES, _NO = "是", "否"
_MODEL = "actor_rollout_ref"
# What two runs of verl need so that they get the same batches and compute them in the same way.
_REQUIRED: Settings = {
    **dict.fromkeys(("trainer/balance_batch", "data/shuffle", "algorithm/filter_groups/enable"), False),
    **{f"{role}/{name}": False for role in ("critic", f"{_MODEL}/actor") for name in ("shuffle", "use_dynamic_bsz")},
    **{f"{_MODEL}/{role}/log_prob_use_dynamic_bsz": False for role in ("ref", "rollout")},
    f"{_MODEL}/actor/megatron/override_transformer_config/use_ascend_mc2": False,
    f"{_MODEL}/actor/override_transformer_config/calculate_per_token_loss": False,
    **{f"{role}/use_remove_padding": True for role in ("critic/model", f"{_MODEL}/actor", f"{_MODEL}/model")},
    **{f"{_MODEL}/{role}/load_weight": True for role in ("actor", "ref")},
    "VLLM_ASCEND_ENABLE_NZ": 0,
}


class LogKind(NamedTuple):
    read: Callable[[Path], dict[str, Any] | None]
    content: str
    left_out: str  # a pattern of the names that get no row


VERL = LogKind(read_verl_log, "config that verl printed", r"profiler/|(^|[/_])ray_")
SLIME = LogKind(read_megatron_log, "list of arguments that Megatron or slime printed", "profile")


class LogComparison(NamedTuple):
    differences: list[SettingDifference]  # those that can matter
    files: list[Path]


def compare_logs(kind: LogKind, target: Path, bench: Path, folder: Path) -> LogComparison:
    trees = _read(kind, target), _read(kind, bench)
    ours, theirs = (flatten(tree, separator="/") for tree in trees)
    names = [name for name in sorted(ours | theirs) if not re.search(kind.left_out, name)]
    files = [
        _write_json(folder / "NPU_config.json", trees[0]),
        _write_json(folder / "bench_config.json", trees[1]),
        _write_table(folder / "hyper_params_compare.csv", _COMPARED, names, ours, theirs),
    ]
    return LogComparison([each for each in _differences(names, ours, theirs) if each.can_matter], files)


def verify_log(log: Path, rules: Path | None, folder: Path) -> LogComparison:
    """Check a verl log against the values in a YAML file, or else against the built-in ones."""
    required = flatten(read_tree(rules), separator="/") if rules else _REQUIRED
    tree = _read(VERL, log)
    found = flatten(tree, separator="/")
    # An environment variable is in the config only where Ray is told to set it.
    found |= {name.rpartition("/")[2]: value for name, value in found.items() if "env_vars/" in name}
    names = sorted(required)
    files = [
        _write_json(folder / "tgt_config.json", tree),
        _write_table(folder / "hyper_params_verify.csv", _VERIFIED, names, required, found),
    ]
    return LogComparison(_differences(names, found, required), files)


def _read(kind: LogKind, path: Path) -> dict[str, Any]:
    if not (tree := kind.read(path)):
        raise UserError(f"{path} holds no {kind.content}", remedy="give the whole log of the run's first process")
    return tree


def _agree(name: str, one: Settings, other: Settings) -> bool:
    return name in one and name in other and are_equal(one[name], other[name])


def _differences(names: Iterable[str], target: Settings, bench: Settings) -> list[SettingDifference]:
    return [
        SettingDifference(Section.ARGUMENTS, name, name, target.get(name), bench.get(name))
        for name in names
        if not are_equal(target.get(name), bench.get(name))
    ]


def _write_json(path: Path, tree: dict[str, Any]) -> Path:
    return write_keeping_earlier(path, json.dumps(tree, indent=2, ensure_ascii=False).encode(errors="backslashreplace"))


def _write_table(path: Path, columns: Sequence[str], names: Iterable[str], left: Settings, right: Settings) -> Path:
    rows = (
        (
            name,
            *(repr(side[name]) if name in side else "NA" for side in (left, right)),
            _YES if _agree(name, left, right) else _NO,
        )
        for name in names
    )
    text = csv_text(columns, rows).replace("\r\n", "\n")  # mindstudio-probe's line ends
    return write_keeping_earlier(path, text.encode("utf-8-sig", "backslashreplace"))
