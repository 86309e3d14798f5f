"""`compare --replay` with one dump: the bench of each call is that call, computed again in float64."""

from collections.abc import Generator
from dataclasses import replace

from msprobe.comparison.order import causal_order
from msprobe.comparison.plan.dump_pairs import DumpPair, plan_comparison
from msprobe.comparison.request import Request
from msprobe.comparison.results import CallPair, Cause, Evidence, Kind, Row, Table, Verdict
from msprobe.core.errors import UserError
from msprobe.diagnosis.findings.summarize import Review, Tally
from msprobe.dump.model import Call, Format, Mode, Phase, Role, Tensor, Value
from msprobe.dump.read.find_dumps import find_dumps
from msprobe.replay.outcomes import OutputCheck, PhaseCheck, ReplayOptions, Status
from msprobe.replay.recorded_calls import read_calls
from msprobe.replay.workers import Replayer

_VERDICTS = {Status.PASS: Verdict.PASS, Status.ERROR: Verdict.ERROR}


class SingleDumpRun:
    """Produces result tables and a summary as the pipeline's `Run` does, from one dump."""

    def __init__(self, request: Request, review: Review) -> None:
        layout = find_dumps(request.target)
        if (found := layout.files[0].format) is not Format.RECORDS:
            raise UserError(f"{request.target} holds {found.value}", "only a dump.json can be replayed")
        self._plan = plan_comparison(layout, layout, request.ranks, request.steps)
        self._replayer, self._tally = Replayer(ReplayOptions(with_measurements=True), request.jobs), Tally(review)
        self.summary = self._tally.summary
        self.summary.notes.append("there is no bench: each call was compared with itself, in float64 on the CPU")

    def tables(self) -> Generator[Table, None, None]:
        with self._replayer:
            for pair in self._plan.pairs:
                self._tally.add(table := self._replay_dump(pair))
                yield table
        self.summary.unmatched[:0] = self._plan.skipped
        self._tally.finish()

    def _replay_dump(self, pair: DumpPair) -> Table:
        table = Table(pair.place, pair.target, None, Mode.TENSOR, absent=list(self._plan.stale))
        try:
            if pair.target is None:
                raise UserError(pair.missing or "", remedy="choose other steps and ranks")
            dump, recorded = read_calls(pair.target)
            if dump.mode is not Mode.TENSOR:
                remedy = 'record with the task "tensor", or check the device on made-up inputs with run_ut'
                raise UserError(f"{pair.target} holds no tensors", remedy)
        except UserError as error:
            if len(self._plan.pairs) == 1:
                raise
            table.absent.append(error.cause)
            return table
        table.can_be_replayed = True
        checks = dict(zip(((c.operator, c.number) for c in recorded), self._replayer.check(recorded), strict=True))
        unused = {(c.operator, c.number, Phase.BACKWARD): c.unused_gradients for c in recorded}
        skipped = []
        for call in dump.calls:
            outcome = checks.get((call.operator, call.number), {}).get(call.phase)
            if slots := unused.get((call.operator, call.number, call.phase)):
                call.values = [value for value in call.values if value.slot not in slots]
            table.calls.append(_pair_with_reference(call, outcome) if outcome else CallPair(call, None, [], []))
            if outcome and outcome.status is Status.SKIP:
                skipped.append(f"{call.name}: {outcome.reason}")
            elif outcome and outcome.remark and outcome.remark[0] is Status.ERROR:
                table.absent.append(f"{call.name}: {outcome.remark[1]}")
        for position, judged in enumerate(causal_order(table.calls)):
            outcome = checks.get((judged.target.operator, judged.target.number), {}).get(judged.target.phase)
            for output in outcome.outputs if outcome else ():
                if output.status is Status.ERROR:
                    _add_cause(table, position, judged, output)
        table.summary.unmatched += [*dump.skipped, *skipped]
        table.absent += filter(None, [dump.damage])
        if not any(row.bench for row in table.rows()):
            table.absent.append("no call could be replayed: record at level L1 or mix, with inputs and outputs")
        return table


def _pair_with_reference(call: Call, outcome: PhaseCheck) -> CallPair:
    outputs, rows = {output.slot: output for output in outcome.outputs}, []
    for value in call.values:
        if value.role is not Role.OUTPUT or type(value.content) is not Tensor:
            continue
        if output := outputs.get(value.slot):
            verdict = _VERDICTS.get(output.status, Verdict.WARNING)
            row = Row(value, None, verdict=verdict, reason=output.reason, allowed=output.allowed)
        else:
            reason = f"not checked: {outcome.reason or 'it has no reference'}"
            row = Row(value, None, verdict=Verdict.WARNING, reason=reason)
        if output and output.measurements:
            reference, difference, *_ = output.measurements
            reference = reference._replace(dtype=value.content.dtype, requires_grad=value.content.requires_grad)
            row.bench = Value(f"{value.name} in float64", value.slot, value.role, reference)
            row.difference, row.deviation = difference, difference.deviation
        rows.append(row)
    return CallPair(call, replace(call, values=[row.bench for row in rows if row.bench]), rows, [])


def _add_cause(table: Table, position: int, pair: CallPair, output: OutputCheck) -> None:
    row = next(row for row in pair.rows if row.target.slot == output.slot)
    kind = Kind.NONFINITE if output.is_nonfinite else None
    row.cause = cause = Cause(table.place, position, pair.target, row, kind, output.reason, rule="replay")
    cause.evidence, cause.error_in = Evidence.REPLAY, 0.0
    cause.wrong_side, cause.replay = "target", "it is wrong for its own inputs"
    if output.measurements:
        cause.pattern, cause.error_map = output.measurements.pattern, output.measurements.error_map
    table.causes.append(cause)
