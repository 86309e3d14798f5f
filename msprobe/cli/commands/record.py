"""`msprobe record`."""

import argparse
from typing import get_args

from msprobe.capture.session import ConfigSource
from msprobe.cli import console
from msprobe.cli.options.argument_types import number_ranges
from msprobe.config.config_json.schema import JitterDtype
from msprobe.core.errors import UserError
from msprobe.core.files.reading import user_path
from msprobe.launcher.messages import MONITOR_TASK
from msprobe.launcher.run import DEFAULT_LEVEL, DEFAULT_STEPS, Outcome, monitor_command, record_command

_TASKS = ("statistics", "tensor", "overflow_check", "structure", "free_benchmark", MONITOR_TASK)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-o",
        "--output",
        "--output_path",
        metavar="DUMP",
        help="the folder to record into; default: the config's dump_path",
    )
    add("--step", type=_items, metavar="LIST", help=f"such as 0,10-12, or all; default: {DEFAULT_STEPS}")
    add("--rank", type=_items, metavar="LIST", help="such as 0,4-7; default: all")
    add("--level", choices=("L0", "L1", "mix"), help=f"modules, API calls or both; default: {DEFAULT_LEVEL}")
    add(
        "--task",
        choices=_TASKS,
        help="what to keep of each call, or monitor for a summary of every step; default: statistics",
    )
    add("--jitter", choices=get_args(JitterDtype), help="record a control: change each result by this dtype's rounding")
    add("--config", metavar="FILE", help="a config.json, which the options above override")
    add("--isolate", metavar="BENCH_DUMP", help="give each leaf module the inputs that this tensor dump holds for it")
    add("command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="python, torchrun or any other command")


def main(parser: argparse.ArgumentParser, words: list[str]) -> int:
    """Run the command, and return its exit status."""
    add_arguments(parser)
    arguments = parser.parse_args(words)
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise UserError("there is no command to record", "msprobe record -o DUMP -- python train.py")
    if not (arguments.output or arguments.config):
        raise UserError("there is no folder to record into", "give -o DUMP ahead of the command")
    outcome = (_monitor if arguments.task == MONITOR_TASK else _record)(command, arguments)
    if outcome.problem:
        console.echo_error(outcome.problem)
    return outcome.status


def _monitor(command: list[str], arguments: argparse.Namespace) -> Outcome:
    for option in ("step", "rank", "level", "jitter", "config", "isolate"):
        if getattr(arguments, option) is not None:
            raise UserError(f"--{option} does not apply to the monitor, which watches the whole run", "leave it out")
    return monitor_command(command, user_path(arguments.output).absolute())


def _record(command: list[str], arguments: argparse.Namespace) -> Outcome:
    given = {key: getattr(arguments, key) for key in ("step", "rank", "level", "task")}
    settings = {key: value for key, value in {**given, "dump_path": arguments.output}.items() if value is not None}
    if arguments.jitter:
        settings["jitter"] = {"dtype": arguments.jitter}
    file = user_path(arguments.config).absolute() if arguments.config else None
    if arguments.isolate:
        settings["load"] = {"path": arguments.isolate, "dump_after_load": True}
    return record_command(command, ConfigSource(file, settings))


def _items(text: str) -> list[str]:
    """Turn a list of numbers and ranges into that of a `config.json`."""
    return [f"{span.start}-{span[-1]}" for span in number_ranges(text)]
