"""The shell's commands for Ascend operator dumps: `dc`, `cad` and `vc`."""

import argparse
import os
import time
from contextlib import closing
from itertools import count
from pathlib import Path

from msprobe.ascend.compare.operator_request import OperatorRequest
from msprobe.ascend.convert.batch import convert_dumps, convert_tree
from msprobe.ascend.convert.conversion_options import ConversionOptions
from msprobe.cli import console
from msprobe.cli.commands.convert import dump_paths, show_converted
from msprobe.cli.commands.msaccucmp_compare import compare_operators
from msprobe.cli.shell.command_table import Session
from msprobe.cli.status import ExitStatus
from msprobe.comparison.results import Verdict
from msprobe.core.files.output import replacing, writing_into
from msprobe.core.files.reading import user_path
from msprobe.formats.tables.csv_writer import csv_text
from msprobe.inspection.converted_trees import COLUMNS, compare_trees, holds_dumps
from msprobe.report.summary_text import Line

_DEFAULT_FOLDER = Path("parse_data")


def _add_common_arguments(parser: argparse.ArgumentParser, script_flag: str, default: str) -> None:
    parser.add_argument("-out", "--output_path", metavar="FOLDER", help=f"default: {_DEFAULT_FOLDER}/{default}")
    parser.add_argument(script_flag, "--msaccucmp_path", metavar="FILE", help="accepted, and never run")


def _output_folder(arguments: argparse.Namespace, default: str) -> Path:
    return _DEFAULT_FOLDER / default if arguments.output_path is None else user_path(arguments.output_path)


def add_dc_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--name", required=True, metavar="PATH", help="a dump or a folder")
    parser.add_argument("-f", "--format", type=str.upper, metavar="LAYOUT", help="default: the device's, padded")
    _add_common_arguments(parser, "-cmp_path", "dump_convert")


def run_dc(arguments: argparse.Namespace, _session: Session) -> ExitStatus:
    output, options = _output_folder(arguments, "dump_convert"), ConversionOptions(layout=arguments.format)
    with closing(console.ProgressMeter(verb="converting")) as meter:
        converted = convert_dumps(dump_paths(arguments.name), output, options, progress=meter)
    console.echo_escaped(f"SrcFile: {arguments.name}", *(f" - {file.name}" for file in converted.files))
    return show_converted(converted, output, lists_files=False)


def add_cad_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--my_dump_path", required=True, metavar="FOLDER")
    _add_common_arguments(parser, "-asc", "batch_dump_convert/TIME")


def run_cad(arguments: argparse.Namespace, _session: Session) -> ExitStatus:
    output = _output_folder(arguments, "batch_dump_convert")
    if arguments.output_path is None:  # where a name is taken, the time stamp moves on
        stamps = (time.strftime("%Y%m%d%H%M%S", time.localtime(moment)) for moment in count(int(time.time())))
        output = next(output / stamp for stamp in stamps if not os.path.lexists(output / stamp))
    with closing(console.ProgressMeter(verb="converting")) as meter:
        return show_converted(convert_tree(user_path(arguments.my_dump_path), output, meter), output)


def add_vc_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 when the whole comparison ran, whatever it found; 1 when it was incomplete."
    parser.add_argument("-m", "--my_dump_path", required=True, metavar="FOLDER", help="the run under test")
    parser.add_argument("-g", "--golden_dump_path", required=True, metavar="FOLDER", help="the reference")
    _add_common_arguments(parser, "-cmp_path", "compare_result, or batch_compare_result for .npy files")


def run_vc(arguments: argparse.Namespace, _session: Session) -> ExitStatus:
    target, bench = user_path(arguments.my_dump_path), user_path(arguments.golden_dump_path)
    if holds_dumps(target) or holds_dumps(bench):
        return compare_operators(OperatorRequest(target, bench), _output_folder(arguments, "compare_result"), [])
    pairs, output = list(compare_trees(target, bench)), _output_folder(arguments, "batch_compare_result")
    with writing_into(output):
        paths = (output / f"batch_compare_{moment}.csv" for moment in count(int(time.time())))
        path = next(path for path in paths if not os.path.lexists(path))
        with replacing(path) as file:
            cells = (["" if cell is None else cell for cell in pair] for pair in pairs)
            file.write(csv_text(COLUMNS, cells).encode("utf-8-sig", "backslashreplace"))
    gaps = [f"{pair.target or pair.bench}: {pair.reason}" for pair in pairs if pair.reason]
    identical = sum(pair.is_identical for pair in pairs)
    counts = f"{identical:,} identical, {len(pairs) - identical - len(gaps):,} differ, {len(gaps):,} not compared"
    incomplete = console.labelled("Incomplete", gaps, Verdict.ERROR, most=4)
    console.show([Line("Tensors", counts), *incomplete, *console.file_lines([path])])
    return ExitStatus.FAILED if gaps else ExitStatus.OK
