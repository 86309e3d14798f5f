"""What a comparison finds, from one row up to the whole run."""

import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import astuple, dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

from msprobe.comparison.plan.dump_pairs import Place
from msprobe.core.statistics.difference import Deviation, Difference
from msprobe.dump.model import Call, Mode, Tensor, Value


class _Word(str, Enum):
    """An enum whose members equal their text, and print as it."""

    __str__ = str.__str__
    __hash__ = str.__hash__

    def __repr__(self) -> str:
        return repr(self.value)


class Verdict(_Word):
    PASS = "pass"
    WARNING = "warning"  # unmatched, or not checkable
    ERROR = "error"  # differs by more than rounding explains, or should have been compared and could not be

    def reaches(self, level: "Verdict") -> bool:
        return _SEVERITY[self] >= _SEVERITY[level]


_SEVERITY = {verdict: severity for severity, verdict in enumerate(Verdict)}


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=_SEVERITY.__getitem__, default=Verdict.PASS)


class Origin(_Word):
    INTRODUCED = "introduced"
    INHERITED = "inherited"


class Kind(_Word):
    """What a finding's cause looks like."""

    WEIGHTS = "other weights"
    MISSING = "missing weight"
    DATA = "other input data"
    ARGUMENT = "another argument"
    CALLS = "other operations"
    RANDOM_STATE = "random state"
    NONFINITE = "overflow or NaN"
    SHAPE = "another shape"
    DTYPE = "another dtype"
    PRECISION = "lower precision"
    SCALE = "constant scale"
    OFFSET = "constant offset"
    PERMUTED = "permuted values"
    REGION = "bad region"
    GRADIENT = "wrong gradient"
    REDUCTION = "wrong reduction"
    UPDATE = "another update"
    SHARD = "wrong shard"
    REPLICA = "drifted replica"
    NONDETERMINISM = "non-determinism"
    SPIKE = "spike"
    COLLAPSE = "collapse"
    UNEXPLAINED = "unexplained"


class Evidence(_Word):
    """What a verdict rests on, the strongest first."""

    REPLAY = "replay"  # PyTorch computed the call again in float64, from each side's own inputs
    REFERENCE = "reference"  # a NumPy reference did
    SAMPLES = "samples"  # a NumPy reference did, for 64 elements
    CONTROL = "control"  # the measured error, against that of a run which is known to be right
    TENSORS = "tensors"  # the measured error, against a limit that follows from the inputs' errors
    SKETCHES = "sketches"
    STATISTICS = "statistics"
    CHECKSUMS = "checksums"
    CURVES = "curves"  # of one monitored run
    RECORDS = "records"  # arguments, shapes, and which calls were made


class Residual(NamedTuple):
    """How far one side's result lies from what a reference computes from that side's own inputs."""

    excess: float  # above 1 where rounding does not explain it, as a whole or in its worst row, column or element
    error: float  # relative L2, or for integers the share that is wrong
    allowed: float
    has_undefined: bool = False  # some elements may hold anything, such as rows of attention that are all masked


class OwnError(NamedTuple):
    """The error that a call adds itself, apart from the error in its inputs."""

    evidence: Evidence
    target: Residual
    bench: Residual | None  # None for a call that only the target makes
    explained: float = 0.0  # the relative L2 error that follows from the two sides' inputs


class Noise(NamedTuple):
    """How far rounding alone moved a tensor of the bench, as a control run shows it."""

    deviation: Deviation  # of the control from the bench
    tensor: Tensor  # the control's
    epsilon: float  # of the coarsest rounding in which the two differ
    lasting_excess: float = 0.0  # if the target stays noisier than the control from this tensor on, by what factor


class Metric(NamedTuple):
    """A further measure of a row, for a table that has columns of its own."""

    value: float | tuple[float, ...] | str | None  # text comes from a user's script; None: not computed
    remark: str = ""


class Pattern(NamedTuple):
    """A simple fault that accounts for a tensor's error."""

    kind: Kind
    text: str


class ErrorMap(NamedTuple):
    """Where a tensor's error lies. Its last axis longer than 1 runs across, and all earlier axes run down."""

    shape: tuple[int, ...]
    row_step: int  # the rows that one cell covers
    column_step: int
    cells: tuple[tuple[float, ...], ...]  # the largest error over the bench's RMS; 1 where NaN or infinities disagree


