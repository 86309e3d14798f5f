"""`msprobe completion`."""

import argparse

from msprobe.cli import console
from msprobe.cli.main import whole_parser
from msprobe.cli.status import ExitStatus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh"))


def run(arguments: argparse.Namespace) -> ExitStatus:
    import shtab

    unvisited = [root := whole_parser()]
    while unvisited:
        for action in unvisited.pop()._actions:
            if isinstance(action.choices, dict) and action.nargs == argparse.PARSER:
                unvisited += action.choices.values()
            elif action.choices is None and action.type is None and action.nargs != 0:
                vars(action)["complete"] = shtab.FILE
    console.echo(shtab.complete(root, arguments.shell))
    return ExitStatus.OK
