"""The tables for what one run shows by itself. Their rows have no bench."""

from collections.abc import Iterator

import numpy as np

from msprobe.comparison.plan.dump_pairs import Place
from msprobe.comparison.results import Evidence, Row, Table, Verdict
from msprobe.diagnosis.long_runs.events import Event
from msprobe.diagnosis.long_runs.single_run.drift import check_replicas
from msprobe.diagnosis.long_runs.tables import add_cause, add_rows, value_of
from msprobe.dump.curves.model import Curves, Quantity, Ranks, Steps
from msprobe.dump.model import Format, Mode


def table_of_rank(curves: Curves, events: list[Event], place: Place) -> Table:
    """Return a row for each watched tensor, with its norm in the place's step, or in the last before it."""
    description, table = curves.description, Table(place, curves.description.path, None, Mode.STATISTICS)
    at = max(int(np.searchsorted(description.steps, place.step or 0, "right")) - 1, 0)
    block = curves.read(description.steps[at : at + 1])
    rows = {
        channel: Row(value_of(channel, float(norm) if count else None), None, reason=f"as at step {block.steps[0]}")
        for channel, count, norm in zip(description.channels, block.elements[0], block.norms[0], strict=True)
    }
    add_rows(table, ((channel, rows[channel]) for each in Quantity for channel in rows if channel.key.quantity is each))
    for event in reversed(events):  # a row keeps its earliest
        row = rows[event.channel]
        if event.verdict is Verdict.ERROR:
            add_cause(table, event, row, Evidence.CURVES)
        elif event.verdict is Verdict.PASS:
            table.summary.notes.append(event.reason)
        else:
            table.summary.unmatched.append(f"{row.target.name}: at step {event.step}, {event.reason}")
    table.summary.has_bench = False
    return table


def drift_tables(sides: dict[str, Ranks], steps: Steps) -> Iterator[Table]:
    """Yield a table of one row for each side of a comparison whose own replicas drift apart."""
    for side, ranks in sides.items():
        event = check_replicas(ranks, steps).event
        if event and event.rank is not None:
            place = Place(event.step, event.rank, (f"{side}_replicas",), format=Format.CURVES)
            table = Table(place, ranks[event.rank].description.path, None, Mode.STATISTICS)
            add_rows(table, [(event.channel, row := Row(value_of(event.channel, None), None))])
            cause = add_cause(table, event._replace(reason=f"in the {side}, {event.reason}"), row, Evidence.CURVES)
            cause.wrong_side = side
            yield table
