"""`msprobe overflow`, with the flags of `msaccucmp.py overflow`."""

import argparse

from msprobe.cli import console
from msprobe.cli.options.argument_types import positive
from msprobe.cli.status import ExitStatus
from msprobe.comparison.results import Verdict
from msprobe.core.files.reading import user_path
from msprobe.report.summary_text import Line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 when all was read; 1 when a record or its operator was not; 2 for unusable input."
    add = parser.add_argument
    add("-d", "--dump_path", required=True, metavar="FOLDER", help="the folder with the Opdebug.* files")
    add("-out", "--output", default=".", metavar="FOLDER", help="default: the working folder")
    add("-n", "--top_n", type=positive, default=1, metavar="N", help="how many of the earliest (default: 1)")


def run(arguments: argparse.Namespace) -> ExitStatus:
    from msprobe.ascend.convert.overflow_summary import summarize_overflows

    summary = summarize_overflows(user_path(arguments.dump_path), user_path(arguments.output), arguments.top_n)
    console.echo_escaped(*summary.lines)
    lines = console.labelled("Incomplete", summary.problems, Verdict.ERROR)
    if summary.unseen:
        lines.append(Line("Note", f"{summary.unseen:,} more came later; -n shows them"))
    console.show([*lines, *console.file_lines([summary.file])])
    return ExitStatus.FAILED if summary.problems else ExitStatus.OK
