"""Counting a table's rows, and adding tables up to a run."""

import re
from collections import Counter
from collections.abc import Callable

from msprobe.comparison.findings import Ranking, describe_causes
from msprobe.comparison.rank_groups import RankGroups
from msprobe.comparison.results import Coverage, Origin, Summary, Table, Verdict

Review = Callable[[Table], None]  # may change the verdicts of a table's rows and causes before they are counted
_MAX_NAMED_ROWS = 5


class Tally:
    """Adds judged tables up to a run's summary, which is whole after `finish`."""

    def __init__(self, review: Review) -> None:
        self.summary = Summary()
        self._review, self._ranking, self._groups = review, Ranking(), RankGroups()

    def add(self, table: Table) -> None:
        describe_causes(table)
        self._review(table)
        summarize_table(table)
        _add_table(self.summary, table)
        self._ranking.add(table.causes)
        self._groups.add(table)

    def finish(self) -> None:
        self.summary.findings, self.summary.suspects = self._ranking.findings(), self._ranking.suspects
        self.summary.rank_groups = self._groups.groups()


def summarize_table(table: Table) -> None:
    """Complete `table.summary` from the judged rows."""
    rows = list(table.rows())
    flagged = [row for row in rows if row.verdict is not Verdict.PASS or row.bench is None]
    unreadable = [row.unreadable for row in flagged if row.unreadable]
    target_only = sum(row.bench is None and not row.unreadable for row in flagged)
    summary = table.summary
    summary.rows = Counter(row.verdict for row in flagged)
    summary.rows[Verdict.PASS] += len(rows) - len(flagged)
    summary.coverage = Coverage(
        len(rows) - target_only - len(unreadable), target_only, table.bench_only_rows, len(unreadable)
    )
    summary.incomplete = [*table.absent, *unreadable[:_MAX_NAMED_ROWS]]
    if len(unreadable) > _MAX_NAMED_ROWS:
        summary.incomplete.append(f"and {len(unreadable) - _MAX_NAMED_ROWS:,} more tensors could not be read")
    warned = [
        row for row in flagged if row.verdict is Verdict.WARNING and row.bench and row.origin is not Origin.INHERITED
    ]
    summary.warnings = [f"{row.target.name}: {row.reason}" for row in warned[:_MAX_NAMED_ROWS]]
    # Causes from other ranks and steps count too: they are why this table's rows fail.
    summary.findings = Ranking({row.cause: None for row in flagged if row.cause}).findings()


def _add_table(run: Summary, table: Table) -> None:
    """All but the findings, which are ranked once every table has been added."""
    where = "/".join(table.place.label)
    own = table.summary
    run.coverage += own.coverage
    run.rows += own.rows
    run.incomplete += [text if not where or _names(text, where) else f"{where}: {text}" for text in own.incomplete]
    run.unmatched += [f"{where}: {text}" if where else text for text in own.unmatched]
    run.warnings += [f"{where}: {text}" if where else text for text in own.warnings]
    run.notes += [note for note in own.notes if note not in run.notes]
    run.settings += [setting for setting in own.settings if setting not in run.settings]


def _names(text: str, where: str) -> bool:
    """Whether the text says its place already. `rank10` does not say `rank1`, nor does `lora_rank1`."""
    return re.search(rf"\b{re.escape(where)}\b", text) is not None
