"""Settling what crosses ranks and steps from the records of tables, so that an error is laid where it began.

The tables of a step are first judged each by itself. Those that another rank can affect are then judged again, with
what all have told. Tables that get their briefings together do not depend on each other, and the briefings do not
depend on where or how fast tables are judged. So any number of workers gives the same result.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from msprobe.comparison.packing import KnownCauses, pack, unpack
from msprobe.comparison.results import Cause, Verdict
from msprobe.core.files.spool import Spool
from msprobe.diagnosis.exchange import Exchange
from msprobe.diagnosis.one_rank import Briefing, Leftovers, Outline, RankRecord
from msprobe.diagnosis.propagation import CarriedError
from msprobe.diagnosis.reductions.replicas import ranks_that_meet_drift

# A rank's weights may be what another rank wrote, as when DDP broadcasts buffers. All ranks hear of this many.
_WRITING_RANKS = 4
_GATHERED_AT_ONCE = 16  # tables. It must not depend on the workers, since it decides in which order floats are added

ToGather = tuple[dict[int, bytes], set[int]]  # the arguments of `exchange.gather`


class TablesToJudge(Protocol):
    """The tables of one step."""

    ranks: list[int | None]  # of each table

    def judge(self, briefings: Iterable[Briefing]) -> None:
        """Judge the tables with `diagnose_rank`, in any order."""

    def record(self, number: int) -> RankRecord:
        """Return the record of a table's latest judgement."""

    def gather(self, groups: Iterable[ToGather]) -> Iterable[bytes]:
        """Return what `exchange.gather` makes of each group, in their order."""