@dataclass(slots=True)
class Row:
    """A value of the target with its partner. Measuring fills the middle fields, and diagnosis the last."""

    target: Value
    bench: Value | None

    difference: Difference | None = None  # only where both tensors were read
    deviation: Deviation | None = None  # from the tensors, or else estimated from their statistics
    unreadable: str | None = None
    own_error: OwnError | None = None
    noise: Noise | None = None
    formula_gap: float | None = None  # where the sides compute it by different calls: how far their formulas lie apart
    metrics: dict[str, Metric] | None = None  # for an Ascend operator's tensors, by column

    verdict: Verdict = Verdict.PASS
    reason: str = ""
    is_left_out: bool = False  # its values mean nothing, such as those of a buffer that its call only fills
    is_undecided: bool = False  # its error may be rounding or a fault
    cause: "Cause | None" = None  # where its error came from, if rounding does not explain it
    allowed: float | None = None  # the relative L2 error that rounding explains
    makers: tuple[Value, ...] = ()  # the target's earlier results of which this tensor is a view or the sum

    @property
    def origin(self) -> Origin | None:
        if self.cause is None:
            return None
        return Origin.INTRODUCED if self.cause.row is self else Origin.INHERITED


@dataclass(slots=True)
class CallPair:
    """A call of the target with its partner on the bench, and a row for each of its values."""

    target: Call
    bench: Call | None
    rows: list[Row]
    bench_only: list[Value]  # the values of `bench` that no row took


_CAUSES_IN_A_SERIES = 1 << 24
_cause_numbers = ContextVar("cause_numbers", default=itertools.count(1))  # noqa: B039 (all threads may share it)


@contextmanager
def numbering_causes(series: int) -> Iterator[None]:
    """Number the causes that the `with` block makes from the start of `series`, alike in whichever process it runs."""
    token = _cause_numbers.set(itertools.count(series * _CAUSES_IN_A_SERIES + 1))
    try:
        yield
    finally:
        _cause_numbers.reset(token)


@dataclass(slots=True, eq=False)
class Cause:
    """Where an error entered the run. Diagnosis creates it, and later stages add what they learn."""

    place: Place
    position: int  # among its table's calls, in the order in which they ran
    call: Call  # the one to blame: `row` belongs to a later call where the error showed only there
    row: Row
    kind: Kind | None  # None until the error's pattern has been looked at
    reason: str
    verdict: Verdict = Verdict.ERROR  # a warning for a difference that correct runs have too
    rule: str = ""  # the name of the check that found it, mostly a function of `diagnosis.rules`
    evidence: Evidence = Evidence.RECORDS
    error_in: float | None = None  # the error that its inputs explain
    reach: int | None = None  # if it affects the run's last results, its place among their causes, from 0
    pattern: Pattern | None = None
    error_map: ErrorMap | None = None
    stack: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    inherited_rows: int = 0
    replay: str | None = None
    wrong_side: str | None = None
    repro: str | None = None
    ranks: tuple[int, ...] = ()  # in a logical run, those on which it may lie
    stage: str | None = None  # in a monitored run
    stands_alone: bool = False  # in an isolated run: it is never listed as a repeat of another at its source line
    before_policy: Any = None  # what a policy knew of its row before it ruled on it
    number: int = field(default_factory=lambda: next(_cause_numbers.get()))  # identifies it in other processes

    @property
    def series(self) -> int:
        """The series of its number: each time that a table is judged, its causes get another."""
        return self.number // _CAUSES_IN_A_SERIES

    def inherit(self, row: Row, place: Place) -> None:
        """Mark a later row as having inherited its error from this cause."""
        elsewhere = "" if place.label == self.place.label else f" in {'/'.join(self.place.label)}"
        # `gate` parses this sentence in saved tables, to find the row of the cause.
        seen = "" if self.row.target.name.startswith(self.call.name) else f" (see {self.row.target.name})"
        row.verdict, row.cause, row.reason = self.verdict, self, f"inherited from {self.call.name}{seen}{elsewhere}"
        self.inherited_rows += 1


@dataclass(frozen=True, slots=True)
class Finding:
    """A cause as it is reported: a call whose error did not come from an earlier call. Errors are relative L2."""

    call: str  # by the target's name for it
    row: str
    rank: int | None
    step: int | None
    kind: Kind
    message: str
    source: str | None  # the line of the model's own code that made the call
    stack: tuple[str, ...]
    modules: tuple[str, ...]  # those that enclose the call, outermost first
    error_in: float | None
    error_out: float | None
    allowed: float | None  # the most that `error_in` and rounding explain
    inherited_rows: int
    replay: str | None = None  # what computing it again from each side's own inputs showed
    wrong_side: str | None = None  # by that: `target`, `bench`, `both` or `neither`
    repro: str | None = None  # the command that writes a script for it
    ranks: tuple[int, ...] = ()  # all of its step on which the same call is at fault in the same way
    number: int | None = None  # in the report, from 1; repeats on other ranks and steps share it
    rule: str = ""
    evidence: Evidence = Evidence.RECORDS
    repeats: tuple[str, ...] = ()  # later calls from the same line that are wrong in the same way
    stage: str | None = None  # in a monitored run: `data`, `forward`, `backward` or `update`


