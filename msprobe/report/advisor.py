"""The advisor file: the original's three fields, for the first suspect."""

from pathlib import Path

from msprobe.comparison.results import Table, Verdict
from msprobe.core.text import printable
from msprobe.report.sheet import INCOMPLETE
from msprobe.report.story import ADVICE, headline


def write_advisor(path: Path, table: Table) -> None:
    line, suspect, advice = _advise(table)
    text = f"Line: {line}\nSuspect Nodes: {printable(suspect)}\nExpert Advice: {printable(advice)}\n"
    path.write_text(text, encoding="utf-8")


def _advise(table: Table) -> tuple[int | str, str, str]:
    """The line counts data rows from 0, so Excel shows it as that plus 2."""
    summary = table.summary
    if summary.verdict is not Verdict.ERROR:
        return "NA", "NA", f"{headline(summary).capitalize()}."
    rows = list(table.rows())
    failing = [(line, row) for line, row in enumerate(rows) if row.verdict is Verdict.ERROR]
    if not summary.findings:
        line, name = (failing[0][0], failing[0][1].target.name) if failing else (len(rows), INCOMPLETE)
        return (
            line,
            name,
            f"{headline(summary).capitalize()}: {[*summary.incomplete, *(r.reason for _, r in failing)][0]}.",
        )

    finding = summary.findings[0]
    is_here = (finding.step, finding.rank) == (table.place.step or 0, table.place.rank or 0)
    line, row = next((entry for entry in failing if is_here and entry[1].target.name == finding.row), failing[0])
    where = "" if is_here else f" of step {finding.step}, rank {finding.rank}"
    source = f" It is called at {finding.source}." if finding.source else ""
    advice = f"{finding.call}{where} is at fault: {finding.kind} ({finding.message}).{source}"
    return line, row.target.name, f"{advice} Next: {ADVICE[finding.kind]}."
