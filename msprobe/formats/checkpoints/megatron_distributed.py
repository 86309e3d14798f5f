"""Megatron's `torch_dist` format: a distributed checkpoint whose tensors stack all layers, and all experts."""

import re
from collections.abc import Iterator
from pathlib import Path

from msprobe.core.errors import TensorFileError, UserError
from msprobe.formats.checkpoints.contents import Checkpoint, Weight, is_extra_state
from msprobe.formats.checkpoints.distributed import read_distributed
from msprobe.formats.checkpoints.megatron_names import add_arguments, core_name
from msprobe.formats.checkpoints.pieces import JoinedTensor, concatenated
from msprobe.formats.tensor_files.pt import read_namespace

_NOT_THE_MODEL = re.compile(r"(chained_[0-9]+\.)?(optimizer|rng_state|rerun_state_machine)")
_STACKED = re.compile(r"(?:^|\.)(?:layers|local_experts)\.(?![0-9])")
_MAX_STACKED = 4096


def read_torch_dist(folder: Path) -> Checkpoint:
    checkpoint = read_distributed(folder, lambda name: not (_NOT_THE_MODEL.match(name) or is_extra_state(name)))
    stored = {name: weight.tensor for name, weight in checkpoint.weights.items()}
    try:
        checkpoint.weights = {
            core_name(own): Weight(tensor)
            for name, stack in _with_gates_joined(stored)
            for own, tensor in _unstacked(name.replace(".experts.experts.", ".experts.local_experts."), stack)
        }
        common = folder / "common.pt"
        add_arguments(checkpoint, read_namespace(str(common), "args") if common.exists() else {})
    except TensorFileError as error:
        raise UserError(f"cannot read the Megatron checkpoint {folder}: {error.cause}", error.remedy) from None
    checkpoint.form = f"Megatron's {checkpoint.form}"
    return checkpoint


def _with_gates_joined(tensors: dict[str, JoinedTensor]) -> Iterator[tuple[str, JoinedTensor]]:
    """Join the halves of each gated projection, which `singleton_local_shards` saves as `NAME_w` and `NAME_v`."""
    for name, tensor in tensors.items():
        stem, _, half = name.rpartition("_")
        if half not in ("w", "v") or not {f"{stem}_w", f"{stem}_v"} <= tensors.keys():
            yield name, tensor
        elif half == "w":
            yield stem, concatenated([tensor, tensors[f"{stem}_v"]])


def _unstacked(name: str, tensor: JoinedTensor) -> Iterator[tuple[str, JoinedTensor]]:
    """Where `layers.` or `local_experts.` has no number after it, the tensor's first axis counts them."""
    match = _STACKED.search(name)
    if match is None or not tensor.shape or tensor.shape[0] > _MAX_STACKED:
        yield name, tensor
        return
    for number, own in enumerate(tensor.unstacked()):
        yield from _unstacked(f"{name[: match.end()]}{number}.{name[match.end() :]}", own)
