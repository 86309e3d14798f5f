"""The sizes of a parallel job, which the user gives for dumps that do not record their layout."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from msprobe.config.spelling import require_known_keys
from msprobe.core.errors import UserError

DEFAULT_ORDER = "tp-cp-ep-dp-pp"


@dataclass(frozen=True, slots=True)
class ParallelSizes:
    """How many ranks share a layer (`tp`), and how many stages (`pp`) and chunks of a stage (`vpp`) there are.

    `order` lists the kinds of parallelism from the one whose ranks are neighbours. Without a `rank_size`, the job has
    as many ranks as were recorded.
    """

    rank_size: int | None = None
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    order: str = DEFAULT_ORDER

    def __post_init__(self) -> None:
        for name in ("rank_size", "tp", "pp", "vpp"):
            size = getattr(self, name)
            if not (type(size) is int and size > 0) and (name, size) != ("rank_size", None):
                raise UserError(f"{name} is {size!r}", remedy="make it a whole number from 1 up")
        kinds = str(self.order).split("-")
        if len(set(kinds)) < len(kinds) or not {"tp", "dp", "pp"} <= set(kinds) <= set(DEFAULT_ORDER.split("-")):
            raise UserError(f"order is {self.order!r}", remedy=f"name tp, dp and pp once each, as in {DEFAULT_ORDER}")
        if self.rank_size:
            self.groups_of(0, self.rank_size)

    def groups_of(self, rank: int, rank_count: int) -> dict[str, tuple[int, ...]]:
        """Return the ranks of the `tp`, `dp` and `pp` groups that a rank is in."""
        if rank_count % (self.tp * self.pp):
            raise UserError(
                f"{rank_count} ranks cannot be split with tp {self.tp} and pp {self.pp}",
                remedy="give --rank_size as a multiple of --tp times --pp, and record every rank",
            )
        sizes = {"tp": self.tp, "pp": self.pp, "dp": rank_count // (self.tp * self.pp)}
        groups, stride = {}, 1
        for kind in (kind for kind in self.order.split("-") if kind in sizes):
            first = rank - rank // stride % sizes[kind] * stride
            groups[kind] = tuple(range(first, first + sizes[kind] * stride, stride))
            stride *= sizes[kind]
        return groups


def parse_sizes(given: object) -> tuple[ParallelSizes, ParallelSizes]:
    """Check a pair of mappings, the target's and the bench's."""
    if not (isinstance(given, list | tuple) and len(given) == 2 and all(isinstance(own, Mapping) for own in given)):
        raise UserError(f"sizes is {given!r:.100}", remedy='give two mappings, such as ({"tp": 4, "pp": 2}, {})')
    for own in given:
        require_known_keys(own, [field.name for field in fields(ParallelSizes)], "sizes")
    return ParallelSizes(**given[0]), ParallelSizes(**given[1])
