"""The options that `compare` and `gate` share. What they need is imported only when they are given."""

import argparse
from contextlib import AbstractContextManager, nullcontext

from msprobe.core.files import user_path


def add_gate_arguments(parser: argparse.ArgumentParser, fail_on: str | None) -> None:
    add = parser.add_argument_group("for CI").add_argument
    add(
        "--fail-on",
        choices=("error", "warning"),
        default=fail_on,
        help="exit with 1 when the verdict is this or worse" + (f" (default: {fail_on})" if fail_on else ""),
    )
    add("--policy", metavar="FILE", help="a YAML file of tolerances and accepted differences")
    add("--junit", metavar="FILE", help="also write the outcome as JUnit XML")


def junit_guard(arguments: argparse.Namespace) -> AbstractContextManager[None]:
    if arguments.junit is None:
        return nullcontext()
    from msprobe.gate.junit import failing_until_done

    return failing_until_done(user_path(arguments.junit))
