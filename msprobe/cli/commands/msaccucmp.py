"""`msaccucmp`: the command lines of CANN's script of that name, and of its `dump_data_conversion.py`."""

import argparse
import time
from enum import IntEnum

from msprobe.cli import console
from msprobe.cli.commands import convert, overflow
from msprobe.cli.commands import msaccucmp_compare as compare
from msprobe.cli.parsers import as_sentence
from msprobe.cli.status import ExitStatus
from msprobe.core.errors import TensorFileError, UserError
from msprobe.core.files.reading import user_path


class MsaccucmpStatus(IntEnum):
    """The exit statuses of CANN's script. Its callers take 2 for a success, so `ExitStatus` cannot be used."""

    OK = 0
    PARAMETER = 6
    BAD_DUMP = 11


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0 when all ran, whatever it found; 6 for wrong arguments; 11 when dumps could not be "
        "read or the comparison is incomplete; 3 when msprobe itself failed."
    )
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    for name, (about, add_own_arguments, _) in _ACTIONS.items():
        add_own_arguments(actions.add_parser(name, help=about, description=as_sentence(about)))


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.prog = "msaccucmp"
    add_arguments(parser)
    try:
        is_lenient = words[:1] == ["dump_data_conversion"]  # that script ignores what it does not know
        arguments = parser.parse_known_args(words or ["-h"])[0] if is_lenient else parser.parse_args(words or ["-h"])
    except SystemExit as usage:
        return MsaccucmpStatus.PARAMETER if usage.code else MsaccucmpStatus.OK
    *_, run = _ACTIONS[arguments.action]
    try:
        return MsaccucmpStatus.BAD_DUMP if run(arguments) else MsaccucmpStatus.OK
    except UserError as error:
        console.echo_error(error)
        return MsaccucmpStatus.BAD_DUMP if isinstance(error, TensorFileError) else MsaccucmpStatus.PARAMETER


def _add_conversion_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-target", required=True, type=str.lower, choices=("numpy", "dump"), help="what to convert to")
    add("-type", required=True, type=str.lower, choices=("caffe", "tf", "quant", "offline"), help="whose data it is")
    add("-i", dest="input", required=True, metavar="PATH", help="a file or a folder")
    add("-o", dest="output", required=True, metavar="FOLDER")


def _convert_data(arguments: argparse.Namespace) -> ExitStatus:
    from msprobe.ascend.convert.dump_data_conversion import convert_dump_data

    console.echo("dump_data_conversion is deprecated: msprobe convert reads dumps, and compare takes .npy files")
    start, output = time.monotonic(), user_path(arguments.output)
    converted = convert_dump_data(user_path(arguments.input), output, arguments.type, arguments.target == "numpy")
    status = convert.show_converted(converted, output)
    console.echo(f"it took {time.monotonic() - start:.2f} seconds")
    return status


# For each action: what it does, the function that adds its arguments, and the function that runs it.
_ACTIONS = {
    "compare": ("compare a device's dumps with ground truth or other dumps", compare.add_arguments, compare.run),
    "convert": ("turn dumps into .npy, .pt or .bin files", convert.add_arguments, convert.run),
    "file_compare": ("compare two .npy files", compare.add_file_arguments, compare.run_files),
    "overflow": ("show the operators that overflowed", overflow.add_arguments, overflow.run),
    "dump_data_conversion": ("the deprecated script of that name", _add_conversion_arguments, _convert_data),
}
