"""JUnit XML, which CI systems show as tests."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from xml.etree import ElementTree

from msprobe.comparison.results import Verdict
from msprobe.core.errors import MsprobeError, UserError
from msprobe.core.files.output import explaining_write_errors, replacing
from msprobe.core.text import printable
from msprobe.gate.suites import Case, Suite
from msprobe.report.summary_text import verdict_counts_text

_MAX_TEXT = 2000


@contextmanager
def failing_until_done(path: Path) -> Iterator[None]:
    """Write a failing report at once, so that a run that dies leaves no earlier run's passing report."""
    write_failure(path, "msprobe did not finish")
    try:
        yield
    except MsprobeError as error:
        with suppress(MsprobeError):
            write_failure(path, error.cause)
        raise


def write_failure(path: Path, reason: str) -> None:
    """Replace the report with one that holds a single failure."""
    if path.suffix.lower() != ".xml":  # `--junit *.xlsx` would overwrite a table
        raise UserError(f"--junit {path} does not end in .xml", remedy="name the report to write, such as junit.xml")
    with suppress(OSError):
        path.unlink()  # first, because this still works on a full disk
    suite = Suite("run")
    suite.add_incomplete(reason)
    write_junit(path, [suite], Verdict.ERROR)


def write_junit(path: Path, suites: Sequence[Suite], fail_on: Verdict, notes: Sequence[str] = ()) -> None:
    root = ElementTree.Element("testsuites", name="msprobe")
    totals: Counter[str] = Counter()
    for suite in suites:
        whole = [Case("all rows", suite.verdict, f"rows: {verdict_counts_text(suite.rows)}")] if suite.rows else []
        if cases := [*whole, *suite.cases]:
            totals.update(_add_suite(root, suite.name, cases, fail_on))
    root.attrib.update({key: str(count) for key, count in totals.items()})
    if notes and len(root):
        ElementTree.SubElement(root[0], "system-out").text = "\n".join(map(printable, notes))
    ElementTree.indent(root)
    with explaining_write_errors(f"cannot write {path}", remedy="name another file with --junit"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True))


def _add_suite(root: ElementTree.Element, name: str, cases: Sequence[Case], fail_on: Verdict) -> dict[str, int]:
    element = ElementTree.SubElement(root, "testsuite", name=_attribute_text(name))
    outcomes: Counter[str] = Counter()
    name_counts: Counter[str] = Counter()
    for case in cases:
        name_counts[case.name] += 1  # of two cases with one name, some CI systems keep only the last
        title = _attribute_text(case.name) + (f" {name_counts[case.name]}" if name_counts[case.name] > 1 else "")
        test = ElementTree.SubElement(element, "testcase", classname=_attribute_text(name), name=title, time="0")
        if case.verdict is not Verdict.PASS:
            outcome = "failure" if case.verdict.reaches(fail_on) else "skipped"
            ElementTree.SubElement(test, outcome, message=_attribute_text(case.reason)).text = printable(case.reason)
            outcomes[outcome] += 1
    counts = {"tests": len(cases), "failures": outcomes["failure"], "errors": 0}
    element.attrib.update({key: str(count) for key, count in counts.items()}, skipped=str(outcomes["skipped"]))
    return counts


def _attribute_text(text: str) -> str:
    """Return the text as a name or a one-line message. A long one is cut, and says so."""
    rest = len(text) - _MAX_TEXT
    # XML cannot hold most control characters, even escaped.
    return printable(text[:_MAX_TEXT]) + (f"... ({rest:,} more characters)" if rest > 0 else "")
