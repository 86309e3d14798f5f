"""The ranks that share dimensions of a `DeviceMesh` with this one."""

from collections.abc import Collection
from typing import Any


def ranks_along(mesh: Any, dimensions: Collection[int]) -> tuple[int, ...]:
    """Return the global ranks whose coordinates differ from this rank's only in `dimensions`."""
    index = tuple(slice(None) if each in dimensions else own for each, own in enumerate(mesh.get_coordinate()))
    return tuple(mesh.mesh[index].flatten().tolist())
