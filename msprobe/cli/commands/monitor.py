"""`msprobe monitor`: checks one monitored run, without a bench."""

import argparse
from collections.abc import Callable

from msprobe.cli import console
from msprobe.cli.options.gate_options import add_fail_on, add_junit, exit_status, junit_guard, run_for_junit
from msprobe.cli.status import ExitStatus
from msprobe.core.files.reading import user_path
from msprobe.gate.suites import Suite, table_suite
from msprobe.pipeline.job import Outcome
from msprobe.pipeline.single_run import check_single_run
from msprobe.report.result_names import Output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="FOLDER", help="a monitored run, or one rank's folder in it")
    add("-o", "--output_path", default="output", metavar="OUT", help="default: ./output")
    add("--tensorboard", metavar="DIR", help="also write the run's curves into this folder, for TensorBoard")
    gate = parser.add_argument_group("for CI")
    add_fail_on(gate, default="error")
    add_junit(gate)


def run(arguments: argparse.Namespace) -> ExitStatus:
    with junit_guard(arguments):
        folder, output = user_path(arguments.folder), Output(user_path(arguments.output_path))
        tensorboard = None if arguments.tensorboard is None else user_path(arguments.tensorboard)

        def check(on_suite: Callable[[Suite], None] | None) -> Outcome:
            return check_single_run(
                folder, output, lambda table: on_suite(table_suite(table)) if on_suite else None, tensorboard
            )

        outcome = run_for_junit(arguments, check)
    console.show(outcome.lines())
    return exit_status(outcome.summary.verdict, bool(outcome.summary.incomplete), arguments.fail_on or "error")
