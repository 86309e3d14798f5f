"""Walking one table's calls in the order in which they ran, and marking each error as introduced or inherited."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from msprobe.comparison.checkpoints.stored_weight import is_absent
from msprobe.comparison.results import CallPair, Cause, Evidence, Kind, Row, Verdict
from msprobe.diagnosis import rules
from msprobe.diagnosis.case import Case, Judgement, Link, Outcome
from msprobe.diagnosis.checkpoints.weight_rules import judge_lone_and_drifted_weights
from msprobe.diagnosis.checks import forms, one_sided, other_arguments, ties
from msprobe.diagnosis.checks.layouts import judge_proven_faults, with_layout_fault
from msprobe.diagnosis.checks.routing import judge_routed_modules
from msprobe.diagnosis.checks.updates import WeightHistory
from msprobe.diagnosis.checks.weights import Weights
from msprobe.diagnosis.control_limits import measured_limit
from msprobe.diagnosis.cross_rank import CrossRankErrors
from msprobe.diagnosis.cross_rank_rules import judge_by_other_ranks, judge_hidden_drift, may_be_sent, may_mix_ranks
from msprobe.diagnosis.dataflow.origins import Origins
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.dataflow.traces import UNBOUNDED, Carried, Recent, Trace, carried_from, trimmed
from msprobe.diagnosis.isolation.judge import judge_isolated_modules
from msprobe.diagnosis.noise.operands import evidence_of, find_mismatch, operand_of
from msprobe.diagnosis.reductions.judge import RULE as WRONG_REDUCTION
from msprobe.diagnosis.reductions.optimizer_steps import OptimizerSteps
from msprobe.diagnosis.suspects import CauseTracker
from msprobe.diagnosis.tolerances import CLEAR
from msprobe.dump.model import Call, Format, Mode, Phase, Role, Tensor, checksums_compare, dtype_of
from msprobe.operators.arguments import is_ignored, is_mask
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of, find_operator, mixes_ranks


@dataclass(slots=True)
class CarriedError:
    """What earlier steps leave to a step, through the weights, the optimizer's state and caches."""

    recent: Recent = field(default_factory=Recent)
    history: WeightHistory = field(default_factory=WeightHistory)
    cause: Cause | None = None


def diagnose_table(sides: Sides, earlier_steps: CarriedError, other_ranks: CrossRankErrors | None) -> CarriedError:
    """Set each row's verdict, and list the calls that introduce an error. Return what is left to later steps."""
    walk = _TableWalk(sides, earlier_steps, other_ranks)
    for position, pair in enumerate(sides.calls):
        walk.judge_call(position, pair)
    return walk.finish()


