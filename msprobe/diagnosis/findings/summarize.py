"""Counting a table's rows, and adding tables up to a run."""

import re
from collections import Counter
from collections.abc import Callable

from msprobe.comparison.checkpoints.stored_weight import is_absent
from msprobe.comparison.plan.dump_pairs import Place
from msprobe.comparison.results import Coverage, Kind, Origin, Summary, Table, Unrepeated, Verdict
from msprobe.diagnosis.findings.effects import describe_effects
from msprobe.diagnosis.findings.large_passes import explain_large_passes
from msprobe.diagnosis.findings.rank_groups import RankGroups
from msprobe.diagnosis.findings.ranking import Ranking, describe_causes
from msprobe.diagnosis.findings.repeated_sentences import RepeatedSentences
from msprobe.dump.model import Format

Review = Callable[[Table], None]  # may change the verdicts of a table's rows and causes before they are counted


class Tally:
    """Adds judged tables up to a run's summary, which is whole after `finish`."""

    def __init__(self, review: Review = lambda table: None) -> None:
        self.summary = Summary()
        self._review, self._ranking, self._groups = review, Ranking(), RankGroups()
        self._has_failed = False
        self._unrepeated: list[tuple[Unrepeated, Place]] = []  # of the first step that has any
        self._unmatched, self._warnings = RepeatedSentences(), RepeatedSentences()

    def add(self, table: Table) -> None:
        complete_table(table, self._review)
        self.count(table)

    def count(self, table: Table) -> None:
        """Add a table that is complete. Its calls are not needed."""
        # Those of the first table that fails, or else of the last.
        if table.summary.effects and not self._has_failed:
            where = "/".join(table.place.label)
            self.summary.effects = [f"{text}, in {where}" if where else text for text in table.summary.effects]
            self._has_failed = table.summary.verdict is Verdict.ERROR
        _add_table(self.summary, table)
        self._ranking.add(table.causes)
        self._groups.add(table)
        self._unrepeated += [(table.unrepeated, table.place)] if table.unrepeated else []
        self._unmatched.add(table.place, table.summary.unmatched)
        self._warnings.add(table.place, table.summary.warnings)

    def has_seen_unrepeated(self, place: Place) -> bool:
        """Say whether an earlier step than that of `place` has differed already, after which every call may."""
        return any(first.step != place.step for _, first in self._unrepeated[:1])

    def finish(self) -> None:
        self.summary.findings, self.summary.suspects = self._ranking.run_findings(), self._ranking.suspects()
        self.summary.unmatched += self._unmatched.sentences()
        self.summary.warnings += self._warnings.sentences()
        if self._unrepeated and not any(each.kind is Kind.NONDETERMINISM for each in self.summary.findings):
            first, place = min(self._unrepeated, key=lambda each: each[0])
            where = f" in {'/'.join(place.label)}" if place.label else ""
            lead = "if these are two runs of one side, they show non-determinism"
            self.summary.repeatability = [f"{lead}: {first.call}{where} is the first call that {first.text}"]
        self.summary.rank_groups = self._groups.groups()


def complete_table(table: Table, *reviews: Review | None) -> None:
    """Describe a judged table's causes, have it reviewed, and give it its summary."""
    describe_causes(table)
    for review in filter(None, reviews):
        review(table)
    explain_large_passes(table)
    summarize_table(table)


def summarize_table(table: Table) -> None:
    """Complete `table.summary` from the judged rows."""
    rows = list(table.rows())
    flagged = [row for row in rows if row.verdict is not Verdict.PASS or row.bench is None]
    unreadable = [row.unreadable for row in flagged if row.unreadable]
    target_only = sum(row.bench is None and not row.unreadable for row in flagged)
    absent = sum(is_absent(row.target) and not row.unreadable for row in rows)
    summary = table.summary
    summary.rows = Counter(row.verdict for row in flagged)
    summary.rows[Verdict.PASS] += len(rows) - len(flagged)
    summary.coverage = Coverage(
        len(rows) - target_only - absent - len(unreadable), target_only, table.bench_only_rows + absent, len(unreadable)
    )
    summary.effects = [*table.token_effects, *describe_effects(table)]
    summary.incomplete = [*table.absent, *unreadable]
    summary.warnings = _warnings(table) if summary.rows[Verdict.WARNING] else []
    # Causes from other ranks and steps count too: they are why this table's rows fail.
    ranking = Ranking({row.cause: None for row in flagged if row.cause})
    inherited = Counter(row.cause for row in flagged if row.cause and row.cause.row is not row)
    summary.findings = ranking.table_findings(inherited)


def _warnings(table: Table) -> list[str]:
    """Return a sentence for each row that is a warning of its own, unless `summary.unmatched` names it."""
    names_lone_values = table.bench and table.place.format is not Format.OPERATORS
    return [
        f"{row.target.name}: {row.reason}"
        for pair in table.calls
        for row in pair.rows
        if row.verdict is Verdict.WARNING and row.origin is not Origin.INHERITED
        if row.bench or (pair.bench and names_lone_values)
    ]


def _add_table(run: Summary, table: Table) -> None:
    """Add a table's counts and sentences to the run's summary."""
    where = "/".join(table.place.label)
    own = table.summary
    run.coverage += own.coverage
    run.rows += own.rows
    run.incomplete += [
        text if not where or _names_place(text, where) else f"{where}: {text}" for text in own.incomplete
    ]
    run.notes = list(dict.fromkeys([*run.notes, *own.notes]))
    run.next_steps = run.next_steps or own.next_steps
    run.layouts = run.layouts or own.layouts
    run.settings += [setting for setting in own.settings if setting not in run.settings]


def _names_place(text: str, where: str) -> bool:
    """Say whether the text names its place already. `rank10` does not name `rank1`, nor does `lora_rank1`."""
    return where in text and re.search(rf"\b{re.escape(where)}\b", text) is not None
