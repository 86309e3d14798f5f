"""The advisor file: mindstudio-probe's three fields, for the first suspect."""

from collections.abc import Iterator

from msprobe.comparison.results import Summary, Table, Verdict
from msprobe.core.text import first_few, printable
from msprobe.report.sheets.sheet import INCOMPLETE
from msprobe.report.summary_text import EVIDENCE, advice_for, headline

_LISTED = 2


def advisor_text(table: Table) -> str:
    line, suspect, advice = _advise(table)
    return f"Line: {line}\nSuspect Nodes: {printable(suspect)}\nExpert Advice: {printable(advice)}\n"


def _advise(table: Table) -> tuple[int | str, str, str]:
    """Return the line, the suspect and the advice. Lines count data rows from 0, so Excel shows that plus 2."""
    summary = table.summary
    if summary.verdict is not Verdict.ERROR:
        return "NA", "NA", f"{headline(summary).capitalize()}."
    rows = list(table.rows())
    failing = [(line, row) for line, row in enumerate(rows) if row.verdict is Verdict.ERROR]
    if not summary.findings:
        line, name = (failing[0][0], failing[0][1].target.name) if failing else (len(rows), INCOMPLETE)
        reason = summary.incomplete[0] if summary.incomplete else failing[0][1].reason
        return line, name, f"{headline(summary).capitalize()}: {reason}."

    finding = summary.findings[0]
    is_here = (finding.step, finding.rank) == (table.place.step or 0, table.place.rank or 0)
    line, row = next((entry for entry in failing if is_here and entry[1].target.name == finding.row), failing[0])
    return line, row.target.name, " ".join(_advice_sentences(summary, is_here))


def _advice_sentences(summary: Summary, is_here: bool) -> Iterator[str]:
    """Yield what the terminal says, except the count of inherited rows, to which later tables may still add."""
    finding, *others = summary.findings
    where = "" if is_here else f" of step {finding.step}, rank {finding.rank}"
    yield f"{finding.call}{where} is at fault: {finding.kind} ({finding.message})."
    if finding.source:
        yield f"It is called at {finding.source}."
    if finding.modules:
        yield f"It lies in {finding.modules[-1]}."
    if finding.repeats:
        later = f"{len(finding.repeats):,} later calls" if finding.repeats[1:] else finding.repeats[0]
        yield f"The same line is wrong in the same way in {later}."
    yield f"Evidence: {EVIDENCE[finding.evidence]}."
    yield f"Next: {advice_for(finding)}."
    if others:
        yield f"Also at fault: {first_few([f'{other.call} ({other.kind})' for other in others], _LISTED)}."
    if summary.incomplete:
        yield f"The comparison is incomplete: {summary.incomplete[0]}."
