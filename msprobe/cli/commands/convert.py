"""`msprobe convert`, with the flags of `msaccucmp.py convert`."""

import argparse
import os
import re
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from msprobe.ascend.convert.batch import FAILURES_FILE, convert_dumps
from msprobe.ascend.convert.conversion_options import FILE_TYPES, ConversionOptions, ConversionResult
from msprobe.cli import console
from msprobe.cli.options.argument_types import index, output_number
from msprobe.cli.status import ExitStatus
from msprobe.comparison.results import Verdict
from msprobe.core.files.reading import optional_path, user_path
from msprobe.core.text import counted
from msprobe.report.summary_text import Line

_LISTED = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 when all was converted; 1 when some of several files failed; 2 for unusable input."
    add = parser.add_argument
    add("-d", "--dump_file", required=True, metavar="PATH", help="a dump, several with commas between, or their folder")
    add("-out", "--output", default=".", metavar="FOLDER", help="default: the working folder")
    add("-t", "--type", choices=FILE_TYPES, default="npy", help="default: npy")
    add("-f", "--format", type=str.upper, metavar="LAYOUT", help="such as NCHW or ND; default: the device's, padded")
    one = parser.add_mutually_exclusive_group().add_argument
    one("-i", "--input_tensor", type=index, metavar="N", help="only this input")
    one("-o", "--output_tensor", type=output_number, metavar="N", help="only this output; the folder is -out")
    add("-s", "--shape", type=_shape, metavar="1,3,224,224", help="the logical shape, in place of the header's")
    add("-c", "--custom_script_path", metavar="FOLDER", help="run FOLDER/format_convert/convert_SOURCE_to_TARGET.py")
    add("-v", "--version", choices=("1", "2"), help="accepted; each file tells its version")
    add("--jobs", type=int, metavar="N", help="worker processes (default: one for each usable CPU)")


def run(arguments: argparse.Namespace) -> ExitStatus:
    scripts = optional_path(arguments.custom_script_path)
    options = ConversionOptions(arguments.type, arguments.format, chosen_slot(arguments), arguments.shape, scripts)
    return convert(dump_paths(arguments.dump_file), user_path(arguments.output), options, arguments.jobs)


def convert(paths: Sequence[Path], output: Path, options: ConversionOptions, jobs: int | None = None) -> ExitStatus:
    with closing(console.ProgressMeter(verb="converting")) as meter:
        return show_converted(convert_dumps(paths, output, options, jobs, meter), output)


def show_converted(converted: ConversionResult, output: Path, lists_files: bool = True) -> ExitStatus:
    files = converted.files
    lines = [Line("Wrote", f"{counted(len(files), 'file')} into {output}", is_path=True)]
    if lists_files and len(files) <= _LISTED:
        lines += [Line("", str(file.relative_to(output)), is_path=True) for file in files]
    lines += console.labelled("Note", converted.remarks, Verdict.WARNING, most=_LISTED)
    causes = [error.cause for errors in converted.failures.values() for error in errors]
    lines += console.labelled("Failed", causes, Verdict.ERROR, most=_LISTED)
    if causes and (output / FAILURES_FILE).exists():
        lines.append(Line("", f"they are listed in {output / FAILURES_FILE}", is_path=True))
    console.show(lines)
    return ExitStatus.FAILED if causes else ExitStatus.OK


def dump_paths(text: str) -> list[Path]:
    parts = [text] if os.path.exists(user_path(text)) else [part.strip() for part in text.split(",") if part.strip()]
    return list(map(user_path, parts or [text]))


def chosen_slot(arguments: argparse.Namespace) -> str | None:
    sides = {"input": arguments.input_tensor, "output": arguments.output_tensor}
    return next((f"{side}.{number}" for side, number in sides.items() if number is not None), None)


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(" *[,x] *", text.strip("[](), "))
    if not all(re.fullmatch("[1-9][0-9]{0,17}", size) for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of sizes such as 1,3,224,224")
    return tuple(map(int, sizes))
