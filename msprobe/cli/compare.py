"""`msprobe compare`, in the original's two spellings and our own."""

import argparse
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from msprobe.cli import console
from msprobe.cli.status import ExitStatus
from msprobe.comparison.results import Verdict
from msprobe.comparison.run import Request
from msprobe.config.compare_input import CompareInput, load_compare_input
from msprobe.core.errors import UserError
from msprobe.core.files import user_path
from msprobe.core.pool import DEFAULT_TIMEOUT
from msprobe.dump.layout import DUMP_FILES
from msprobe.job import run_job
from msprobe.report.columns import Dialect
from msprobe.report.publish import Output
from msprobe.report.story import screen

_FORMS = ("TARGET BENCH", "-i input.json", "-tp TARGET -gp BENCH")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "\n       ".join(f"msprobe compare {form} [-o OUT] [options]" for form in _FORMS)
    parser.epilog = (
        "Exit status: 0 when the whole comparison ran, whatever it found; 1 when it was incomplete or reached "
        "--fail-on; 2 for unusable input; 3 when msprobe itself failed."
    )
    add = parser.add_argument_group("what to compare").add_argument
    add("paths", nargs="*", metavar="TARGET BENCH", help="two dump files, rank folders, step folders or dump roots")
    add("-i", "--input_path", metavar="FILE", help="an input.json with npu_path and bench_path")
    add("-tp", "--target_path", metavar="TARGET", help="the run under test")
    add("-gp", "--golden_path", metavar="BENCH", help="the reference run")
    add("--rank", type=_numbers, metavar="LIST", help="only these ranks, such as 0,2,4-7")
    add("--step", type=_numbers, metavar="LIST", help="only these steps")
    add("-m", "--mode", choices=("auto",), help="accepted; the dumps tell the mode")

    add = parser.add_argument_group("results").add_argument
    add("-o", "--output_path", nargs="?", default="output", const="output", metavar="OUT", help="default: ./output")
    add("--fail-on", choices=("error", "warning"), help="exit with 1 when the verdict is this or worse")
    add("--xlsx", action="store_true", help="with -tp: write Excel, not CSV")
    add("-hl", "--highlight", action="store_true", help="with -tp --xlsx: colour the rows, as the other forms do")
    add("-c", "--compare_only", action="store_true", help="with -i: write no advisor file")
    add("-s", "--stack_mode", action="store_true", help="accepted; the stack column is always written")
    add("-tensor_log", "--is_print_compare_log", action="store_true", help="print a line for each row")

    add = parser.add_argument_group("workers").add_argument
    add("--jobs", type=int, metavar="N", help="worker processes (default: one for each usable CPU)")
    add(
        "--timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="give up on a tensor pair after this long, plus as long again per GB (default: %(default).0f)",
    )


def run(arguments: argparse.Namespace) -> ExitStatus:
    given = _read_input(arguments)
    request = Request(
        given.target,
        given.bench,
        ranks=arguments.rank or given.ranks or (),
        steps=arguments.step or given.steps or (),
        stack=given.stack,
        jobs=arguments.jobs,
        timeout=arguments.timeout,
    )
    output = Output(user_path(arguments.output_path))
    if arguments.input_path is not None:
        output = replace(output, dialect=Dialect.V8, advisor=not arguments.compare_only)
    elif arguments.target_path is not None:
        output = replace(output, excel=arguments.xlsx, highlight=arguments.highlight)

    logs_rows = arguments.is_print_compare_log or given.log_rows
    with closing(console.ProgressMeter()) as meter:
        outcome = run_job(request, output, console.log_rows if logs_rows else lambda table: None, meter)
    summary = outcome.summary
    console.show(screen(summary, outcome.files, outcome.table_count > 1, outcome.lax_column))
    is_too_bad = arguments.fail_on and summary.verdict.reaches(Verdict(arguments.fail_on))
    return ExitStatus.FAILED if summary.incomplete or is_too_bad else ExitStatus.OK


def _read_input(arguments: argparse.Namespace) -> CompareInput:
    flagged = [path for path in (arguments.target_path, arguments.golden_path) if path is not None]
    paths = [*arguments.paths, *flagged]
    if arguments.input_path is not None and not paths:
        return load_compare_input(user_path(arguments.input_path))
    if arguments.input_path is not None or len(paths) != 2 or len(flagged) == 1:
        is_input_file = len(paths) == 1 and paths[0].endswith(".json") and Path(paths[0]).name not in DUMP_FILES
        raise UserError(
            "compare needs the target and the bench, each named once",
            f"msprobe compare -i {paths[0]}" if is_input_file else " or ".join(f"compare {form}" for form in _FORMS),
        )
    return CompareInput(user_path(paths[0]), user_path(paths[1]), None, False, None, None)


def _numbers(text: str) -> list[int]:
    numbers: list[int] = []
    for part in text.strip("[]").split(","):
        first, dash, last = (word.strip() for word in part.partition("-"))
        last = last if dash else first
        if not (first.isdecimal() and last.isdecimal() and 0 <= int(last) - int(first) < 1_000_000):
            raise argparse.ArgumentTypeError(f"{text!r} is not a list such as 0,2,4-7")
        numbers += range(int(first), int(last) + 1)
    return numbers
