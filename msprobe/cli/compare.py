"""`msprobe compare`: which results it writes, and how it exits."""

import argparse
from contextlib import closing
from dataclasses import replace

from msprobe.cli import console
from msprobe.cli.compare_request import FORMS, add_request_arguments, read_request
from msprobe.cli.status import ExitStatus
from msprobe.comparison.results import Verdict
from msprobe.core.files import user_path
from msprobe.job import run_job
from msprobe.report.columns import Dialect
from msprobe.report.publish import Output
from msprobe.report.story import screen


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "\n       ".join(f"msprobe compare {form} [-o OUT] [options]" for form in FORMS)
    parser.epilog = (
        "Exit status: 0 when the whole comparison ran, whatever it found; 1 when it was incomplete or reached "
        "--fail-on; 2 for unusable input; 3 when msprobe itself failed."
    )
    add_request_arguments(parser)

    add = parser.add_argument_group("results").add_argument
    add("-o", "--output_path", nargs="?", default="output", const="output", metavar="OUT", help="default: ./output")
    add("--fail-on", choices=("error", "warning"), help="exit with 1 when the verdict is this or worse")
    add("--xlsx", action="store_true", help="with -tp: write Excel, not CSV")
    add("-hl", "--highlight", action="store_true", help="with -tp --xlsx: colour the rows, as the other forms do")
    add("-c", "--compare_only", action="store_true", help="with -i: write no advisor file")
    add("-s", "--stack_mode", action="store_true", help="accepted; the stack column is always written")
    add("-tensor_log", "--is_print_compare_log", action="store_true", help="print a line for each row")


def run(arguments: argparse.Namespace) -> ExitStatus:
    request, logs_rows = read_request(arguments)
    output = Output(user_path(arguments.output_path))
    if arguments.input_path is not None:
        output = replace(output, dialect=Dialect.V8, advisor=not arguments.compare_only)
    elif arguments.target_path is not None:
        output = replace(output, excel=arguments.xlsx, highlight=arguments.highlight)

    with closing(console.ProgressMeter()) as meter:
        outcome = run_job(request, output, console.log_rows if logs_rows else lambda table: None, meter)
    summary = outcome.summary
    console.show(screen(summary, outcome.files, outcome.table_count > 1, outcome.lax_column))
    is_too_bad = arguments.fail_on and summary.verdict.reaches(Verdict(arguments.fail_on))
    return ExitStatus.FAILED if summary.incomplete or is_too_bad else ExitStatus.OK
