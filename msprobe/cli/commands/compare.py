"""`msprobe compare`: which results it writes, and how it exits."""

import argparse
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from msprobe.ascend.compare.operator_request import OperatorRequest
from msprobe.cli import console
from msprobe.cli.options.compare_request import FORMS, add_request_arguments, read_request
from msprobe.cli.options.gate_options import (
    add_gate_arguments,
    exit_status,
    fail_junit_of_refused_command,
    junit_guard,
    run_for_junit,
)
from msprobe.cli.options.refused import refuse_left_out_options
from msprobe.cli.status import ExitStatus
from msprobe.comparison.results import Table
from msprobe.core.errors import UserError
from msprobe.core.files.output import ResultFolder
from msprobe.core.files.reading import user_path
from msprobe.gate.suites import Suite
from msprobe.pipeline.job import Outcome, ResultWriter, run_job
from msprobe.pipeline.write_results import ResultFilesWriter
from msprobe.report.result_names import Output
from msprobe.report.sheets.columns import Dialect
from msprobe.report.summary_text import row_lines

if TYPE_CHECKING:
    from msprobe.gate.review import PolicyReview


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "\n       ".join(f"msprobe compare {form} [-o OUT] [options]" for form in FORMS)
    parser.epilog = (
        "Exit status: 1 when the verdict reaches --fail-on, or the comparison is incomplete; 2 for unusable input; "
        "3 when msprobe itself failed; otherwise 0."
    )
    add_request_arguments(parser)

    add = parser.add_argument_group("results").add_argument
    add("-o", "--output_path", nargs="?", default="output", const="output", metavar="OUT", help="default: ./output")
    add("--xlsx", action="store_true", help="with -tp: write Excel, not CSV")
    add("-hl", "--highlight", action="store_true", help="with -tp --xlsx: colour the rows, as the other forms do")
    add("-c", "--compare_only", action="store_true", help="with -i: write no advisor file")
    add("-s", "--stack_mode", action="store_true", help="accepted; the stack column is always written")
    add("-tensor_log", "--is_print_compare_log", action="store_true", help="print a line for each row")
    add("-da", "--diff_analyze", action="store_true", help="write JSON on each call and the first to differ, no table")
    add_gate_arguments(parser, default="error, and never with -i or -tp")


def main(parser: argparse.ArgumentParser, words: list[str]) -> ExitStatus:
    try:
        refuse_left_out_options(words)
    except UserError:
        fail_junit_of_refused_command(words)
        raise
    add_arguments(parser)
    return run(parser.parse_intermixed_args(words))


def run(arguments: argparse.Namespace) -> ExitStatus:
    with junit_guard(arguments):
        review = _load_policy_review(arguments.policy)
        outcome = run_for_junit(arguments, lambda on_suite: _compare(arguments, review, on_suite))
    summary = outcome.summary
    policy_notes = list(review.checker.notes()) if review else []
    shown = replace(summary, notes=[note for note in summary.notes if note not in policy_notes])
    console.show([*outcome._replace(summary=shown).lines(), *console.labelled("Policy", policy_notes)])
    # Scripts written for mindstudio-probe's command lines go on to read the table, and must not be stopped.
    fail_on = arguments.fail_on or ("error" if arguments.paths else "never")
    return exit_status(summary.verdict, bool(summary.incomplete), fail_on)


def _compare(
    arguments: argparse.Namespace, review: "PolicyReview | None", on_suite: Callable[[Suite], None] | None
) -> Outcome:
    request, logs_rows = read_request(arguments)
    if isinstance(request, OperatorRequest) and arguments.diff_analyze:
        raise UserError("-da is for a dump.json, and these are Ascend operator dumps", remedy="leave -da out")

    output, on_table = _output_settings(arguments), _log_rows if logs_rows else None
    with closing(console.ProgressMeter()) as meter:
        return run_job(request, output, on_table, meter, review, _writer_class(arguments), on_suite)


def _log_rows(table: Table) -> None:
    for line in row_lines(table):
        console.echo(line)


def _output_settings(arguments: argparse.Namespace) -> Output:
    output = Output(user_path(arguments.output_path))
    if arguments.input_path is not None:
        return replace(output, dialect=Dialect.V8, advisor=not arguments.compare_only)
    if arguments.target_path is not None:
        return replace(output, excel=arguments.xlsx, highlight=arguments.highlight)
    return output


def _writer_class(arguments: argparse.Namespace) -> Callable[[ResultFolder, Output], ResultWriter]:
    if not arguments.diff_analyze:
        return ResultFilesWriter
    from msprobe.report.first_difference import DiffAnalysis

    return DiffAnalysis


def _load_policy_review(path: str | None) -> "PolicyReview | None":
    if path is None:
        return None
    from msprobe.config.policy import load_policy
    from msprobe.gate.review import PolicyReview

    return PolicyReview(load_policy(user_path(path)))
