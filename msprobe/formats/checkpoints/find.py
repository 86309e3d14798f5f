"""Recognising a checkpoint on disk. For a path that is none, such as a dump, this does not import NumPy."""

import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msprobe.core.errors import TensorFileError, UserError
from msprobe.core.files.reading import read_bytes, reading_from
from msprobe.core.text import natural_order
from msprobe.formats.tensor_files.registry import list_members

if TYPE_CHECKING:
    from msprobe.formats.checkpoints.contents import Checkpoint

RANK_FOLDER = re.compile(r"mp_rank_([0-9]{2,4})(?:_([0-9]{3,4}))?(?:_([0-9]{3,4}))?")
NUMBERED_SHARD = re.compile(r"(.+-)([0-9]{1,6})(-of-([0-9]{1,6})\.\w+)")
_LATEST = "latest_checkpointed_iteration.txt"
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".npz")
# A folder may hold its weights in several formats. The first one counts.
_WEIGHT_FILES = (re.compile(r"[^.].*\.safetensors"), re.compile(r"pytorch_model.*\.bin"), re.compile(r"model\.pth?"))


class FoundCheckpoint(NamedTuple):
    read: "Callable[[], Checkpoint]"
    is_certain: bool = True  # False for a file whose keys do not look like those of a state dict
    is_loose_too: bool = True  # its files can also be compared as loose tensors


def find_checkpoint(path: Path) -> FoundCheckpoint | None:
    """Return how to read the checkpoint at a path, or None if it cannot be one."""
    if path.is_dir():
        with reading_from(path):
            return _find_in_folder(path)
    if not (path.is_file() and path.name.lower().endswith((*_FILE_SUFFIXES, ".index.json"))):
        return None
    from msprobe.formats.checkpoints.state_dicts import read_file, read_folder

    if path.name.endswith(".index.json"):
        return FoundCheckpoint(partial(read_folder, path.parent, [], path), is_loose_too=False)
    return FoundCheckpoint(partial(read_file, path), is_certain=_are_parts_of_a_state_dict([path]))


def _find_in_folder(folder: Path) -> FoundCheckpoint | None:
    names = sorted(os.listdir(folder), key=natural_order)
    if ranks := [folder / name for name in names if RANK_FOLDER.fullmatch(name)]:
        from msprobe.formats.checkpoints.megatron_ranks import read_ranks

        return FoundCheckpoint(partial(read_ranks, folder, ranks))
    if any(name.endswith(".distcp") for name in names) or (folder / ".metadata").is_file():
        from msprobe.formats.checkpoints.distributed import read_distributed
        from msprobe.formats.checkpoints.megatron_distributed import read_torch_dist

        is_megatron = "metadata.json" in names and b"sharded_backend" in read_bytes(folder / "metadata.json", 1 << 28)
        read = read_torch_dist if is_megatron or "common.pt" in names else read_distributed
        return FoundCheckpoint(partial(read, folder), is_loose_too=False)
    if _LATEST in names:
        return _find_latest_iteration(folder)
    for pattern in _WEIGHT_FILES:
        files = [folder / name for name in names if pattern.fullmatch(name)]
        indexes = [name for name in names if pattern.fullmatch(name.removesuffix(".index.json")) and ".index." in name]
        is_numbered = bool(files) and all(NUMBERED_SHARD.fullmatch(file.name) for file in files)
        if len(indexes) == 1 or is_numbered or (files and _are_parts_of_a_state_dict(files)):
            from msprobe.formats.checkpoints.state_dicts import read_folder

            index = folder / indexes[0] if len(indexes) == 1 else None
            return FoundCheckpoint(partial(read_folder, folder, files, index))
    return None


def _find_latest_iteration(root: Path) -> FoundCheckpoint:
    text = read_bytes(root / _LATEST, 1024).decode("utf-8-sig", "replace").strip()
    remedy = "name the folder of one iteration, such as iter_0001000"
    if not re.fullmatch("[0-9]{1,18}|release", text):
        raise UserError(f'{root / _LATEST} holds "{text:.40}", which is neither a number nor "release"', remedy)
    folder = root / (text if text == "release" else f"iter_{int(text):07}")
    found = _find_in_folder(folder) if folder.is_dir() and not (folder / _LATEST).exists() else None
    if found is None:
        raise UserError(f"{root / _LATEST} names {folder.name}, which is missing or holds no checkpoint", remedy)
    return found


def _are_parts_of_a_state_dict(files: list[Path]) -> bool:
    """Say whether the files hold weights, and no key twice. One that cannot be read is reported later."""
    from msprobe.formats.checkpoints.contents import holds_weights

    listings = []
    for file in files:
        try:
            listings.append(list_members(os.fspath(file)))
        except (TensorFileError, OSError):
            continue
    keys = [key for members in listings for key in members]
    return any(map(holds_weights, listings)) and len(set(keys)) == len(keys)
