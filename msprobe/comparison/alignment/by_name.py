"""Pairing by name alone, for graph kernels and loose tensors, whose order says nothing."""

import os
from collections import Counter
from collections.abc import Sequence
from operator import itemgetter

from msprobe.comparison.alignment.renaming import MappingEntry, Usage
from msprobe.comparison.alignment.sequences import Match, pair_by_key
from msprobe.config.mappings import Matching
from msprobe.dump.model import BareValue, Call

_Names = Sequence[str | None]  # of one call, the most exact first


def pair_kernels(target: list[Call], bench: list[Call]) -> dict[str, Call]:
    """Pair by `OpName.TaskId`, and then by `OpName`: one more kernel on a side shifts every later task."""
    names = ([(call.name, call.name.rpartition(".")[0]) for call in calls] for calls in (target, bench))
    return _pair_by_names(target, bench, *names)


def pair_loose_tensors(target: list[Call], bench: list[Call], matching: Matching, usage: Usage) -> dict[str, Call]:
    bench_names = _loose_names(bench, matching.stamped)
    target_names = _loose_names(target, matching.stamped)
    if matching.files:
        bench_stems = {os.path.basename(names[1] or "") for names in bench_names}
        for index, names in enumerate(target_names):
            folder, stem = os.path.split(names[1] or "")
            if renamed := matching.files.get(stem):
                target_names[index] = (None, f"{folder}/{renamed}" if folder else renamed, None)
                usage[MappingEntry("map_dict", stem)] = renamed in bench_stems
    return _pair_by_names(target, bench, target_names, bench_names)


def _loose_names(calls: list[Call], stamped: bool) -> list[_Names]:
    """Return each tensor's whole name, that without the file's suffix, and its key alone.

    The key alone finds a tensor in a checkpoint that is sharded in another way.
    """
    names = []
    for call in calls:
        (value,) = call.values
        key = value.key if isinstance(value, BareValue) else None
        stem = os.path.splitext(call.name.removesuffix(key or "").removesuffix(":"))[0]
        if key is None:
            stem = stem.rsplit("_", 2)[0] if stamped else stem
            names.append((None if stamped else call.name, stem, stem))
        else:
            names.append((call.name, f"{stem}:{key}", key))
    counts = Counter(last for _, _, last in names)
    return [(whole, stem, last if counts[last] == 1 else None) for whole, stem, last in names]


def _pair_by_names(
    target: list[Call], bench: list[Call], target_names: Sequence[_Names], bench_names: Sequence[_Names]
) -> dict[str, Call]:
    """Try each kind of name in turn. Calls of one name pair in order, if both sides have as many of them."""
    matches: list[Match] = []
    for kind in range(len(target_names[0]) if target else 0):
        matches += pair_by_key(target_names, bench_names, itemgetter(kind), matches)
    return {target[i].name: bench[j] for i, j in matches}
