"""`msprobe parse`: the shell, one of its commands alone, or the converter of mindstudio-probe 26.x."""

import argparse

from msprobe.cli.shell.command_table import COMMANDS, Session, overview, parser_of
from msprobe.core.errors import UserError
from msprobe.core.files.reading import user_path

_FORMS = ("", " COMMAND [options]", " -d PATH [-t TYPE] [-o OUT]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe all three forms in one parser. Only shell completion uses it: `main` parses each form separately."""
    _add_converter_arguments(parser)
    commands = parser.add_subparsers(prog=parser.prog)
    for name, (_, about) in COMMANDS.items():
        commands.add_parser(name, help=about, parents=[parser_of(name)], add_help=False)


def _add_converter_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-d", "--dump_path", required=True, metavar="PATH", help="a file or a folder")
    add("-t", "--type", choices=("npy", "pt"), default="pt", help="default: pt")
    add("-o", "--output_path", default="output", metavar="OUT", help="default: ./output")


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    if not words:
        from msprobe.cli.shell.loop import run_shell

        return run_shell()
    if not words[0].startswith("-"):
        return Session().run(words)
    parser.usage = "\n       ".join(f"msprobe parse{form}" for form in _FORMS)
    parser.description = (
        "Look at tensors and dumps: in a shell, or one command at a time.\n"
        "With -d, convert Ascend dumps or ATB tensors, and keep the device's layout."
    )
    parser.epilog, parser.formatter_class = f"commands:\n{overview()}", argparse.RawDescriptionHelpFormatter
    _add_converter_arguments(parser)
    arguments, rest = parser.parse_known_args(words)
    if rest:
        remedy = f"put {rest[0]} first" if rest[0] in COMMANDS else "see msprobe parse --help"
        raise UserError(f"parse -d does not take {' '.join(rest)}", remedy)
    from msprobe.ascend.convert.conversion_options import ConversionOptions
    from msprobe.cli.commands.convert import convert

    source, output = user_path(arguments.dump_path), user_path(arguments.output_path)
    return convert([source], output, ConversionOptions(arguments.type))
