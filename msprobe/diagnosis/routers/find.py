"""Finding the mixtures of experts in a model, by the names and shapes of its parameters."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msprobe.comparison.arrange.rank_runs import is_of_expert

_NARROWEST_EXPERT = 8  # a stack of narrower matrices is a convolution's weight


class Mixture(NamedTuple):
    path: str  # of the module that holds both the router and the experts, followed by a dot unless it is empty
    experts: int


def find_mixtures(shapes: Mapping[str, tuple[int, ...]]) -> list[Mixture]:
    """Return each set of experts that has a router beside it: a matrix with one row or column for each of them."""
    matrices: defaultdict[int, list[str]] = defaultdict(list)
    for name, shape in shapes.items():
        if len(shape) == 2 and shape[0] != shape[1] and not is_of_expert(name):
            matrices[min(shape)].append(name)
    found = []
    for name, count in _sets_of_experts(shapes):
        around = name.split(".")[:-1]
        # Stacked weights may lie in a module of their own, and in a layer inside that.
        for path in (
            "".join(f"{part}." for part in around[: len(around) - up]) for up in range(min(len(around), 2) + 1)
        ):
            if any(router.startswith(path) for router in matrices[count]):
                found.append(Mixture(path, count))
                break
    return list(dict.fromkeys(found))


def _sets_of_experts(shapes: Mapping[str, tuple[int, ...]]) -> Iterator[tuple[str, int]]:
    """Yield the name and the length of each stack of matrices, and of each list of experts."""
    lists: defaultdict[str, set[str]] = defaultdict(set)
    for name, shape in shapes.items():
        if len(shape) == 3 and shape[0] > 1 and min(shape[1:]) >= _NARROWEST_EXPERT:
            yield name, shape[0]
        elif is_of_expert(name):
            before, _, member = name.partition("experts.")
            lists[f"{before}experts"].add(member.partition(".")[0])
    yield from ((name, len(members)) for name, members in lists.items() if len(members) > 1)
