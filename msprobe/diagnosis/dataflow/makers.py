"""Noting in each row which earlier results its tensor is, so that a report can lead from a call to its inputs."""

from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.dump.model import Format


def link_makers(sides: Sides) -> None:
    """Set each row's `makers` from the target's edges."""
    table = sides.table
    if table.place.format is Format.LOOSE:  # nothing says that one tensor comes from another
        return
    table.has_edges, makers_of = sides.has_edges, sides.target.makers_of
    for pair in table.calls:
        call = pair.target
        for row in pair.rows:
            row.makers = makers_of(call, row.target)
