"""Reading a set-up from a file that a user wrote or a training printed."""

from pathlib import Path
from typing import Any

from msprobe.config.json_file import load_json
from msprobe.config.setups.launch_script import read_launch_script
from msprobe.config.setups.model import Section, Setup, flatten
from msprobe.config.setups.plain_data import plain_data
from msprobe.config.setups.text_lines import read_lines
from msprobe.config.setups.training_logs import read_megatron_log, read_verl_log
from msprobe.config.yaml_file import load_foreign_yaml
from msprobe.core.credentials import mask_settings
from msprobe.core.errors import UserError
from msprobe.core.files.reading import require_existing

_YAML = (".yaml", ".yml")
_SCRIPTS = (".sh", ".bash", ".slurm", ".sbatch")
_KINDS = "name a YAML or JSON file, a launch script, a log of verl, slime or Megatron, a pack or a recording"


def read_setup_file(path: Path) -> Setup:
    """Read YAML, JSON, a launch script or a log. The name tells which it is, or else the content."""
    require_existing(path)
    if path.suffix.lower() in _YAML or is_json(path):
        return {Section.ARGUMENTS: flatten(read_tree(path))}
    if path.suffix.lower() in _SCRIPTS or next(read_lines(path), "").startswith("#!"):
        return read_launch_script(path)
    # verl first, since its Megatron workers may print their arguments too.
    printed = read_verl_log(path) or read_megatron_log(path)
    if not printed:
        raise UserError(f"{path} holds neither verl's config nor Megatron's list of arguments", _KINDS)
    return {Section.ARGUMENTS: flatten(printed)}


def is_json(path: Path) -> bool:
    """Say whether a file is JSON: by its name, or else by how it begins, as for `config.json.bak`."""
    suffix = path.suffix.lower()
    if suffix in (".json", ".log", *_YAML, *_SCRIPTS):
        return suffix == ".json"
    first = next(read_lines(path), "").replace(" ", "")
    return first == "{" or first.startswith('{"')


def read_tree(path: Path) -> dict[str, Any]:
    """Return the settings in a JSON or YAML file, with the credentials masked."""
    content = load_json(path, "its settings") if is_json(path) else load_foreign_yaml(path)
    tree = plain_data(content)
    if not isinstance(tree, dict) or not tree:
        raise UserError(f"{path} holds no settings with names", remedy="check that this is the file you meant")
    return mask_settings(tree)
