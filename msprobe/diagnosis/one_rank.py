"""Judging one table from a briefing on the other ranks and the earlier steps, in whichever process it runs."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from msprobe.comparison.packing import KnownCauses, pack
from msprobe.comparison.results import Cause, Kind, Table, Verdict, numbering_causes
from msprobe.diagnosis.cross_rank import CrossRankErrors
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.dataflow.traces import Recent
from msprobe.diagnosis.propagation import CarriedError, diagnose_table
from msprobe.dump.model import Role
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of

Finished = TypeVar("Finished")


class Briefing(NamedTuple):
    """All that a table's verdicts depend on, apart from the table. The bytes are packed records."""

    number: int  # of the table in its step
    rank_count: int
    series: int  # for the numbers of its causes
    shared: bytes  # the `CarriedError` of all ranks, and the step's `Exchange`
    weights: bytes  # as its rank last showed them
    written: tuple[bytes, ...]  # what the calls of the step before wrote into weights, on some ranks and on its own


class Outline(NamedTuple):
    """What decides whether a table is judged again, and when."""

    has_causes: bool
    has_doubts: bool  # causes, or undecided rows
    has_question: bool  # an error that other ranks may explain
    listens: bool
    sent: set[str]
    awaited: set[str]
    order: tuple[int, int, int]


class Leftovers(NamedTuple):
    """What a table leaves to the run once it is final."""

    recent: Recent
    has_trusted_a_peer: bool
    gradient_errors: dict[str, float]
    first_cause: Cause | None
    causes_in_weights: list[Cause]
    inherited: dict[int, tuple[int, Verdict]]  # by the number of another table's cause: its rows here, and its verdict


class RankRecord(NamedTuple):
    """What is kept of one judgement of a table. Each part is packed by itself, so that few need to be unpacked."""

    outline: bytes
    told: bytes  # an `Exchange`
    leftovers: bytes
    weights: bytes
    written: bytes


def diagnose_rank(
    sides: Sides, briefing: Briefing, finish: Callable[[], Finished]
) -> tuple[RankRecord, Finished | None]:
    """Judge a table, and call `finish` unless the table is sure to be judged again. `finish` may change its causes."""
    known = KnownCauses()
    earlier, heard = known.unpack(briefing.shared)
    earlier.history.weights = known.unpack(briefing.weights) if briefing.weights else {}
    for written in filter(None, briefing.written):
        earlier.history.written |= known.unpack(written)
    for cause in known.by_number.values():
        cause.inherited_rows = 0  # the run adds up the counts of its tables
    peers = CrossRankErrors(sides.table, heard, briefing.rank_count) if briefing.rank_count > 1 else None
    with numbering_causes(briefing.series):
        left = diagnose_table(sides, earlier, peers)
        outline = _outline(sides.table, peers) if peers and not heard.has_all_ranks else None
        finished = None if outline and outline.has_question else finish()

    in_weights: dict[int, Cause] = {}
    weights, written = (pack(each, in_weights) if each else b"" for each in _weights_left(earlier, left))
    leftovers = Leftovers(
        left.recent,
        bool(peers and peers.has_trusted_a_peer),
        left.history.gradient_errors,
        left.cause,
        list(in_weights.values()),
        {n: (cause.inherited_rows, cause.verdict) for n, cause in known.by_number.items() if cause.inherited_rows},
    )
    return RankRecord(pack(outline), pack(peers and peers.told), pack(leftovers), weights, written), finished


def _weights_left(earlier: CarriedError, left: CarriedError) -> tuple[object, object]:
    """Return the rank's weights, with those that only earlier steps showed, and what its calls wrote into weights."""
    return left.history.weights and earlier.history.weights | left.history.weights, left.history.written


def _outline(table: Table, peers: CrossRankErrors) -> Outline:
    return Outline(
        has_causes=bool(table.causes),
        has_doubts=bool(table.causes) or any(row.is_undecided for row in table.rows()),
        has_question=peers.has_open_question or any(map(_may_be_imported, table.causes)),
        listens=peers.listens,
        sent=set(peers.told.sent),
        awaited=peers.awaited,
        order=_rejudging_order(table),
    )


def _may_be_imported(cause: Cause) -> bool:
    """Say whether it is a collective's result, a reduced gradient, or a tensor that no call of this rank gave."""
    is_untraced = cause.row.target.role is not Role.OUTPUT and cause.kind is not Kind.ARGUMENT
    return is_untraced or cause.call.is_for_optimizer or family_of(cause.call.operator) is Family.COLLECTIVE


def _rejudging_order(table: Table) -> tuple[int, int, int]:
    """Return the sort key for judging again: ranks that surely began an error first, then a pipeline's last stage."""
    rank = table.place.rank or 0
    if not table.causes:
        return 2, 0, rank
    return _may_be_imported(table.causes[0]), table.causes[0].position, -rank
