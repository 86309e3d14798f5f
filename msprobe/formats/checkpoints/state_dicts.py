"""State dicts in `.safetensors` and `.pt` files: one file, or the folder that `save_pretrained` writes."""

import json
import os
from pathlib import Path
from typing import Any

from msprobe.core.errors import TensorFileError, UserError
from msprobe.core.files.reading import can_be_path, read_bytes, walk
from msprobe.core.text import counted, first_few, natural_order
from msprobe.formats.checkpoints.contents import Checkpoint, Heads
from msprobe.formats.checkpoints.find import NUMBERED_SHARD
from msprobe.formats.checkpoints.pieces import JoinedTensor
from msprobe.formats.stored import Members, NotLoaded, StoredTensor
from msprobe.formats.tensor_files.registry import is_loose_file, list_members

_MAX_JSON_BYTES = 256 << 20
COPY_AGAIN = "copy the checkpoint again, or save it again"


def read_file(path: Path) -> Checkpoint:
    checkpoint = Checkpoint(path, f"1 {path.suffix} file", is_bare=True)
    for key, member in list_file(path).items():
        checkpoint.add(path.name if key is None else key, member)
    return checkpoint


def read_folder(folder: Path, files: list[Path], index: Path | None) -> Checkpoint:
    """Read the files that the index names, or else `files`. Any other tensor file counts as training state."""
    promised: dict[Path, list[str]] = {}
    for weight, shard in _read_index(index).items() if index else ():
        promised.setdefault(folder / shard, []).append(weight)
    files = sorted(promised or _with_absent_shards(files), key=natural_order)
    checkpoint = Checkpoint(folder, counted(len(files), f"{files[0].suffix} file") + " with an index" * bool(index))
    checkpoint.is_bare = not index and not (folder / "config.json").exists()
    holders: dict[str, Path] = {}
    for file in files:
        members = _list_or_note_damage(file, checkpoint)
        if members is None:
            continue
        if absent := [weight for weight in promised.get(file, ()) if weight not in members]:
            checkpoint.damage.append(f"{file} lacks {first_few(absent, 3)}, which the index places there")
        for key, member in members.items():
            name = file.name if key is None else key
            if holders.setdefault(name, file) != file:
                checkpoint.damage.append(f"both {holders[name]} and {file} hold {name}")
            checkpoint.add(name, member)
    _add_other_files(checkpoint, set(files))
    _add_model_config(checkpoint, folder / "config.json")
    return checkpoint


def list_file(path: Path) -> Members:
    """Return what a file holds. Raises a `UserError` that names the file."""
    try:
        return list_members(os.fspath(path))
    except FileNotFoundError:
        raise UserError(f"{path} is missing", COPY_AGAIN) from None
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}", COPY_AGAIN) from None
    except TensorFileError as error:
        raise UserError(f"cannot read {path}: {error.cause}", error.remedy) from None


def _list_or_note_damage(path: Path, checkpoint: Checkpoint) -> Members | None:
    try:
        return list_file(path)
    except UserError as error:
        checkpoint.damage.append(error.cause)
        return None


def _read_index(path: Path) -> dict[str, str]:
    """Return the name of each weight's file."""
    files = _read_json(path).get("weight_map")
    if not (isinstance(files, dict) and files and all(isinstance(name, str) for name in files.values())):
        raise UserError(f'{path} has no "weight_map" that gives a file for each weight', COPY_AGAIN)
    for name in set(files.values()):
        if os.path.isabs(name) or ".." in Path(name).parts or not can_be_path(name):
            raise UserError(f"{path} names {name:.200}, which is not in its folder", COPY_AGAIN)
    return files


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_bytes(path, _MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}", COPY_AGAIN) from None
    return content if isinstance(content, dict) else {}


def _with_absent_shards(files: list[Path]) -> set[Path]:
    """Add the files that names such as `model-00001-of-00003.safetensors` promise."""
    promised = set(files)
    for file in files:
        if match := NUMBERED_SHARD.fullmatch(file.name):
            stem, number, rest, count = match.groups()
            first = 0 if file.with_name(f"{stem}{0:0{len(number)}}{rest}") in files else 1
            numbers = range(first, first + min(int(count), len(files) + 100))
            promised.update(file.with_name(f"{stem}{each:0{len(number)}}{rest}") for each in numbers)
    return promised


def _add_other_files(checkpoint: Checkpoint, weight_files: set[Path]) -> None:
    for folder, names in walk(checkpoint.path):
        if any(name.endswith(".distcp") for name in names):
            checkpoint.state[folder.relative_to(checkpoint.path).as_posix()] = NotLoaded(
                "it is a checkpoint of its own"
            )
        for file in (folder / name for name in names if is_loose_file(name) and folder / name not in weight_files):
            place = file.relative_to(checkpoint.path).as_posix()
            for key, member in (_list_or_note_damage(file, checkpoint) or {}).items():
                name = place if key is None else f"{place}:{key}"
                checkpoint.state[name] = JoinedTensor.of(member) if isinstance(member, StoredTensor) else member


def _add_model_config(checkpoint: Checkpoint, path: Path) -> None:
    """Take the numbers of heads from Hugging Face's `config.json`, which tell how a fused projection is ordered."""
    try:
        config = _read_json(path) if path.exists() else {}
    except UserError as error:
        checkpoint.notes.append(f"{error.cause}; the comparison does not use it")
        return
    queries = config.get("num_attention_heads")
    checkpoint.heads = Heads.if_valid(queries, config.get("num_key_value_heads") or queries)
    checkpoint.vocabulary = config["vocab_size"] if type(config.get("vocab_size")) is int else None
