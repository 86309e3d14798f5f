"""The shell's commands by name. The module of each is imported when it is first used."""

import argparse
import difflib
import importlib
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, NoReturn

from msprobe.cli import console
from msprobe.cli.parsers import Parser, as_sentence
from msprobe.cli.status import ExitStatus
from msprobe.core.errors import UserError

if TYPE_CHECKING:
    from msprobe.inspection.browsing import OpenDump

# The module has `add_NAME_arguments(parser)` and `run_NAME(arguments, session)`.
COMMANDS = {
    "pt": ("tensor_commands", "print a tensor: values, statistics, a histogram"),
    "cn": ("tensor_commands", "compare two tensors: the worst elements, and the kind of difference"),
    "pk": ("record_commands", "look calls up in a .pkl file or a dump.json"),
    "dc": ("device_commands", "convert an Ascend dump, or a folder of them"),
    "cad": ("device_commands", "convert a whole tree of Ascend dumps"),
    "vc": ("device_commands", "compare two folders of Ascend dumps, or two that cad wrote"),
    "open": ("call_commands", "open a dump, and its bench: pt and cn then take the names of its values"),
    "list": ("call_commands", "list the calls of the open dump"),
    "search": ("call_commands", "find calls by name, module, source line, dtype, shape, nan or inf"),
    "show": ("call_commands", "show one call with its values and its stack"),
}
BUILT_IN = {"help": "list the commands; help COMMAND explains one", "exit": "leave, as do quit and Ctrl-D"}


class _Parser(Parser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{self.prog}: {message}", remedy=" ".join(self.format_usage().split()[1:]))


class Session:
    def __init__(self) -> None:
        self.dump: OpenDump | None = None

    def run(self, words: Sequence[str]) -> int:
        name, *rest = words
        if name == "help" and (not rest or rest[0] in BUILT_IN):
            console.echo(overview())
            return ExitStatus.OK
        if name == "help":
            name, rest = rest[0], ["--help"]
        if name not in COMMANDS:
            near = difflib.get_close_matches(name.lower(), [*COMMANDS, *BUILT_IN], 1)
            listed = f"one of {', '.join([*COMMANDS, *BUILT_IN])}"
            raise UserError(f"there is no command {name!r:.80}", remedy=f"{near[0]}, or {listed}" if near else listed)
        try:
            arguments = parser_of(name).parse_args(rest)
        except SystemExit:  # after --help
            return ExitStatus.OK
        return int(arguments.run(arguments, self))


@cache
def parser_of(name: str) -> argparse.ArgumentParser:
    home, about = COMMANDS[name]
    module = importlib.import_module(f"msprobe.cli.shell.{home}")
    parser = _Parser(prog=name, description=as_sentence(about))
    getattr(module, f"add_{name}_arguments")(parser)
    parser.set_defaults(run=getattr(module, f"run_{name}"))
    return parser


def overview() -> str:
    abouts = {name: about for name, (_, about) in COMMANDS.items()} | BUILT_IN
    return "\n".join(f"  {name:<8}{about}" for name, about in abouts.items())
