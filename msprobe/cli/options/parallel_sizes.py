"""mindstudio-probe's options for the sizes of two parallel jobs."""

import argparse

from msprobe.config.parallel_sizes import DEFAULT_ORDER, ParallelSizes
from msprobe.core.errors import UserError

_SIZES = {
    "rank_size": "the number of ranks",
    "tp": "the tensor-parallel size",
    "pp": "the number of pipeline stages",
    "vpp": "the number of model chunks on each stage",
}


def add_size_arguments(parser: argparse.ArgumentParser) -> None:
    title = "parallel sizes, for mindstudio-probe's dumps (one value, or the target's and then the bench's)"
    add = parser.add_argument_group(title).add_argument
    for name, about in _SIZES.items():
        add(f"--{name}", type=int, nargs="+", metavar="N", help=about)
    add("--order", nargs="+", help=f"the order of the ranks (default: {DEFAULT_ORDER})")


def read_sizes(arguments: argparse.Namespace) -> tuple[ParallelSizes, ParallelSizes] | None:
    """Return the target's and the bench's sizes, or None if no size was given."""
    given = {name: values for name in (*_SIZES, "order") if (values := getattr(arguments, name))}
    if name := next((name for name, values in given.items() if len(values) > 2), None):
        raise UserError(f"--{name} has {len(given[name])} values", "give one, or the target's and then the bench's")
    target, bench = (ParallelSizes(**{name: values[side] for name, values in given.items()}) for side in (0, -1))
    return (target, bench) if given else None
