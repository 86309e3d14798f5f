"""Judging rebuilt tables step by step, and adding the verdicts that they state themselves."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from msprobe.comparison.plan.dump_pairs import Place
from msprobe.comparison.results import Row, Table, Verdict
from msprobe.diagnosis.dataflow.sides import Sides
from msprobe.diagnosis.nonfinite.shared_nan import judge_shared_nan
from msprobe.diagnosis.propagation import CarriedError
from msprobe.diagnosis.ranks import StepDiagnosis
from msprobe.dump.model import Mode, Tensor
from msprobe.gate.original.absent_tables import defer_to_absent_tables
from msprobe.gate.original.parse_cells import StatedCells
from msprobe.gate.original.row_names import locate_table
from msprobe.gate.policy_checker import RowFacts
from msprobe.gate.review import facts_of_row


def diagnose_tables(paths: Sequence[Path], rebuild: Callable[[Path, Place], Table | None]) -> Iterator[Table]:
    """Yield the tables, each judged together with those of its run's other ranks and earlier steps.

    `rebuild` is called once for each path, and returns None for a table that needs no diagnosis.
    """
    for run in _group_into_runs(paths):
        earlier_steps, has_earlier_step = CarriedError(), False
        has_several_steps = len({place.step for _, place in run}) > 1
        for _, group in groupby(run, lambda located: located[1].step):
            step = list(group)
            diagnosis = StepDiagnosis(earlier_steps, len(step))
            tables = filter(None, (rebuild(*located) for located in step))
            for sides in diagnosis.judge(Sides(table, None, has_several_steps) for table in tables):
                judge_shared_nan(sides.table)
                defer_to_absent_tables(sides.table, [place.rank for _, place in step], has_earlier_step)
                yield sides.table
            earlier_steps, has_earlier_step = diagnosis.for_later_steps, True


def merge_stated_verdict(row: Row, mode: Mode, stated: StatedCells) -> RowFacts:
    """Return what a policy knows of a judged row. The worse of the diagnosis and the stated verdict counts."""
    facts = facts_of_row(row, mode)
    if facts.sizes and mode is Mode.TENSOR:
        facts = facts._replace(sizes=facts.sizes._replace(max_abs=stated.max_abs, cosine=stated.cosine))
    target, bench = row.target.content, row.bench and row.bench.content
    if facts.verdict.reaches(stated.verdict):
        return facts
    # No size makes up for another `requires_grad`, or for checksums that a spreadsheet program has rounded to one.
    has_other_flag = type(target) is Tensor and type(bench) is Tensor and target.requires_grad != bench.requires_grad
    if stated.verdict is Verdict.ERROR and (has_other_flag or mode is Mode.CHECKSUM):
        facts = facts._replace(sizes=None)
    return facts._replace(verdict=stated.verdict, reason=stated.reason)


def _group_into_runs(paths: Sequence[Path]) -> list[list[tuple[Path, Place]]]:
    """Group the tables by run, in order of steps. A second table for one step and rank belongs to another run."""
    runs: dict[tuple[str, int], list[tuple[Path, Place]]] = {}
    counts: dict[tuple[str, Place], int] = {}
    for path in paths:
        name, place = locate_table(path)
        counts[name, place] = counts.get((name, place), 0) + 1
        runs.setdefault((name, counts[name, place]), []).append((path, place))
    return [sorted(run, key=lambda located: located[1].step or 0) for run in runs.values()]