class _TableWalk:
    def __init__(self, sides: Sides, earlier_steps: CarriedError, other_ranks: CrossRankErrors | None) -> None:
        self._sides, self._table, self._earlier, self._peers = sides, sides.table, earlier_steps, other_ranks
        self._origins = Origins(sides, Recent([earlier_steps.recent]))
        self._traces, self._suspects = self._origins.traces, CauseTracker()
        self._by_checksum = sides.table.mode is Mode.CHECKSUM
        self._by_content: dict[tuple[int, int], tuple[Row, Trace]] = {}
        self._scalars: deque[Trace] = deque(maxlen=64)
        self._last_results: dict[bool, Trace] = {}  # of the forward pass, and of the backward pass
        self._position = 0
        self._doubts: list[str] = []  # how the arguments of the call in hand differ in form
        self._has_heard_peers = False
        self._weights = Weights(sides, self._origins, earlier_steps.history, earlier_steps.recent.noise()[0])
        self._update_cause = earlier_steps.cause
        self._optimizer = OptimizerSteps(sides, self._origins, other_ranks)
        known = earlier_steps.cause, other_ranks and other_ranks.shared_cause(WRONG_REDUCTION)
        self._wrong_reduction = next((cause for cause in known if cause and cause.rule == WRONG_REDUCTION), None)

    def judge_call(self, position: int, pair: CallPair) -> None:
        call, origins = pair.target, self._origins
        self._position = position
        if call.is_for_optimizer:
            self._optimizer.judge_next(position, self._judge_row_at)
            return
        if pair.bench is None:
            self._judge_unmatched(pair)
            self._optimizer.gradients.note_call(pair, [])
            return
        self._doubts = [
            f"only the bench has {other_arguments.describe_value(value)}"
            for value in pair.bench_only
            if value.role is Role.INPUT
        ]
        inputs = self._earlier_tensors(pair)
        results: list[Trace] = []
        has_joined = not (self._peers and mixes_ranks(call.operator))
        for row in pair.rows:
            is_result = row.target.is_output
            if is_result and not has_joined and self._peers:
                inputs, has_joined = inputs + self._peers.join_collective(call, inputs), True
            if trace := self._judge_row(pair, row, inputs):
                self._traces[id(row)] = trace
                (results if is_result else inputs).append(trace)
                if is_result and trace.carried and not self._sides.is_enclosed(call):
                    trace.is_result = True
        if results and (not self._sides.is_fully_recorded or call.is_module):
            origins.note_result(call, results)
        if results and results[0].operand and (not call.is_forward or not origins.has_begun_backward):
            self._last_results[not call.is_forward] = results[0]
        self._weights.note_call(pair, results)
        self._optimizer.gradients.note_call(pair, results)

    def finish(self) -> CarriedError:
        table = self._table
        self._suspects.settle(table)
        judge_isolated_modules(self._sides, self._origins.has_earlier_steps)
        one_sided.judge_dtype_outliers(self._sides)
        one_sided.judge_lost_gradients(self._sides)
        one_sided.judge_recomputations(self._sides)
        one_sided.judge_other_losses(self._sides)
        judge_routed_modules(self._sides)
        judge_lone_and_drifted_weights(self._sides)
        if not self._earlier.cause:
            judge_proven_faults(self._sides)
        if self._peers:
            judge_hidden_drift(self._sides, self._peers, self._earlier.cause)
        if self._sides.has_edges or table.mode is Mode.TENSOR:  # statistics lose sight of an error too often
            self._suspects.rank_by_share([trace for _, trace in sorted(self._last_results.items())], table.causes)
        first = next((cause for cause in table.causes if cause.verdict is Verdict.ERROR), None)
        return CarriedError(self._origins.recent, self._weights.history(), self._earlier.cause or first)

    def _earlier_tensors(self, pair: CallPair) -> list[Trace]:
        """Return what a call depends on beside its own inputs: a backward call also uses its forward's tensors."""
        origins = self._origins
        if pair.target.is_forward and origins.has_begun_backward and self._peers and not self._has_heard_peers:
            origins.recent.absorb(self._peers.finished())  # data-parallel training averages gradients unrecorded
            self._has_heard_peers = True
        if pair.target.is_forward or pair.target.phase is Phase.SAVED:
            return []
        origins.has_begun_backward = True
        forward = self._sides.forward_of(pair)
        saved = list(filter(None, map(self._traces.get, map(id, forward.rows)))) if forward else []
        return saved + origins.arriving_gradients(pair) if pair.target.phase is Phase.PARAMETER_GRADIENTS else saved

    def _judge_row_at(self, position: int, row: Row) -> Trace | None:
        """Judge a row of the call at `position`, which may lie ahead of the call in hand."""
        in_hand, self._position = self._position, position
        trace = self._judge_row(self._sides.calls[position], row, [])
        self._position = in_hand
        return trace

    def _judge_unmatched(self, pair: CallPair) -> None:
        if judgement := one_sided.judge_unmatched_call(pair):
            self._blame_new_nan(pair, judgement)

    def _blame_new_nan(self, pair: CallPair, judgement: Judgement) -> None:
        if self._origins.recent.worst_fault is None:
            row = next(row for row in pair.rows if row.target.is_output)
            carried = self._introduce(pair, row, "new_nan", judgement, ())
            self._origins.recent.add(Trace(None, UNBOUNDED, 0.0, carried))

    def _judge_row(self, pair: CallPair, row: Row, inputs: list[Trace]) -> Trace | None:
        if row.bench is None:
            if judgement := one_sided.judge_unmatched_value(pair, row):
                self._blame_new_nan(pair, judgement)
            elif row.target.role is Role.INPUT:
                self._doubts.append(f"only the target has {other_arguments.describe_value(row.target)}")
            return None
        target, bench = row.target.content, row.bench.content
        if target is not bench and row.target.is_output and _is_meaningless(pair.target, row):
            row.is_left_out, row.reason = True, "not compared: this result of the operator may hold anything"
            return None
        if type(target) is Tensor and type(bench) is Tensor:
            trace = self._judge_tensors(pair, row, target, bench, inputs)
        else:
            is_settled = target == bench or row.unreadable or is_absent(row.target)
            trace = None if is_settled else self._judge_non_tensor(pair, row, inputs)
        if row.unreadable:  # its statistics have stood in, or whatever follows would be blamed for its error
            row.verdict, row.reason = Verdict.ERROR, row.unreadable
        return trace

    def _judge_tensors(
        self, pair: CallPair, row: Row, target: Tensor, bench: Tensor, inputs: list[Trace]
    ) -> Trace | None:
        call, key = pair.target, (id(target), id(bench))
        is_new = row.target.is_output and not call.is_module
        is_unread = call.is_forward and not is_new and is_ignored(call, row.target) and target.shape == bench.shape
        earlier, trace = (None, None) if is_new else self._by_content.get(key, (None, None))
        if earlier and trace and (earlier.deviation is row.deviation or earlier.deviation == row.deviation):
            self._show_inherited(row, trace)
        elif is_unread:
            if row.deviation and (row.deviation.differing or row.deviation.nonfinite_mismatches):
                row.is_left_out, row.reason = True, "not compared: the call does not use these values"
            return None
        else:
            trace = (
                self._written_before(row)
                or self._receive(pair, row)
                or self._judge_new_tensors(pair, row, target, bench, inputs)
            )
            if trace is None:
                return None
            self._by_content[key] = row, trace
        if self._peers and may_be_sent(call, row):
            self._peers.send(row, trace)
        if (
            (target.requires_grad is not bench.requires_grad or target.dtype != bench.dtype)
            and row.verdict is Verdict.PASS
            and (remark := _side_remark(target, bench, self._sides.is_checkpointed(pair)))
        ):
            row.verdict, row.reason = Verdict.WARNING, remark
        return None if is_unread else trace

    def _written_before(self, row: Row) -> Trace | None:
        trace = self._weights.written_before(row)
        if trace:
            self._show_inherited(row, trace)
        return trace

    def _receive(self, pair: CallPair, row: Row) -> Trace | None:
        if not (self._peers and row.deviation and row.deviation.differing):
            return None
        if row.target.role is not Role.INPUT and family_of(pair.target.operator) is not Family.COLLECTIVE:
            return None
        if trace := self._peers.receive(row):
            self._show_inherited(row, trace)
            self._origins.recent.add(trace)
        return trace

    def _judge_new_tensors(
        self, pair: CallPair, row: Row, target: Tensor, bench: Tensor, inputs: list[Trace]
    ) -> Trace | None:
        origins, call = self._origins, pair.target
        operand, mismatch = operand_of(row), find_mismatch(row, target, bench, self._by_checksum)
        is_exactly_checked = self._by_checksum and checksums_compare(target, bench)
        if not mismatch and row.deviation is None and not is_exactly_checked:
            row.verdict, row.reason = Verdict.WARNING, "not checked: its values were not recorded on both sides"
            return None
        differs = mismatch or (operand and operand.rms and not is_exactly_checked)
        is_other_kernel = pair.bench is not None and pair.bench.operator != call.operator
        if differs and (forms.are_masks_in_other_forms(row) or (is_other_kernel and is_mask(call, row.target))):
            self._mark_undecided(
                row, f"not checked: a mask in two forms, {other_arguments.describe_contrast(pair, row)}"
            )
            return None
        is_own = row.target.is_output and not call.is_module
        is_mixed = target.dtype != bench.dtype and operand is not None
        if not differs and not (operand and operand.deviation.is_partial):
            if self._suspects:
                case = Case(pair, row, operand, None, Link.RESULT, inputs)
                self._suspects.pass_on(
                    case if is_own else origins.case_of_earlier_tensor(pair, row, operand, None, inputs)
                )
            if operand is None and row.target.is_output and row.deviation and row.deviation.is_partial:
                # Statistics of indices can agree although rounding has tipped some of them.
                origins.recent.add(Trace(None, 0.0, max([parent.noise for parent in inputs], default=0.0)))
            return Trace(operand, 0.0, 0.0, (), is_mixed)

        build = origins.case_of_result if is_own else origins.case_of_earlier_tensor
        ruling = self._optimizer.rulings.get(id(row))
        case = ruling.case if ruling else build(pair, row, operand, mismatch, inputs)
        if earlier := self._weights.earlier_fault(row):
            case.parents = [*case.parents, earlier]
        case.carried, case.doubts = carried_from(case.parents), self._doubts if case.link is Link.RESULT else ()
        if ruling:
            rule, judgement = WRONG_REDUCTION, ruling.judgement
        elif update := self._weights.update_of(row):
            case.operand = operand and operand._replace(is_uneven=True)
            rule, judgement = "other_update", update
        else:
            rule, judgement = rules.judge(case) if differs else ("", rules.EXPLAINED)
            if judgement is not rules.EXPLAINED and (tie := self._sides.hidden_ties.get(id(row))):
                rule, judgement = ties.after_a_hidden_tie(case, tie) or (rule, judgement)
            if judgement is not rules.EXPLAINED and case.link is Link.UNTRACED and origins.has_begun_backward:
                reduced = self._optimizer.judge_as_gradient(case, judgement, self._position, self._judge_row_at)
                rule, judgement = reduced or (rule, judgement)
        peers = self._peers if self._peers and not ruling and may_mix_ranks(case, self._sides) else None
        if peers and judgement.outcome in (Outcome.UNDECIDED, Outcome.SUSPECT, Outcome.FAULT):
            judgement = judge_by_other_ranks(case, judgement, peers)
        trace = self._apply(case, rule, judgement)
        if peers and trace.carried:
            peers.model_parallel.show(row, trace)
        trace.is_mixed |= is_mixed
        if is_own or not (case.link is Link.WEIGHT or (case.link is Link.VIEW and not trace.carried)):
            origins.recent.add(trace, is_gradient=not call.is_forward)
        if operand and operand.size == 1:
            self._scalars.append(trace)
        return trace

    def _apply(self, case: Case, rule: str, judgement: Judgement) -> Trace:
        """Give the row the verdict that a rule found. Return what later rows need to know of it."""
        row, operand, limit, outcome = case.row, case.operand, case.limit, judgement.outcome
        error = UNBOUNDED
        if operand and limit and not case.mismatch:
            error = (
                operand.error * operand.scale / limit.scale
                if operand.scale
                else min(operand.rms / (limit.scale or 1e-300), 1e3)
            )
            row.allowed = limit.passing / operand.scale if operand.scale else None
            if row.noise and operand.scale and (measured := measured_limit(case)):
                row.allowed = measured / operand.scale
        if (own := row.own_error) and judgement.evidence is own.evidence and own.target.allowed:
            row.allowed = own.explained + own.target.allowed
        noise, is_mixed, follows_result = 0.0, False, False
        for parent in case.parents:
            noise = parent.noise if parent.noise > noise else noise
            is_mixed |= parent.is_mixed
            follows_result |= parent.is_result
        carried = self._suspects.pass_on(case) if case.carried or self._suspects else ()
        is_explained = outcome is Outcome.EXPLAINED
        is_quiet = is_explained or outcome is Outcome.UNDECIDED
        is_partial = operand is not None and operand.deviation.is_partial
        # There is one finding for all weights, and one for all sums of gradients.
        shared = self._update_cause if self._update_cause and judgement.kind is Kind.UPDATE else None
        if rule == WRONG_REDUCTION and not is_explained:
            shared = self._wrong_reduction
        if shared:
            carried, is_quiet = (Carried(shared, 0.0),), True
            shared.inherit(row, self._table.place)
        elif not is_quiet:
            carried = self._introduce(case.pair, row, rule, judgement, carried, case)
        elif not is_explained:
            row.verdict, row.reason, row.is_undecided = Verdict.WARNING, judgement.reason, True
        if is_quiet and not carried and error < UNBOUNDED:
            noise = max(error, noise) if is_partial else error
        if operand and is_partial and case.link is not Link.WEIGHT:
            # Statistics show a random part of the true error, so the noise of its ancestors still counts.
            noise = max(
                noise, operand.dtype.epsilon / 2, self._origins.recent.noise()[0] if case.link is Link.UNTRACED else 0
            )
            operand = operand.with_unseen(noise)
        trace = Trace(operand, error, noise, carried, is_mixed)
        # A view of a result is as final as the result, which now counts as read.
        trace.is_result = follows_result and case.link is not Link.RESULT
        if carried:
            if is_explained:
                self._show_inherited(row, trace)
            self._suspects.watch(trace)
        return trace

    def _show_inherited(self, row: Row, trace: Trace) -> None:
        """Mark the row as inherited, unless the cause's error has faded below the noise."""
        if trace.carried and trace.error > CLEAR * trace.noise + (trace.operand.dtype.epsilon if trace.operand else 0):
            trace.carried[0].cause.inherit(row, self._table.place)

    def _judge_non_tensor(self, pair: CallPair, row: Row, inputs: list[Trace]) -> Trace | None:
        judgement = other_arguments.judge_argument(pair, row, self._sides)
        if judgement is None:
            return None
        is_result, recent = row.target.is_output, self._origins.recent
        if found := other_arguments.find_source_of_number(row, [*self._scalars, *(inputs if is_result else ())]):
            source, error = found
            trace = Trace(source.operand, error, source.noise, source.carried)
            self._show_inherited(row, trace)
            return trace
        # Sizes follow from shapes and from the counts of tipped ties. Any other argument was typed.
        are_sizes = all(other_arguments.is_size(value.content) for value in (row.target, row.bench) if value)
        earlier = [trace for trace in recent.traces if trace.error == UNBOUNDED] if are_sizes else []
        if carried := carried_from([*earlier, *(inputs if is_result else ())]):
            carried[0].cause.inherit(row, self._table.place)
            return Trace(None, UNBOUNDED, 0.0, carried)
        if judgement.outcome is Outcome.UNDECIDED:
            self._mark_undecided(row, judgement.reason)
            return None
        trace = Trace(
            None, UNBOUNDED, 0.0, self._introduce(pair, row, "other_argument", judgement, carried_from(inputs))
        )
        self._suspects.watch(trace)
        return trace

    def _mark_undecided(self, row: Row, reason: str) -> None:
        row.verdict, row.reason = Verdict.WARNING, reason
        if not row.target.is_output:
            self._doubts.append(f"{row.target.slot}: {reason.removeprefix('not checked: ')}")

    def _introduce(
        self,
        pair: CallPair,
        row: Row,
        rule: str,
        judgement: Judgement,
        carried: Sequence[Carried],
        case: Case | None = None,
    ) -> tuple[Carried, ...]:
        """Make the row a cause. Return all that it now carries."""
        judgement = with_layout_fault(row, judgement)
        verdict = Verdict.WARNING if judgement.outcome is Outcome.EXCUSED else Verdict.ERROR
        evidence = judgement.evidence or (Evidence.CHECKSUMS if self._by_checksum else evidence_of(row))
        culprit = judgement.culprit or pair.target
        if drift := self._peers and self._peers.replicas.describe_drift(row):
            judgement = judgement._replace(reason=f"{judgement.reason}; {drift}")
        if culprit.may_depend_on_scale and row.target.is_output:
            hint = "it reads a tensor that carries the loss scale, which may matter, as in clipping before unscale_"
            judgement = judgement._replace(reason=f"{judgement.reason}; {hint}")
        cause = Cause(
            self._table.place, self._position, culprit, row, judgement.kind, judgement.reason, verdict, rule, evidence
        )
        parents = case.parents if case else ()
        if case and case.limit and case.link is Link.RESULT and case.limit.scale:
            cause.error_in = case.limit.inherited / case.limit.scale
        if judgement.kind is Kind.UPDATE:
            self._update_cause = cause
        elif rule == WRONG_REDUCTION:
            self._wrong_reduction = cause
            if self._peers:
                self._peers.share_cause(cause)
        self._table.causes.append(cause)
        row.verdict, row.reason, row.cause = verdict, judgement.reason, cause
        # In the other formats a graph or a name has said that two tensors are the same one, in the same form.
        may_be_form = judgement.outcome is Outcome.SUSPECT and self._table.place.format is Format.RECORDS
        self._suspects.add(cause, carried, is_provisional=may_be_form)
        own = Carried(cause, max([parent.error for parent in parents if parent.error < UNBOUNDED], default=0.0))
        return trimmed(sorted([own, *carried], key=lambda each: each.cause.verdict is not Verdict.ERROR))


def _is_meaningless(call: Call, row: Row) -> bool:
    meaningless = find_operator(call.operator).meaningless
    return bool(meaningless) and call.is_forward and row.target.slot in {f"output.{n}" for n in meaningless}


def _side_remark(target: Tensor, bench: Tensor, is_checkpointed: bool) -> str:
    """Say what is worth a warning although the values agree."""
    # A reentrant checkpoint makes its first run without gradients.
    if {target.requires_grad, bench.requires_grad} == {True, False} and not is_checkpointed:
        return f"requires_grad is {target.requires_grad} against {bench.requires_grad}"
    if target.dtype != bench.dtype and dtype_of(target).is_exact != dtype_of(bench).is_exact:
        return f"{target.dtype} against {bench.dtype}, with equal values"
    return ""
