"""`msprobe merge_result`."""

import argparse

from msprobe.cli import console
from msprobe.cli.status import ExitStatus
from msprobe.config.merge_choice import load_merge_choice
from msprobe.core.files.reading import user_path
from msprobe.gate.merge import merge_results
from msprobe.report.summary_text import Line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", "--input_dir", required=True, metavar="DIR", help="a folder with one result table for each rank")
    add("-o", "--output_dir", "--output", "--output_path", default="output", metavar="OUT", help="default: ./output")
    add("-config", "--config-path", required=True, metavar="FILE", help="YAML with the lists api and compare_index")


def run(arguments: argparse.Namespace) -> ExitStatus:
    choice = load_merge_choice(user_path(arguments.config_path))
    merged = merge_results(user_path(arguments.input_dir), user_path(arguments.output_dir), choice)
    notes = console.labelled("Note", [f'no row has "{api}" in its name' for api in merged.unused])
    rows = Line("Rows", f"{merged.rows:,}, from {merged.ranks:,} ranks")
    console.show([rows, *notes, *console.file_lines([merged.file])])
    return ExitStatus.OK
