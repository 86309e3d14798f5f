"""The options that turn a verdict into an exit status and a JUnit file. What they need is imported only when given."""

import argparse
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import TYPE_CHECKING

from msprobe.cli.status import ExitStatus
from msprobe.comparison.results import Verdict
from msprobe.core.errors import MsprobeError
from msprobe.core.files.reading import user_path

if TYPE_CHECKING:
    from msprobe.gate.suites import Suite
    from msprobe.pipeline.job import Outcome


def add_gate_arguments(parser: argparse.ArgumentParser, default: str) -> None:
    group = parser.add_argument_group("for CI")
    add_fail_on(group, default)
    group.add_argument("--policy", metavar="FILE", help="a YAML file of tolerances and accepted differences")
    add_junit(group)


def add_junit(options: argparse._ActionsContainer) -> None:
    options.add_argument("--junit", metavar="FILE", help="also write the outcome as JUnit XML")


def add_fail_on(options: argparse._ActionsContainer, default: str) -> None:
    """Add `--fail-on`. Its value stays None unless given, and `default` is for the help."""
    about = f"exit with 1 when the verdict is this or worse (default: {default})"
    options.add_argument("--fail-on", choices=("error", "warning", "never"), help=about)


def exit_status(verdict: Verdict, is_incomplete: bool, fail_on: str) -> ExitStatus:
    """Return the status for a verdict. An incomplete run fails even under `never`."""
    if is_incomplete or (fail_on != "never" and verdict.reaches(Verdict(fail_on))):
        return ExitStatus.FAILED
    return ExitStatus.OK


def junit_level(arguments: argparse.Namespace) -> Verdict:
    """Return the verdict from which a JUnit case fails. An error is a failure whatever the exit status is."""
    return Verdict.WARNING if arguments.fail_on == "warning" else Verdict.ERROR


def junit_guard(arguments: argparse.Namespace) -> AbstractContextManager[None]:
    if arguments.junit is None:
        return nullcontext()
    from msprobe.gate.junit import failing_until_done

    return failing_until_done(user_path(arguments.junit))


def run_for_junit(
    arguments: argparse.Namespace, job: "Callable[[Callable[[Suite], None] | None], Outcome]"
) -> "Outcome":
    """Run a job that passes on the suite of each table, and write the JUnit file if one is asked for."""
    if arguments.junit is None:
        return job(None)
    from msprobe.gate.junit import write_junit
    from msprobe.gate.suites import run_suite

    suites: list[Suite] = []
    outcome = job(suites.append)
    suites.append(run_suite(outcome.summary))
    write_junit(user_path(arguments.junit), suites, junit_level(arguments), outcome.summary.notes)
    return outcome


def fail_junit_of_refused_command(words: Sequence[str]) -> None:
    """Write a failure into the JUnit file that a refused command line names, over an earlier run's result."""
    from msprobe.gate.junit import write_failure

    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--junit", nargs="?", action="append", default=[])
    for name in filter(None, parser.parse_known_args(words)[0].junit):
        with suppress(MsprobeError):  # the complaint about the command line is the one to show
            write_failure(user_path(name), "msprobe refused its command line")
