"""What a job gets of each table: the table itself, or only what its result files need."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msprobe.comparison.plan.completeness import find_recorded_mode
from msprobe.comparison.results import Table
from msprobe.dump.model import Mode
from msprobe.gate.suites import Suite, table_suite
from msprobe.pipeline.write_results import RenderedTable, render_table
from msprobe.report.result_names import Output


class Wanted(NamedTuple):
    """What is to be made of each table where it is judged. A whole table is costly to send to another process."""

    table: bool = True
    files: Output | None = None
    suite: bool = False


class FinishedTable(NamedTuple):
    outline: Table  # its calls may be left out
    table: Table | None
    rendered: RenderedTable | None = None
    suite: Suite | None = None


def make_wanted(table: Table, wanted: Wanted) -> FinishedTable:
    """Return what is wanted of a judged table. One without calls stays whole, since its mode is not yet known."""
    outline = Table(table.place, table.target, table.bench, table.mode, [], table.causes, table.summary)
    outline.unrepeated = table.unrepeated
    return FinishedTable(
        outline,
        table if wanted.table or not table.calls else None,
        render_table(table, wanted.files) if wanted.files and table.calls else None,
        table_suite(table) if wanted.suite else None,
    )


def give_empty_tables_a_mode(tables: Iterable[FinishedTable]) -> Iterator[FinishedTable]:
    """Yield the tables in their order, and give one without calls the mode of its neighbours.

    Each mode has its own verdict column and failing word. A gate that looks for `Warning` in statistics tables
    would pass a missing rank that was written as a tensor table.
    """
    mode: Mode | None = None
    waiting: list[FinishedTable] = []
    for finished in tables:
        waiting.append(finished)
        if finished.table is None or finished.table.calls:
            mode = finished.outline.mode
        while mode and waiting:
            yield _with_mode(waiting.pop(0), mode)
        del finished  # before the next is made
    mode = find_recorded_mode([finished.outline for finished in waiting])
    for finished in waiting:
        yield _with_mode(finished, mode or finished.outline.mode)


def _with_mode(finished: FinishedTable, mode: Mode) -> FinishedTable:
    if finished.table:
        finished.table.mode = mode
    return finished