class Unrepeated(NamedTuple):
    """A table's first call whose results differ although the runs are set up alike. The least is the likeliest."""

    is_shared: bool  # it adds up what all ranks have computed
    position: int
    call: str
    text: str


class RankGroup(NamedTuple):
    """Ranks that have the same outcome."""

    steps: tuple[int, ...]
    ranks: tuple[int, ...]
    verdict: Verdict
    story: str  # the outcome, as a sentence
    is_odd: bool  # more ranks of these steps have another outcome


class Course(NamedTuple):
    """Monitored runs over their steps, for drawing. A column covers one step or several. NaN stands for no value."""

    steps: list[int]  # the first of each column, and then the one after the last
    losses: dict[str, list[float]]  # by `target` and `bench`: the mean of each column
    curves: dict[str, list[float]]  # by `outputs`, `gradients` and so on: the largest of each column
    layers: dict[str, list[float]]  # the same for each layer's gradients, in the model's order
    measure: str = "distance"  # what `curves` and `layers` hold: the relative L2 distance, or for one run the `norm`


@dataclass(frozen=True, slots=True)
class Coverage:
    """How many rows were compared. Each row of the target counts in one of the fields other than `bench_only`."""

    compared: int = 0
    target_only: int = 0
    bench_only: int = 0
    unreadable: int = 0

    def __add__(self, other: "Coverage") -> "Coverage":
        return Coverage(*map(operator.add, astuple(self), astuple(other)))


@dataclass(slots=True)
class Summary:
    """The outcome for one table, or for a whole run."""

    findings: list[Finding] = field(default_factory=list)  # likeliest first
    coverage: Coverage = Coverage()
    rows: Counter[Verdict] = field(default_factory=Counter)
    incomplete: list[str] = field(default_factory=list)  # what should have been compared and could not be
    unmatched: list[str] = field(default_factory=list)  # what only one side has
    warnings: list[str] = field(default_factory=list)  # why rows that have a partner were not passed
    notes: list[str] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)  # those in which the two runs differ
    layouts: list[str] = field(default_factory=list)  # how each side was put together, if they are no twins
    controls: list[str] = field(default_factory=list)  # what the control runs measured, or why one was not used
    effects: list[str] = field(default_factory=list)  # how far the last results lie apart
    repeatability: list[str] = field(default_factory=list)  # where two runs with one set-up first differ
    next_steps: list[str] = field(default_factory=list)  # the experiments that would decide the undecided rows
    suspects: list[Cause] = field(default_factory=list)  # of a whole run: the cause behind each finding
    rank_groups: list[RankGroup] = field(default_factory=list)
    course: Course | None = None  # of monitored runs
    has_bench: bool = True  # one monitored run can be checked without

    @property
    def verdict(self) -> Verdict:
        if self.incomplete or self.findings:
            return Verdict.ERROR
        return worst([*+self.rows, Verdict.WARNING if self.unmatched else Verdict.PASS])


@dataclass(slots=True)
class Table:
    """The comparison of one step of one rank, or of one step of two logical runs."""

    place: Place
    target: Path | None
    bench: Path | None
    mode: Mode
    calls: list[CallPair] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)  # those that entered in this table
    summary: Summary = field(default_factory=Summary)
    absent: list[str] = field(default_factory=list)  # what could not be compared, where no row can say so
    bench_calls: list[Call] = field(default_factory=list)  # all of them, in the bench's order
    bench_only_calls: list[Call] = field(default_factory=list)
    bench_only_rows: int = 0
    unrepeated: Unrepeated | None = None
    token_effects: list[str] = field(default_factory=list)  # of a logical run: log-probabilities, and the first fork
    is_original_v1: bool = False  # mindstudio-probe 1.x wrote both dumps
    across_frameworks: bool = False
    has_edges: bool = False  # the rows' `makers` were recorded for the forward pass, and not inferred
    can_be_replayed: bool = False  # the target is a PyTorch dump.json

    def rows(self) -> Iterator[Row]:
        return itertools.chain.from_iterable(map(operator.attrgetter("rows"), self.calls))

    def forget_settled_calls(self) -> None:
        """Stop listing the calls that only the target makes if all their rows pass, as those of mere copies do."""
        if {row.verdict for row in self.rows() if not row.bench} == {Verdict.PASS}:
            unmatched = self.summary.unmatched
            self.summary.unmatched = [text for text in unmatched if not text.startswith("only the target has")]
