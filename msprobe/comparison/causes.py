"""Following error through a run, to tell the calls that introduce it from those that inherit it."""

import math
from dataclasses import dataclass, field

from msprobe.comparison import judge
from msprobe.comparison.arguments import computed_error, may_be_spelling
from msprobe.comparison.exchange import Exchange
from msprobe.comparison.expectation import Handed, expect_output, expect_stranger, expect_weight, explain
from msprobe.comparison.flips import excuse_flip, is_reordered
from msprobe.comparison.judge import Mismatch, Remark
from msprobe.comparison.lineage import ANY, Lineage, Trace, fingerprint
from msprobe.comparison.one_sided import Detours, find_stray_dtypes, makes_nan
from msprobe.comparison.order import causal_order
from msprobe.comparison.results import CallPair, Cause, Kind, Row, Table, Verdict
from msprobe.comparison.sensitivity.operands import Operand
from msprobe.comparison.tolerance import AFTER_A_FAULT, MARGIN, UNSEEN_GAIN, drift_ceiling
from msprobe.core.dtypes import FLOAT32, coarser
from msprobe.dump.model import Call, Format, Mode, OperatorValue, Phase, Role, Tensor
from msprobe.operators.arguments import is_ignored, is_weight
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of, mixes_ranks

_NOISE_ONLY = 0.01  # a gradient that passes with this relative error is mostly rounding: its terms cancelled


@dataclass(slots=True)
class Legacy:
    """What earlier steps leave to a step, through the weights."""

    ambient: float = 0.0
    cause: Cause | None = None
    noise_fed: set[str] = field(default_factory=set)  # parameters whose gradient was nothing but rounding

    def joined(self, other: "Legacy") -> "Legacy":
        """Ranks share their weights, so each inherits from all."""
        return Legacy(max(self.ambient, other.ambient), self.cause or other.cause, self.noise_fed | other.noise_fed)


def trace_errors(table: Table, past: Legacy, peers: Exchange | None) -> tuple[Legacy, Lineage]:
    """Give each row its verdict, and the table its causes. Returns what it leaves to later steps and other ranks."""
    if peers:
        peers.start_rank()
    tracer = _Tracer(table, past, peers)
    for position, pair in enumerate(causal_order(table.calls)):
        if table.place.format is Format.LOOSE:  # nothing says that one tensor was computed from another
            tracer.lineage = Lineage()
        tracer.judge(position, pair)
    first = next((cause for cause in table.causes if cause.verdict is Verdict.ERROR), None)
    return Legacy(tracer.lineage.ambient, past.cause or first, tracer.noise_fed), tracer.lineage


