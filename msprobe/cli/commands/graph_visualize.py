"""`msprobe graph_visualize`: the HTML report of one dump or two, by mindstudio-probe's command line."""

import argparse
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

from msprobe.cli import console
from msprobe.cli.options.gate_options import add_fail_on, exit_status
from msprobe.cli.options.parallel_sizes import add_size_arguments, read_sizes
from msprobe.cli.status import ExitStatus
from msprobe.comparison.request import Request
from msprobe.comparison.results import Table, Verdict
from msprobe.config.mappings import load_matching
from msprobe.core.errors import UserError
from msprobe.core.files.reading import user_path
from msprobe.core.text import counted, printable
from msprobe.diagnosis.nonfinite.search_dump import find_anomalies
from msprobe.dump.model import Format
from msprobe.dump.read.find_dumps import find_dumps
from msprobe.dump.read.structure import is_structure_dump
from msprobe.pipeline.call_trees import CallTreeRequest
from msprobe.pipeline.job import run_job
from msprobe.pipeline.write_page import PageWriter
from msprobe.report.call_trees import TreeView
from msprobe.report.result_names import Output, table_label
from msprobe.report.summary_text import row_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 1 when the run is incomplete, or the verdict reaches --fail-on; 2 for unusable input; "
        "3 when msprobe itself failed; otherwise 0."
    )
    add = parser.add_argument
    add("-tp", "--target_path", required=True, metavar="TARGET", help="a dump root, step folder or rank folder")
    add("-gp", "--golden_path", metavar="BENCH", help="the reference run; without it, the target's tree is shown")
    add("-o", "--output_path", nargs="?", default="output", const="output", metavar="OUT", help="default: ./output")
    add("-lm", "--layer_mapping", nargs="?", const=True, metavar="FILE", help="pair modules by class and attribute")
    add("-fm", "--fuzzy_match", action="store_true", help="call numbers do not even break ties")
    add("-oc", "--overflow_check", action="store_true", help="mark the calls where NaN or an infinity begins")
    add("-tensor_log", "--is_print_compare_log", action="store_true", help="print a line for each compared row")
    add("-progress_log", "--is_print_progress_log", action="store_true", help="print a line for each step and rank")
    add("--file_type", choices=("db", "json"), help="db is accepted; the result is always one HTML file")
    add_fail_on(parser, default="never")
    add_size_arguments(parser)


def run(arguments: argparse.Namespace) -> ExitStatus:
    if arguments.file_type == "json":
        raise UserError(
            "--file_type json is left out: msprobe writes no merged dump",
            remedy="give both runs as they were recorded, with -tp and -gp, and msprobe puts their ranks together",
        )
    request, view = _read_request(arguments)

    def log(table: Table) -> None:
        if arguments.is_print_compare_log and view.compares_values:
            for line in row_lines(table):
                console.echo(line)
        if arguments.is_print_progress_log:
            place = table_label(table.place) or str(table.target)
            console.echo(printable(f"{place}: {counted(len(table.calls), 'call')}"), sys.stderr)

    output = Output(user_path(arguments.output_path))
    with closing(console.ProgressMeter()) as meter:
        summary, table_count, files = run_job(request, output, log, meter, writer=partial(PageWriter, view=view))
    console.show(view.lines(summary, files, table_count > 1))
    # Where nothing was checked, nothing has passed.
    verdict = view.heading(summary).verdict or Verdict.WARNING
    return exit_status(verdict, bool(summary.incomplete), arguments.fail_on or "never")


def _read_request(arguments: argparse.Namespace) -> tuple[Request, TreeView]:
    paths = [user_path(path) for path in (arguments.target_path, arguments.golden_path) if path is not None]
    target, bench, has_bench = paths[0], paths[-1], len(paths) == 2
    matching = load_matching(arguments.fuzzy_match, layer_mapping=arguments.layer_mapping)
    sizes = read_sizes(arguments)
    without_values = list(filter(_holds_only_structure, paths))
    if arguments.overflow_check and without_values:
        raise UserError(
            f"-oc needs values, and {without_values[0]} was recorded with the task structure",
            remedy='leave -oc out, or record with the task "statistics"',
        )
    overflows = [find_anomalies(path) for path in paths] if arguments.overflow_check else []
    view = TreeView(has_bench, has_bench and not without_values, overflows)
    if view.compares_values:
        return Request(target, bench, matching=matching, sizes=sizes), view
    overflow = overflows[0] if overflows else None
    return CallTreeRequest(target, bench, matching=matching, has_bench=has_bench, sizes=sizes, overflow=overflow), view


def _holds_only_structure(path: Path) -> bool:
    first = find_dumps(path).files[0]
    return first.format is Format.RECORDS and is_structure_dump(first.path)
