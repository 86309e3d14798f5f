"""What a rule is given about one row, and what it answers."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import msgspec

from msprobe.comparison.results import CallPair, Evidence, Kind, Row
from msprobe.diagnosis.dataflow.traces import Carried, Trace
from msprobe.diagnosis.noise.limits import Limit
from msprobe.diagnosis.noise.operands import Mismatch, Operand
from msprobe.dump.model import Call


class Link(Enum):
    """How a tensor comes from earlier ones."""

    RESULT = auto()  # its own call computed it from that call's inputs
    VIEW = auto()  # it is an earlier tensor, a view or a copy of some, or a sum of gradients
    OTHER_CALLS = auto()  # calls that only one side makes computed it
    WEIGHT = auto()
    UNTRACED = auto()  # no recorded call gave it: it is data, or comes from work that was not recorded


class Case(msgspec.Struct):
    """A row of two tensors that differ."""

    pair: CallPair
    row: Row
    operand: Operand | None  # None unless both are floats of one shape
    mismatch: Mismatch | None
    link: Link
    parents: Sequence[Trace]  # the tensors that it comes from, or that stand in for them
    limit: Limit | None = None  # there is one wherever there is an operand
    carried: Sequence[Carried] = ()  # the causes that those descend from
    target_calls: Sequence[CallPair] = ()  # those on its way that only the target makes
    bench_calls: Sequence[Call] = ()
    other_sources: tuple[str, str] | None = None  # the rows that the two sides read, if these are not the same
    doubts: Sequence[str] = ()  # how its call's arguments differ in form
    maker: Call | None = None  # the call that must have made an untraced tensor


class Outcome(Enum):
    """What a rule makes of a row."""

    EXPLAINED = auto()  # its parents account for it: it passes, or inherits what they carry
    UNDECIDED = auto()  # a warning for this row alone
    EXCUSED = auto()  # correct runs differ like this too: a warning that later rows inherit
    SUSPECT = auto()  # a fault, unless the calls after it arrive at the same results
    FAULT = auto()


class Judgement(NamedTuple):
    """A rule's answer."""

    outcome: Outcome
    reason: str = ""
    kind: Kind | None = None  # None leaves it to the pattern of the error
    evidence: Evidence | None = None  # None for whatever the row's error was measured from
    culprit: Call | None = None  # None for the row's own call
