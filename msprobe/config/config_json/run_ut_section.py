"""The section of `config.json` that `run_ut` reads."""

from pathlib import Path

from msprobe.config.config_json.schema import OnlineReplay
from msprobe.config.config_json.validation import check_config_file
from msprobe.config.json_file import load_json

_SECTIONS = ("run_ut", "acc_check")


def load_replay_settings(path: Path | None) -> OnlineReplay:
    """Read the `run_ut` section, whatever task the file names: one file often serves a recording and its replay."""
    if path is None:
        return OnlineReplay()
    content = load_json(path, '{"task": "run_ut", "run_ut": {"white_list": []}}')
    keys = content if isinstance(content, dict) else {}
    task = next((name for name in (keys.get("task"), *keys) if name in _SECTIONS and name in keys), _SECTIONS[0])
    section = check_config_file(path, {"task": task}).require(str(path)).section
    assert isinstance(section, OnlineReplay)
    return section
