"""What a gate has to say of one table, whether it was just compared or read from a file."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from msprobe.comparison.results import Origin, Summary, Table, Verdict, worst
from msprobe.dump.frames import user_frame


class Case(NamedTuple):
    name: str
    verdict: Verdict
    reason: str


@dataclass(slots=True)
class Suite:
    name: str
    rows: Counter[Verdict] = field(default_factory=Counter)
    cases: list[Case] = field(default_factory=list)  # those that did not pass on their own account
    is_incomplete: bool = False

    @property
    def verdict(self) -> Verdict:
        return worst([*+self.rows, *(case.verdict for case in self.cases)])

    def add_row(self, case: Case, is_inherited: bool) -> None:
        self.rows[case.verdict] += 1
        if case.verdict is not Verdict.PASS and not is_inherited:
            self.cases.append(case)

    def add_gap(self, reason: str) -> None:
        self.is_incomplete = True
        self.cases.append(Case("(incomplete)", Verdict.ERROR, reason))

    def add_doubt(self, reason: str) -> None:
        self.cases.append(Case("(unchecked)", Verdict.WARNING, reason))


def count_rows(rows: Counter[Verdict]) -> str:
    return ", ".join(f"{rows[verdict]:,} {verdict}" for verdict in Verdict if rows[verdict]) or "none"


def table_suite(table: Table) -> Suite:
    place = table.place
    suite = Suite("/".join(filter(None, (place.section, *place.label, "debug" * place.is_debug))) or "compare")
    for reason in table.absent:
        suite.add_gap(reason)
    for row in table.rows():
        reason = row.reason
        if row.cause and row.cause.row is row:
            frame = user_frame(row.cause.stack)
            reason = f"{row.cause.kind}: {row.reason}" + (f", at {frame}" if frame else "")
        suite.add_row(Case(row.target.name, row.verdict, reason), row.origin is Origin.INHERITED)
    return suite


def run_suite(summary: Summary) -> Suite:
    """What no row shows, such as a step or a call that only the bench has."""
    suite = Suite("run")
    for reason in summary.unmatched:
        suite.add_doubt(reason)
    return suite