class _Tracer:
    """Judges the calls of one table in the order in which they ran."""

    def __init__(self, table: Table, past: Legacy, peers: Exchange | None) -> None:
        self.lineage = Lineage(past.ambient)
        self.noise_fed: set[str] = set()
        self._table, self._past, self._peers = table, past, peers
        self._checksums = table.mode is Mode.CHECKSUM
        self._forwards: dict[tuple[str, int], Handed] = {}
        self._latest_backward: dict[str, Handed] = {}
        self._sign_flips: dict[int, int] = {}  # by size, of the forward's outputs
        self._after_backward = False
        self._noise_rms = 0.0  # the largest absolute error of a gradient that is nothing but rounding
        self._parameters = {
            id(row.target.content): f"{pair.target.operator}.{row.target.slot.partition('.')[2]}"
            for pair in table.calls
            if pair.target.is_module
            for row in pair.rows
            if row.target.role is Role.PARAMETER
        }
        self._coarsest = FLOAT32  # so far: a float32 tensor computed from narrow ones has their rounding
        self._detours = Detours(pair.target for pair in table.calls if pair.bench is None)
        self._bench_detours = Detours(table.bench_only_calls)
        self._strays = find_stray_dtypes(table.calls)
        self._stray_cause: Cause | None = None
        self._position = 0
        self._doubtful: list[Row] = []  # arguments of the call in hand that differ, and may mean the same

    def judge(self, position: int, pair: CallPair) -> None:
        call = pair.target
        self._position, self._doubtful = position, []
        if pair.bench is None:
            self._judge_unmatched(pair)
            return
        inputs: list[Trace] = []
        outputs: list[Trace] = []
        if call.phase is Phase.FORWARD:
            handed = Handed(inputs)
            self._forwards[call.operator, call.number] = Handed(inputs, (), outputs)
            if self._peers and self._after_backward:  # data-parallel training averages gradients unrecorded
                self.lineage.absorb(self._peers.finished)
        elif call.phase is Phase.BACKWARD:
            self._after_backward = True
            forward = self._forwards.get((call.operator, call.number), Handed())
            handed = self._latest_backward[call.operator] = Handed(forward.inputs, inputs, forward.results)
        else:
            handed = self._latest_backward.get(call.operator, Handed())

        ignores_first = any(value.slot.startswith("input.0") and is_ignored(call, value) for value in call.values)
        meeting = self._peers if self._peers and mixes_ranks(call.operator) else None
        for row in pair.rows:
            if row.target.role is Role.OUTPUT:
                if meeting:
                    inputs += meeting.meet(call, inputs)
                    meeting = None
                if trace := self._judge_row(pair, row, handed):
                    outputs.append(trace)
                if id(row) in self._strays and row.verdict is Verdict.PASS:
                    self._judge_stray(pair, row)
            elif ignores_first and row.target.slot.split(".")[:2] == ["input", "0"]:
                self._judge_buffer(pair, row)
            elif trace := self._judge_row(pair, row, None):
                inputs.append(trace)

    def _judge_unmatched(self, pair: CallPair) -> None:
        for row in pair.rows:
            row.verdict, row.reason = Verdict.WARNING, "not checked: the bench has no such call"
        self._blame_new_nan(pair, "this call, which only the target makes,")

    def _blame_new_nan(self, pair: CallPair, subject: str) -> None:
        if makes_nan(pair.target) and not self.lineage.likely_cause(0.0):
            row = next(row for row in pair.rows if row.target.role is Role.OUTPUT)
            reason = f"{subject} gives NaN for finite inputs"
            self.lineage.remember(row, (), self._introduce(pair, row, Trace(None, ANY), reason, Kind.NONFINITE))

    def _judge_row(self, pair: CallPair, row: Row, handed: Handed | None) -> Trace | None:
        """`handed` is None for an input."""
        if row.bench is None:
            why = row.target.remark if type(row.target) is OperatorValue else "the bench's call has no such value"
            self._doubt(row, f"not checked: {why}")
            if row.unreadable:
                row.verdict, row.reason = Verdict.ERROR, row.unreadable
            elif type(row.target) is OperatorValue and row is pair.rows[-1] and not _has_checked_output(pair):
                self._blame_new_nan(pair, "it has no ground truth, and")
            return None
        target, bench = row.target.content, row.bench.content
        if row.unreadable:
            return self._unreadable(pair, row, handed)
        if type(target) is not Tensor or type(bench) is not Tensor:
            return None if target == bench else self._judge_other(pair, row, handed)

        seen = judge.judge_tensors(row, target, bench, self._checksums)
        if type(seen) is Remark:
            row.verdict, row.reason = seen
            trace = None
        else:
            key = fingerprint(target, bench)
            trace = self.lineage.recall(row, key) or self._receive(pair, row, key)
            if trace is not None and (trace.level == ANY) == (seen is not None):
                self._repeat(row, trace)
                trace = trace.reshaped(target.shape)
            else:
                trace = self._judge_new(pair, row, target, bench, seen, handed)  # type: ignore[arg-type]
                self.lineage.remember(row, key, trace, spreads=not _is_uninitialized(trace.cause))
            if pair.target.phase is Phase.PARAMETER_GRADIENTS:
                self._note_noisy_gradient(pair.target, row, trace)
            if self._peers and _may_be_sent(pair.target, row):
                self._peers.send(row, key, trace)
        if row.verdict is Verdict.PASS and (remark := judge.side_remark(target, bench)):
            row.verdict, row.reason = Verdict.WARNING, remark
        return trace

    def _receive(self, pair: CallPair, row: Row, key: tuple[object, ...]) -> Trace | None:
        if self._peers and (row.target.role is Role.INPUT or family_of(pair.target.operator) is Family.COLLECTIVE):
            if trace := self._peers.receive(row, key):
                self.lineage.remember(row, key, trace)
            return trace
        return None

    def _judge_new(
        self, pair: CallPair, row: Row, target: Tensor, bench: Tensor, mismatch: Mismatch | None, handed: Handed | None
    ) -> Trace:
        """For a tensor that no earlier row holds."""
        deviation, dtype = row.deviation, judge.coarser_dtype(target, bench)
        operand = None if deviation is None or dtype.is_exact else Operand(deviation, dtype, bench.shape)
        if mismatch is None and (operand is None or not operand.deviation.rms):
            return Trace(operand, 0.0)
        if handed is not None and family_of(pair.target.operator) is Family.UNINITIALIZED:
            level = ANY if mismatch or operand is None else operand.error
            return self._introduce(pair, row, Trace(operand, level), "not checked: uninitialised memory", excused=True)
        if mismatch is not None:
            return self._judge_mismatch(pair, row, Trace(operand, ANY), mismatch, handed)
        assert operand
        self._coarsest = coarser(self._coarsest, dtype)
        return self._judge_size(pair, row, operand, handed)

    def _judge_mismatch(
        self, pair: CallPair, row: Row, trace: Trace, mismatch: Mismatch, handed: Handed | None
    ) -> Trace:
        if handed is None and self._is_weight(pair, row):
            return self._judge_weights(pair, row, trace, mismatch.reason, mismatch.kind)
        sees_all = handed is not None and bool(handed.traces()) and not _hides_work(pair)
        cause = _worst_cause(handed) or (None if sees_all else self.lineage.likely_cause(_reach(mismatch)))
        is_nonfinite = mismatch.kind is Kind.NONFINITE
        if cause and (cause.verdict is Verdict.ERROR or not is_nonfinite or _is_uninitialized(cause)):
            return self._inherit(row, trace, cause)
        if handed and not self._checksums and trace.operand is None and mismatch.kind is None:
            noise = self.lineage.ambient if row.deviation and row.deviation.is_partial else 0.0
            if excuse := excuse_flip(pair.target, row, _operands(handed), noise):
                return self._introduce(pair, row, trace, excuse, excused=True)
        return self._introduce(pair, row, trace, mismatch.reason, mismatch.kind)

    def _judge_size(self, pair: CallPair, row: Row, operand: Operand, handed: Handed | None) -> Trace:
        call, lineage = pair.target, self.lineage
        is_weight = handed is None and self._is_weight(pair, row)
        cause = _worst_cause(handed)
        if operand.deviation.is_partial and not (is_weight or cause):
            # Statistics show a random part of the true error, so the run's level stands in for that of the inputs.
            row.allowed = MARGIN * (lineage.ambient + min(operand.dtype.epsilon, FLOAT32.epsilon))
            if operand.error <= min(row.allowed, lineage.ambient or math.inf):
                return Trace(operand, operand.error)

        if is_weight:
            expected = expect_weight(operand, lineage.ambient if self._after_backward else self._past.ambient)
        elif handed is None:
            flips = self._sign_flips.get(operand.size, 0) if call.phase is Phase.BACKWARD else 0
            expected = expect_stranger(operand, lineage, flips)
        else:
            expected = expect_output(call, handed, operand, lineage)
        limit = expected.allowance
        share = operand.scale / limit.scale if limit.scale else 1.0
        error = operand.deviation.rms / limit.scale if limit.scale else math.inf
        trace = Trace(operand, min(max(error, operand.spread_error * share), 1e3) * expected.discount)
        row.allowed = limit.limit / share if share else None
        spike = operand.deviation.spike * share

        if cause is not None and handed is not None:
            is_unbounded = any(source.level == ANY for source in handed.traces())
            if is_unbounded or not expected.sees_all or error <= limit.limit * AFTER_A_FAULT:
                return self._inherit_if_it_shows(row, trace, error, spike, cause)
        is_spike = cause is None and spike > expected.spike
        if (error <= limit.limit and not is_spike) or self._is_old_noise(operand, handed):
            return self._accept(pair, row, trace if error <= limit.limit else Trace(operand, 0.0))

        reason = explain(operand, expected, is_spike=error <= limit.limit)
        if is_weight:
            return self._judge_weights(pair, row, trace, reason, None)
        if (not expected.sees_all or _hides_work(pair)) and (earlier := lineage.likely_cause(error)):
            return self._inherit(row, trace, earlier)
        if handed and family_of(call.operator) is Family.STEP:
            noise = lineage.ambient if operand.deviation.is_partial else 0.0
            if excuse := excuse_flip(call, row, _operands(handed), noise):
                return self._introduce(pair, row, trace, excuse, excused=True)
        if handed and is_reordered(pair, row, limit.limit):
            return self._introduce(pair, row, trace, "the same values, and no order was asked for", excused=True)
        return self._introduce(pair, row, trace, reason, handed_error=limit.handed if handed else None)

    def _judge_weights(self, pair: CallPair, row: Row, trace: Trace, reason: str, kind: Kind | None) -> Trace:
        earlier = self._past.cause or (self.lineage.likely_cause(trace.level) if self._after_backward else None)
        if earlier:
            return self._inherit(row, trace, earlier)
        if kind is None and self._parameters.get(id(row.target.content)) in self._past.noise_fed:
            excuse = "its gradient may be nothing but rounding, which an optimizer such as Adam turns into a full step"
            return self._introduce(pair, row, trace, excuse, excused=True)
        return self._introduce(pair, row, trace, reason, kind if kind is Kind.SHAPE else Kind.WEIGHTS)

    def _judge_stray(self, pair: CallPair, row: Row) -> None:
        """Later calls are still judged, against the narrow dtype's rounding."""
        if self._stray_cause:
            self._stray_cause.inherit(row, self._table.place)
            return
        assert row.bench and type(row.target.content) is Tensor and type(row.bench.content) is Tensor
        reason = f"{row.target.content.dtype} against {row.bench.content.dtype}, where most such calls have one dtype"
        self._stray_cause = self._introduce(pair, row, Trace(None, 0.0), reason, Kind.DTYPE).cause

    def _judge_other(self, pair: CallPair, row: Row, handed: Handed | None) -> Trace | None:
        assert row.bench
        target, bench = row.target.content, row.bench.content
        seen = judge.judge_others(row, target, bench)
        if seen is None:
            return None
        if isinstance(seen, Remark):
            self._doubt(row, seen.reason)
            return None
        error = computed_error(target, bench)
        coarsest = max((x.dtype.epsilon for x in _operands(handed)), default=FLOAT32.epsilon)
        if error is not None and error <= MARGIN * (UNSEEN_GAIN * self.lineage.ambient + coarsest):
            return Trace(None, error)
        # Sizes follow from shapes, and computed numbers from tensors; any other argument was typed.
        could_follow = error is not None or all(map(judge.is_size, (target, bench))) or handed is not None
        cause = _worst_cause(handed) or (self.lineage.likely_cause(error or ANY) if could_follow else None)
        if cause:
            return self._inherit(row, Trace(None, ANY), cause)
        if handed is None and (self._table.across_frameworks or may_be_spelling(pair, row)):
            self._doubt(row, f"{seen.reason}, which may be two ways to say the same")
            return None
        return self._introduce(pair, row, Trace(None, ANY), seen.reason, seen.kind if handed is None else None)

    def _judge_buffer(self, pair: CallPair, row: Row) -> None:
        """A tensor whose values the call does not use. They may be leftovers, which are nobody's fault."""
        target, bench = row.target.content, row.bench.content if row.bench else None
        if type(target) is Tensor and type(bench) is Tensor and target.shape == bench.shape and not row.unreadable:
            seen = judge.judge_tensors(row, target, bench, self._checksums)
            is_known = self.lineage.recall(row, fingerprint(target, bench)) is not None
            if not is_known and (type(seen) is Mismatch or (seen is None and row.deviation and row.deviation.rms)):
                row.verdict, row.reason = Verdict.WARNING, "not checked: the call does not use these values"
                return
        self._judge_row(pair, row, None)

    def _unreadable(self, pair: CallPair, row: Row, handed: Handed | None) -> Trace | None:
        """The statistics stand in, or whatever follows would be blamed for this tensor's error."""
        reason, row.unreadable = row.unreadable, None
        assert reason and row.bench
        are_tensors = type(row.target.content) is type(row.bench.content) is Tensor
        trace = self._judge_row(pair, row, handed) if are_tensors else None
        row.verdict, row.reason, row.unreadable = Verdict.ERROR, reason, reason
        if trace and trace.operand:
            return trace._replace(operand=trace.operand.at_least(self.lineage.ambient + trace.operand.dtype.epsilon))
        return trace

    def _is_weight(self, pair: CallPair, row: Row) -> bool:
        if id(row.target.content) in self._parameters:
            return True
        is_forward = pair.target.phase is Phase.FORWARD
        return is_forward and not self._parameters and is_weight(pair.target, row.target)

    def _is_old_noise(self, operand: Operand, handed: Handed | None) -> bool:
        """A gradient of pure rounding that comes back, summed over micro-batches, in clipping or the optimizer."""
        return handed is None and max(operand.deviation.rms, operand.scale) <= MARGIN * self._noise_rms

    def _accept(self, pair: CallPair, row: Row, trace: Trace) -> Trace:
        assert trace.operand
        call, deviation = pair.target, trace.operand.deviation
        if call.phase is Phase.FORWARD and deviation.sign_flips:
            self._sign_flips[trace.operand.size] = max(
                self._sign_flips.get(trace.operand.size, 0), deviation.sign_flips
            )
        self._repeat(row, trace)
        return trace

    def _note_noisy_gradient(self, call: Call, row: Row, trace: Trace) -> None:
        if trace.cause or not trace.operand:
            return
        deviation = trace.operand.deviation
        if deviation.relative_l2 > max(_NOISE_ONLY, 10 * trace.level):
            self.noise_fed.add(f"{call.operator}.{row.target.slot}")
            self._noise_rms = max(self._noise_rms, deviation.rms)
        elif _is_partly_noise(row, trace.operand):
            self.noise_fed.add(f"{call.operator}.{row.target.slot}")

    def _repeat(self, row: Row, trace: Trace) -> None:
        if trace.cause is not None:
            if trace.shows:
                trace.cause.inherit(row, self._table.place)
        elif trace.operand and trace.level > drift_ceiling(self._coarsest):
            row.verdict = Verdict.WARNING
            row.reason = f"not checked: rounding has grown to {trace.level:.1e} here, which would hide a fault"

    def _inherit_if_it_shows(self, row: Row, trace: Trace, error: float, spike: float, cause: Cause) -> Trace:
        assert trace.operand
        quiet = expect_stranger(trace.operand, self.lineage)
        row.allowed = quiet.allowance.limit
        if error > quiet.allowance.limit or (trace.level >= error and spike > quiet.spike):
            return self._inherit(row, trace, cause)
        return trace._replace(cause=cause)

    def _inherit(self, row: Row, trace: Trace, cause: Cause) -> Trace:
        cause.inherit(row, self._table.place)
        return trace._replace(cause=cause, shows=True)

    def _doubt(self, row: Row, reason: str) -> None:
        row.verdict, row.reason = Verdict.WARNING, reason
        if row.target.role is not Role.OUTPUT:
            self._doubtful.append(row)

    def _introduce(
        self,
        pair: CallPair,
        row: Row,
        trace: Trace,
        reason: str,
        kind: Kind | None = None,
        excused: bool = False,
        handed_error: float | None = None,
    ) -> Trace:
        verdict = Verdict.WARNING if excused else Verdict.ERROR
        if self._doubtful and row.target.role is Role.OUTPUT and not excused and (first := self._doubtful[0]).bench:
            kind = Kind.ARGUMENT
            reason = f"{first.target.slot} is {judge.contrast(first.target.content, first.bench.content)}; {reason}"
        culprit = pair.target
        if kind is None and row.target.role is Role.INPUT and row.bench:
            if start := self._detours.start_of(row.target.content):
                culprit, kind = start, Kind.CALLS
                reason += "; it comes from calls that only the target makes, of which this is the first"
            elif start := self._bench_detours.start_of(row.bench.content):
                kind = Kind.CALLS
                reason += f"; the bench's went through {start.name}, a call that the target does not make"
        cause = Cause(self._table.place, self._position, culprit, row, kind, reason, verdict, handed_error)
        self._table.causes.append(cause)
        row.verdict, row.reason, row.cause = verdict, reason, cause
        return trace._replace(cause=cause, shows=True)


