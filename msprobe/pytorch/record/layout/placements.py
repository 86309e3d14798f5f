"""Where the local part of a `DTensor` lies in the whole."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from msprobe.pytorch.record.layout.meshes import ranks_along

_REDUCTIONS = {"sum": "summed_over", "avg": "averaged_over"}
Indices = list[range]  # those of the whole that a part has on one axis, in the part's order


def describe_distribution(tensor: Any) -> dict[str, Any]:
    """Return the keys that a `DTensor` adds to its leaf: mindstudio-probe's two, and `placement`."""
    return {
        "device_mesh": tensor.device_mesh.mesh.tolist(),
        "placements": [_as_original(placement) for placement in tensor.placements],
        "placement": {"whole_shape": list(tensor.shape), **_locate(tensor)},
    }


def _locate(tensor: Any) -> dict[str, Any]:
    """Return the part's start and the ranks over which it is a term, or nothing if these cannot describe it."""
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:  # this rank is not in the mesh
        return {}
    axes = [[range(size)] for size in tensor.shape]
    reduced: dict[str, list[int]] = {}
    for dimension, (placement, count) in enumerate(zip(tensor.placements, mesh.shape, strict=True)):
        kind = _kind(placement)
        if count == 1 or kind == "Replicate":
            continue
        if kind in ("Shard", "StridedShard"):
            pieces = int(getattr(placement, "split_factor", 1))
            parts = (_chunk(axes[placement.dim], pieces, piece) for piece in range(pieces))
            axes[placement.dim] = [run for part in parts for run in _chunk(part, count, coordinate[dimension])]
        # Subclasses of `Partial` are no plain terms: that of an embedding is masked only when it is reduced.
        elif kind == "Partial" and (key := _REDUCTIONS.get(_reduction(placement))):
            reduced.setdefault(key, []).append(dimension)
        else:
            return {}
    # `from_local` accepts parts of any size, which then do not lie where the placements say.
    if [sum(map(len, runs)) for runs in axes] != list(tensor._local_tensor.shape) or not all(map(_is_one_run, axes)):
        return {}
    start = [runs[0].start if runs else size for runs, size in zip(axes, tensor.shape, strict=True)]
    return {"start": start, **{key: list(ranks_along(mesh, dimensions)) for key, dimensions in reduced.items()}}


def _chunk(indices: Indices, count: int, number: int) -> Indices:
    """Return one of `count` pieces as `torch.chunk` cuts them, of which the last ones may be short or empty."""
    size = -(-sum(map(len, indices)) // count)
    start, found = number * size, []
    for run in indices:
        if piece := run[max(start, 0) : max(start + size, 0)]:
            found.append(piece)
        start -= len(run)
    return found


def _is_one_run(runs: Sequence[range]) -> bool:
    return all(before.stop == after.start for before, after in pairwise(runs))


def _kind(placement: object) -> str:
    return type(placement).__name__.lstrip("_")  # PyTorch has made some of them public over time


def _reduction(placement: Any) -> str:
    return str(placement.reduce_op).rpartition(".")[2].lower()  # older versions hold a `ReduceOp`


def _as_original(placement: Any) -> dict[str, Any]:
    if placement.is_partial():
        return {"Partial": {"reduce_op": _reduction(placement)}}
    return {"Shard": {"dim": placement.dim}} if hasattr(placement, "dim") else {"Replicate": {}}
