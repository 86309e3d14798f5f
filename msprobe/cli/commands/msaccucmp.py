"""`msaccucmp`: the command lines of CANN's script of that name, and of its `dump_data_conversion.py`."""

import argparse
import time
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from msprobe.cli import console
from msprobe.cli.commands import convert, msaccucmp_compare, overflow
from msprobe.cli.parsers import as_sentence
from msprobe.cli.status import ExitStatus
from msprobe.core.errors import TensorFileError, UserError
from msprobe.core.files.reading import user_path


class OldStatus(IntEnum):
    """Callers of the old script take 2 for a success, so msprobe's own statuses will not do here."""

    OK = 0
    PARAMETER = 6
    BAD_DUMP = 11


class _Action(NamedTuple):
    about: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], ExitStatus]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0 when all ran, whatever it found; 6 for wrong arguments; 11 when dumps could not be "
        "read or the comparison is incomplete; 3 when msprobe itself failed."
    )
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    for name, action in _ACTIONS.items():
        action.add_arguments(actions.add_parser(name, help=action.about, description=as_sentence(action.about)))


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    parser.prog = "msaccucmp"
    add_arguments(parser)
    try:
        is_lenient = words[:1] == ["dump_data_conversion"]  # that script ignores what it does not know
        arguments = parser.parse_known_args(words or ["-h"])[0] if is_lenient else parser.parse_args(words or ["-h"])
    except SystemExit as usage:
        return OldStatus.PARAMETER if usage.code else OldStatus.OK
    try:
        return OldStatus.BAD_DUMP if _ACTIONS[arguments.action].run(arguments) else OldStatus.OK
    except UserError as error:
        console.complain(error)
        return OldStatus.BAD_DUMP if isinstance(error, TensorFileError) else OldStatus.PARAMETER


def _add_conversion_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-target", required=True, type=str.lower, choices=("numpy", "dump"), help="what to convert to")
    add("-type", required=True, type=str.lower, choices=("caffe", "tf", "quant", "offline"), help="whose data it is")
    add("-i", dest="input", required=True, metavar="PATH", help="a file or a folder")
    add("-o", dest="output", required=True, metavar="FOLDER")


def _convert_data(arguments: argparse.Namespace) -> ExitStatus:
    from msprobe.ascend.convert.dump_data_conversion import convert_dump_data

    console.say("dump_data_conversion is deprecated: msprobe convert reads dumps, and compare takes .npy files")
    start, output = time.monotonic(), user_path(arguments.output)
    converted = convert_dump_data(user_path(arguments.input), output, arguments.type, arguments.target == "numpy")
    status = convert.show_converted(converted, output)
    console.say(f"it took {time.monotonic() - start:.2f} seconds")
    return status


_ACTIONS = {
    "compare": _Action(
        "compare a device's dumps with ground truth or other dumps",
        msaccucmp_compare.add_arguments,
        msaccucmp_compare.run,
    ),
    "convert": _Action("turn dumps into .npy, .pt or .bin files", convert.add_arguments, convert.run),
    "file_compare": _Action(
        "compare two .npy files", msaccucmp_compare.add_file_arguments, msaccucmp_compare.run_files
    ),
    "overflow": _Action("show the operators that overflowed", overflow.add_arguments, overflow.run),
    "dump_data_conversion": _Action("the deprecated script of that name", _add_conversion_arguments, _convert_data),
}