def _worst_cause(handed: Handed | None) -> Cause | None:
    tainted = [trace for trace in handed.traces() if trace.cause] if handed else None
    if not tainted:
        return None
    return max(
        tainted, key=lambda t: (t.cause is not None and t.cause.verdict is Verdict.ERROR, t.shows, t.level)
    ).cause


def _operands(handed: Handed | None) -> list[Operand]:
    return [trace.operand for trace in handed.traces() if trace.operand] if handed else []


def _has_checked_output(pair: CallPair) -> bool:
    return any(row.bench for row in pair.rows if row.target.role is Role.OUTPUT)


def _hides_work(pair: CallPair) -> bool:
    """Whether an output may depend on more than the inputs that the record shows."""
    call = pair.target
    return call.phase is Phase.PARAMETER_GRADIENTS or (call.is_module and family_of(call.operator) is Family.OPAQUE)


def _is_partly_noise(row: Row, gradient: Operand) -> bool:
    """Far more elements are off by 0.5% than the L2 error accounts for: the keys' third of a fused attention bias."""
    if row.difference is None:  # without the tensors, any bias may be such
        return len(gradient.shape) == 1 and gradient.deviation.rms > 0
    return 1 - row.difference.within_five_thousandths > max(_NOISE_ONLY, 1000 * row.difference.deviation.relative_l2)


def _may_be_sent(call: Call, row: Row) -> bool:
    """Dumps of modules alone show no sends. There, a pipeline's stage ends with a module that no other encloses."""
    if call.is_module:
        return call.parent is None and row.target.role is Role.OUTPUT
    is_send = family_of(call.operator) is Family.COLLECTIVE and not mixes_ranks(call.operator)
    return is_send and row.target.role is Role.INPUT


def _reach(mismatch: Mismatch) -> float:
    """How loud an earlier cause must be to account for a mismatch. Any error can tip an index or overflow."""
    return ANY if mismatch.kind in (Kind.SHAPE, Kind.DTYPE) else 0.0


def _is_uninitialized(cause: Cause | None) -> bool:
    return cause is not None and family_of(cause.call.operator) is Family.UNINITIALIZED
