"""The members that a pack gets before each forward call: the statistics of the call's inputs and of the weights."""

from collections.abc import Mapping
from typing import Any

import torch

from msprobe.capture.values import members_of
from msprobe.config_check.tensor_sheets import STATISTICS, sketches_member, statistics_member
from msprobe.core.statistics.sketch import WEIGHT_RMS
from msprobe.pytorch.host_copies import copy_to_host
from msprobe.pytorch.record.host_statistics import statistics_on_host

_MAX_DEPTH = 8


def tensor_members(kind: str, step: int, rank: int, values: Mapping[str, object]) -> dict[str, object]:
    """Return mindstudio-probe's member `dataset` or `weights` for these values, and msprobe's with their sketches."""
    sketches: dict[str, object] = {}

    def describe(value: object, name: str, depth: int) -> object:
        if isinstance(value, torch.Tensor):
            if value.is_meta or not (host := copy_to_host(value).contiguous()).numel():
                return ""
            found = statistics_on_host(host)
            # Masks leave their lowest values out of the sketch, and have one of their places.
            sums = [
                *found.buckets,
                *(each / WEIGHT_RMS for each in found.weighted),
                *(found.low.places if found.low else ()),
            ]
            sketches[name] = {"sketch": sums, "is_whole": not (host.is_floating_point() or host.is_complex())}
            return {key: float(getattr(found, key)) for key in STATISTICS}
        members = members_of(value) if depth < _MAX_DEPTH else None
        if members is None:
            return ""
        items: Any = members.items() if isinstance(members, Mapping) else enumerate(members)
        return {str(key): describe(item, f"{name}.{key}", depth + 1) for key, item in items}

    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        tree = {name: describe(value, name, 0) for name, value in values.items()}
    member = statistics_member(kind, step, rank)
    return {member: tree, sketches_member(member): sketches}
