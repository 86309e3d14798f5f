"""`msprobe gate`."""

import argparse
from collections import Counter
from collections.abc import Iterator

from msprobe.cli import console
from msprobe.cli.options.gate_options import add_gate_arguments, exit_status, junit_guard, junit_level
from msprobe.cli.status import ExitStatus
from msprobe.comparison.results import Verdict, worst
from msprobe.config.policy import Policy, load_policy
from msprobe.core.files.reading import user_path
from msprobe.gate.junit import write_junit
from msprobe.gate.saved.gate_tables import Gated, gate_results
from msprobe.report.summary_text import Line, verdict_counts_text

_HEADLINES = {
    Verdict.PASS: "all rows pass",
    Verdict.WARNING: "no row fails, but not all of them pass",
    Verdict.ERROR: "some rows differ by more than is allowed",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0 when the gate is passed; 1 when the verdict reaches --fail-on, as it does for an incomplete "
        "table or one with nothing checked; 2 for unusable input; 3 when msprobe itself failed."
    )
    parser.add_argument("results", nargs="+", metavar="RESULT", help="a .xlsx or .csv table, or a folder of them")
    add_gate_arguments(parser, default="error")


def run(arguments: argparse.Namespace) -> ExitStatus:
    with junit_guard(arguments):
        policy = Policy() if arguments.policy is None else load_policy(user_path(arguments.policy))
        gated = gate_results([user_path(path) for path in arguments.results], policy)
        if arguments.junit is not None:
            notes = [*gated.policy_notes, *gated.notes]
            write_junit(user_path(arguments.junit), gated.suites, junit_level(arguments), notes)
    verdict = worst(suite.verdict for suite in gated.suites)
    is_incomplete = any(suite.is_incomplete for suite in gated.suites)
    console.show(_summary_lines(gated, verdict, is_incomplete))
    return exit_status(verdict, is_incomplete, arguments.fail_on or "error")


def _summary_lines(gated: Gated, verdict: Verdict, is_incomplete: bool) -> Iterator[Line]:
    *tables, run = gated.suites
    headline = "the comparison is incomplete" if is_incomplete else _HEADLINES[verdict]
    if verdict is Verdict.WARNING and all(table.verdict is Verdict.PASS for table in tables):
        headline = "all rows pass, but not everything could be checked"
    yield Line("Verdict", f"{verdict}: {headline}", verdict)
    rows = verdict_counts_text(sum((table.rows for table in tables), Counter[Verdict]())) or "none"
    yield Line("Rows", rows + (f", in {len(tables):,} tables" if len(tables) > 1 else ""))
    for label, level, limit in (("Errors", Verdict.ERROR, 6), ("Warnings", Verdict.WARNING, 4)):
        texts = [
            (f"{suite.name}: " if len(tables) > 1 and suite is not run else "") + f"{case.name}: {case.reason}"
            for suite in (run, *tables)
            for case in suite.cases
            if case.verdict is level
        ]
        yield from console.labelled(label, texts, level, most=limit)
    yield from console.labelled("Policy", gated.policy_notes)
    yield from console.labelled("Note", gated.notes)
