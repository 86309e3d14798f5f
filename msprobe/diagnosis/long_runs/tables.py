"""Turning what was found in monitored runs into the `Table`s that every report reads."""

import math
from collections.abc import Iterable
from itertools import groupby

from msprobe.comparison.long_runs.rank_pairs import RankPair
from msprobe.comparison.plan.dump_pairs import Place
from msprobe.comparison.results import CallPair, Cause, Evidence, Row, Table, Verdict
from msprobe.core.statistics.difference import Deviation
from msprobe.diagnosis.long_runs.events import STAGES, Event
from msprobe.diagnosis.long_runs.parting import PairOutcome
from msprobe.diagnosis.long_runs.readings import Readings
from msprobe.dump.curves.model import Channel, Quantity
from msprobe.dump.model import OPTIMIZER_PREFIX, Call, Format, Mode, Phase, Role, Tensor, Value


def table_of_pair(pair: RankPair, outcome: PairOutcome, place: Place, cause: Cause | None) -> Table:
    """Return a row for each tensor. The parting is a new cause, unless it follows from the `cause` on another rank."""
    table = Table(place, pair.target.description.path, pair.bench.description.path, Mode.STATISTICS)
    rows = [_row_of(pair, outcome.readings, column) for column in range(len(pair.columns))]
    channels = [column.channel for column in pair.columns]
    add_rows(table, zip(channels, rows, strict=True))
    by_key = {channel.key: row for channel, row in zip(channels, rows, strict=True)}
    if outcome.parting:
        if cause is None:
            cause = add_cause(table, outcome.parting, by_key[outcome.parting.channel.key], Evidence.CURVES)
        for row in rows:
            if row is not cause.row and _is_beyond_limit(row):
                cause.inherit(row, place)
    for event in outcome.warnings:
        if (row := by_key[event.channel.key]).verdict is Verdict.PASS:
            row.verdict, row.reason = Verdict.WARNING, f"at step {event.step}, {event.reason}"
    return table


def place_of(step: int, rank: int | None, has_several_tables: bool) -> Place:
    label = ("parameters" if rank is None else f"rank{rank}",) if has_several_tables else ()
    return Place(step, rank, label, format=Format.CURVES)


def add_rows(table: Table, rows: Iterable[tuple[Channel, Row]]) -> None:
    """Add rows to a table, with one call for the neighbours that belong together."""
    for (name, operator, phase), own in groupby(rows, lambda each: _call_of(each[0])):
        grouped = [row for _, row in own]
        benches = [row.bench for row in grouped if row.bench]
        target = Call(name, operator, 0, phase, [row.target for row in grouped])
        table.calls.append(CallPair(target, Call(name, operator, 0, phase, benches) if benches else None, grouped, []))


def add_cause(table: Table, event: Event, row: Row, evidence: Evidence) -> Cause:
    """Make an event the cause of one of the table's rows."""
    position, call = next((n, pair.target) for n, pair in enumerate(table.calls) if any(row is r for r in pair.rows))
    place = table.place._replace(step=event.step) if table.place.step != event.step else table.place
    cause = Cause(place, position, call, row, event.kind, event.reason, rule=event.rule, evidence=evidence)
    cause.stage = STAGES[event.channel.key.quantity]
    row.verdict, row.reason, row.cause = Verdict.ERROR, event.reason, cause
    table.causes.append(cause)
    return cause


def value_of(channel: Channel, norm: float | None) -> Value:
    quantity, name, state = channel.key
    slots = {
        Quantity.OUTPUT: "output.0",
        Quantity.GRADIENT: name.rpartition(".")[2],
        Quantity.STATE: f"{name}.{state}",
        Quantity.UPDATE: f"{name}.update",
        Quantity.LOSS: "output.0",
    }
    role = {Quantity.BATCH: Role.INPUT, Quantity.WEIGHT: Role.PARAMETER}.get(quantity, Role.OUTPUT)
    slot = slots.get(quantity, name)
    return Value(
        f"{_call_of(channel)[0]}.{slot}", slot, role, Tensor(f"torch.{channel.dtype}", channel.shape, norm=norm)
    )


def _call_of(channel: Channel) -> tuple[str, str, Phase]:
    """Return the name, operator and phase of a channel's call. A module's are those that a dump gives it."""
    module = ".".join(filter(None, (channel.module, channel.class_name)))
    match channel.key.quantity:
        case Quantity.OUTPUT:
            return f"Module.{module}.forward.0", f"Module.{module}", Phase.FORWARD
        case Quantity.GRADIENT:
            operator = f"{OPTIMIZER_PREFIX}{module}".rstrip(".")
            return f"{operator}.parameters_grad.0", operator, Phase.PARAMETER_GRADIENTS
        case Quantity.STATE | Quantity.UPDATE:
            return "Optimizer.step", "Optimizer.step", Phase.SAVED
    name = {Quantity.BATCH: "Batch", Quantity.WEIGHT: "Weights", Quantity.LOSS: "Loss"}[channel.key.quantity]
    return name, name, Phase.FORWARD


def _row_of(pair: RankPair, readings: Readings, column: int) -> Row:
    own, (target_norm, bench_norm) = pair.columns[column], readings.norms[:, column].tolist()
    row = Row(value_of(own.target or own.channel, target_norm), value_of(own.bench or own.channel, bench_norm))
    step, distance = int(readings.steps[column]), float(readings.distances[column])
    if step < 0 or math.isnan(distance):
        mismatches = int(math.isfinite(target_norm) != math.isfinite(bench_norm))
        row.deviation = Deviation(0.0, 0.0, 0.0, 0.0, 0.0, 0, mismatches, estimated=True) if mismatches else None
        row.is_left_out, row.reason = not mismatches, "not compared: it is not finite, absent, or split in another way"
        return row
    scale = max(target_norm, bench_norm) / math.sqrt(max(readings.elements[:, column].max(), 1))
    rms = distance * scale
    row.deviation = Deviation(
        rms, scale, scale, rms, distance, int(rms > 0), estimated=True, sketched=pair.has_sketches
    )
    allowed = float(readings.allowed[column])
    row.allowed = allowed if math.isfinite(allowed) and allowed > 1e-20 else None
    row.reason = f"as at step {step}"
    return row


def _is_beyond_limit(row: Row) -> bool:
    deviation = row.deviation
    return bool(deviation and (deviation.nonfinite_mismatches or (row.allowed and deviation.relative_l2 > row.allowed)))
