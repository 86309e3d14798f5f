"""Running the rules over each rank of a run, and keeping the first event of each kind."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from msprobe.comparison.results import Kind, Verdict
from msprobe.diagnosis.long_runs.events import STAGES, Event
from msprobe.diagnosis.long_runs.single_run.collapse import CollapseRule
from msprobe.diagnosis.long_runs.single_run.drift import check_replicas
from msprobe.diagnosis.long_runs.single_run.nonfinite import NonfiniteRule, ScalerRule
from msprobe.diagnosis.long_runs.single_run.spikes import SpikeRule
from msprobe.diagnosis.long_runs.single_run.stretches import as_stretches, step_blocks
from msprobe.dump.curves.model import Block, Curves, Ranks

OnBlock = Callable[[int, Block], None]


class RunCheck(NamedTuple):
    events: list[Event]  # the earliest first. One whose verdict is `pass` is only worth a note
    replicas: int  # the parameters that several ranks were found to hold


@np.errstate(all="ignore")
def check_ranks(ranks: Ranks, on_block: OnBlock = lambda rank, block: None) -> RunCheck:
    """Judge a run, and pass each block of each rank to `on_block`."""
    events = [event for rank, curves in ranks.items() for event in _check_rank(rank, curves, on_block)]
    drift, replicas = check_replicas(ranks)
    firsts: dict[tuple[Kind, Verdict], Event] = {}
    for event in sorted([*events, *filter(None, [drift])], key=_causes_first):
        firsts.setdefault((event.kind, event.verdict), event)
        if (event.kind, event.verdict) == (Kind.NONFINITE, Verdict.ERROR):
            break  # all that comes later follows from it
    fault_step = min((each.step for each in firsts.values() if each.verdict is Verdict.ERROR), default=np.inf)
    kept = [each for each in firsts.values() if each.verdict is not Verdict.PASS or each.step < fault_step]
    return RunCheck(kept, replicas)


def _check_rank(rank: int, curves: Curves, on_block: OnBlock) -> Iterator[Event]:
    description = curves.description

    def read_blocks() -> Iterator[Block]:
        for steps in step_blocks(description.steps, len(description.channels)):
            on_block(rank, block := curves.read(steps))
            yield block

    rules = [rule(rank) for rule in (NonfiniteRule, ScalerRule, SpikeRule, CollapseRule)]
    seen: set[str] = set()
    for stretch in as_stretches(description, read_blocks()):
        for rule in list(rules):
            for event in rule.check(stretch):
                if event.verdict is Verdict.ERROR:
                    rules.remove(rule)
                if event.rule not in seen:
                    seen.add(event.rule)
                    yield event


def _causes_first(event: Event) -> tuple[int, ...]:
    """Order the forward pass by rank, because one pipeline stage's output is the batch of the next."""
    step, *within = event.running_order
    is_forward = STAGES[event.channel.key.quantity] in ("data", "forward")
    return step, not is_forward, (event.rank or 0) * is_forward, event.kind is not Kind.NONFINITE, *within
