"""A gate's outcome for one table as a JUnit suite, whether the table was just compared or read from a file."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from msprobe.comparison.results import Origin, Summary, Table, Verdict, worst
from msprobe.dump.frames import user_frame
from msprobe.report.result_names import table_label


class Case(NamedTuple):
    name: str
    verdict: Verdict
    reason: str


@dataclass(slots=True)
class Suite:
    name: str
    rows: Counter[Verdict] = field(default_factory=Counter)
    cases: list[Case] = field(default_factory=list)  # the rows that did not pass, except inherited errors
    is_incomplete: bool = False

    @property
    def verdict(self) -> Verdict:
        return worst([*+self.rows, *(case.verdict for case in self.cases)])

    def add_row(self, case: Case, is_inherited: bool) -> None:
        self.rows[case.verdict] += 1
        if case.verdict is not Verdict.PASS and not is_inherited:
            self.cases.append(case)

    def add_incomplete(self, reason: str) -> None:
        self.is_incomplete = True
        self.cases.append(Case("(incomplete)", Verdict.ERROR, reason))

    def add_unchecked(self, reason: str) -> None:
        self.cases.append(Case("(unchecked)", Verdict.WARNING, reason))


def table_suite(table: Table) -> Suite:
    suite = Suite(table_label(table.place) or "compare")
    for reason in table.absent:
        suite.add_incomplete(reason)
    for row in table.rows():
        reason = row.reason
        if row.cause and row.cause.row is row:
            frame = user_frame(row.cause.stack)
            reason = f"{row.cause.kind}: {row.reason}" + (f", at {frame}" if frame else "")
        suite.add_row(Case(row.target.name, row.verdict, reason), row.origin is Origin.INHERITED)
    return suite


def run_suite(summary: Summary) -> Suite:
    """Return the suite for what no row shows, such as a step or a call that only the bench has."""
    suite = Suite("run")
    for reason in summary.unmatched:
        suite.add_unchecked(reason)
    return suite