class RunDiagnosis:
    """The steps of one run, in their order. What each rank leaves to the next step waits in `folder`."""

    def __init__(self, folder: Path | None = None) -> None:
        self.causes = KnownCauses()  # those that a table may still inherit from
        self._folder, self._series = folder, itertools.count()
        self._earlier, self._later = CarriedError(), CarriedError()  # before the step in hand, and after it
        self._weights, self._written = Spool(folder), Spool(folder)  # by rank
        self._causes_in_weights: dict[int | None, list[Cause]] = {}
        self._writers: list[int | None] = []

    def settle_step(self, tables: TablesToJudge) -> Iterator[int]:
        """Have the tables judged, and yield the number of each once its latest judgement is final."""
        heard, written, numbers = Exchange(), Spool(self._folder), range(len(tables.ranks))
        series = self._judge(tables, numbers, heard)
        again = self._hear_all(tables, series, heard) if len(numbers) > 1 else {}
        for number in numbers:
            if number not in again:
                yield self._accept(tables, number, heard, written)
        for wave in _waves(again):
            self._judge(tables, wave, heard.for_ranks())
            for number in wave:
                heard.merge(self.causes.unpack(tables.record(number).told))
                yield self._accept(tables, number, heard, written)
        self._written, self._writers = written, list(tables.ranks[:_WRITING_RANKS])
        kept = {cause.number: cause for causes in self._causes_in_weights.values() for cause in causes}
        self._earlier = self.causes.unpack(pack(self._later, kept))  # a copy, with the same causes
        self.causes.by_number = kept

    def _judge(self, tables: TablesToJudge, numbers: Sequence[int], heard: Exchange) -> dict[int, int]:
        """Have some tables judged with what was heard. Return the series of each one's causes."""
        series, shared = {number: next(self._series) for number in numbers}, pack((self._earlier, heard))
        written = {rank: self._written[rank] for rank in self._writers}

        def briefing(number: int) -> Briefing:
            rank = tables.ranks[number]
            own_last = (*(each for other, each in written.items() if other != rank), self._written[rank])
            return Briefing(number, len(tables.ranks), series[number], shared, self._weights[rank], own_last)

        tables.judge(map(briefing, numbers))
        return series

    def _hear_all(self, tables: TablesToJudge, series: dict[int, int], heard: Exchange) -> dict[int, tuple[int, ...]]:
        """Merge what the tables have told into `heard`. Return those to judge again, each with its sort key."""
        senders = self._follow_sends(tables, series)
        orders, again, listeners, with_causes = {}, set[int](), set[int](), set[int]()
        for number in series:
            outline: Outline = unpack(tables.record(number).outline)
            listens = outline.listens or any(senders[key] != {number} for key in outline.awaited & senders.keys())
            orders[number] = outline.order
            if outline.has_question or (listens and outline.has_doubts):
                again.add(number)
            if listens:
                listeners.add(number)
            if outline.has_causes:
                with_causes.add(number)
        again |= listeners if with_causes else set()
        heard.withdrawn = {series[number] for number in again}
        for gathered in tables.gather(_groups_to_gather(tables, heard.withdrawn)):
            heard.merge(self.causes.unpack(gathered))
        # A gradient can be held against the sum of all its shares, and one rank that does so is enough.
        again.update(last for count, last in heard.adders.values() if count > 1)
        drifted = ranks_that_meet_drift(heard.replicas)
        again.update(number for number in series if (tables.ranks[number] or 0) in drifted)
        heard.withdrawn, heard.has_all_ranks = {series[number] for number in again}, True
        return {number: orders[number] for number in again}

    def _follow_sends(self, tables: TablesToJudge, series: dict[int, int]) -> dict[str, set[int]]:
        """Judge a pipeline's stages again one after the other, where they doubt what an earlier stage sent.

        Otherwise every stage would blame its input for the noise that it was given. Return each tensor's senders.
        """
        senders: dict[str, set[int]] = {}
        depths: dict[int, int] = {}
        for number in series:
            outline: Outline = unpack(tables.record(number).outline)
            received = outline.awaited & senders.keys() if outline.has_doubts else ()
            depths[number] = max((depths[min(senders[key])] + 1 for key in received), default=0)
            for key in outline.sent:
                senders.setdefault(key, set()).add(number)
        sends = Exchange()
        for depth in range(max(depths.values())):
            for number in (number for number in depths if depths[number] == depth):
                sends.sent |= self.causes.unpack(tables.record(number).told).sent
            series |= self._judge(tables, [number for number in depths if depths[number] == depth + 1], sends)
        return senders

    def _accept(self, tables: TablesToJudge, number: int, heard: Exchange, written: Spool) -> int:
        """Take over what a table that is final leaves to other ranks and to later steps."""
        record, rank, later = tables.record(number), tables.ranks[number], self._later
        left: Leftovers = self.causes.unpack(record.leftovers)
        for cause_number, (rows, verdict) in left.inherited.items():
            if cause := self.causes.by_number.get(cause_number):
                cause.inherited_rows += rows
                if verdict is Verdict.ERROR:  # an overflow that did no harm in its own table may do some in this one
                    cause.verdict = verdict
        if not left.has_trusted_a_peer:  # or a peer's fault would come back to excuse that peer
            heard.finished.absorb(left.recent)
        later.recent.absorb(left.recent)  # ranks share their weights, so each inherits from all
        later.cause = later.cause or left.first_cause
        errors = later.history.gradient_errors
        errors.update({name: max(error, errors.get(name, 0.0)) for name, error in left.gradient_errors.items()})
        if record.weights:
            self._weights[rank], written[rank] = record.weights, record.written
            self._causes_in_weights[rank] = left.causes_in_weights
        return number


def _groups_to_gather(tables: TablesToJudge, withdrawn: set[int]) -> Iterator[ToGather]:
    numbers = range(len(tables.ranks))
    for start in numbers[::_GATHERED_AT_ONCE]:
        yield {number: tables.record(number).told for number in numbers[start : start + _GATHERED_AT_ONCE]}, withdrawn


def _waves(orders: dict[int, tuple[int, ...]]) -> Iterator[list[int]]:
    """Yield the tables in their order, in groups that double in size. Each group hears what those before it found.

    The first tables of each kind are the likeliest to explain the others, and come one at a time.
    """
    in_order = sorted(orders, key=lambda number: (orders[number], number))
    for _, kind in itertools.groupby(in_order, lambda number: orders[number][0]):
        numbers, done = list(kind), 0
        while wave := numbers[done : done + max(done, 1)]:
            yield wave
            done += len(wave)
