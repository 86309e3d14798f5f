"""The `msprobe` command. A subcommand's module is imported only when it is chosen."""

import argparse
import contextlib
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NoReturn

from msprobe import __version__
from msprobe.cli.parsers import Parser, as_sentence
from msprobe.cli.status import run_guarded
from msprobe.core.errors import UserError

# Each is a module of `commands` with `add_arguments(parser)` and `run(arguments)` or `main(parser, words)`.
_COMMANDS = {
    "demo": "record a small model twice with one planted fault, and compare the dumps",
    "record": "record a training or inference script without editing it",
    "compare": "compare two dumps, monitored runs or checkpoints, and name what is at fault",
    "graph_visualize": "show the module trees of two dumps side by side, or the tree of one",
    "monitor": "find the first NaN, spike, collapse or drifted replica in one monitored run",
    "overflow_check": "find the call where NaN or an infinity first appears in one dump",
    "repro": "write a script that shows one call's fault with nothing but PyTorch",
    "run_ut": "replay each API call of a dump on a device, against float64 (also: acc_check)",
    "multi_run_ut": "replay as run_ut does, with several workers (also: multi_acc_check)",
    "run_overflow_check": "tell whether a dump's overflows are the device's doing",
    "api_precision_compare": "judge the run_ut of an NPU by that of a GPU",
    "config": "validate, create and show configuration files, and compare two runs' settings",
    "config_check": "pack how a run is set up, and compare two packs, checkpoints or training logs",
    "gate": "judge saved result tables, for CI",
    "merge_result": "put the result tables of several ranks side by side",
    "grad_compare": "find the first step and parameter where two grad_probe runs diverge",
    "parse": "look at tensors and dumps by hand, in a shell or one command at a time",
    "convert": "turn Ascend operator dumps into .npy or .pt files, in any layout",
    "overflow": "show the operators that an Ascend device reported as overflowing",
    "msaccucmp": "the command lines of CANN's script, also as a command of its own",
    "profile": "read profiler output: where the time goes, and where a port lost it",
    "completion": "print the script that completes these commands in bash or zsh",
}
# Each with what to do instead.
_ONLY_IN_MINDSTUDIO_PROBE = {
    **dict.fromkeys(("install_deps", "offline_dump"), "run that in an environment of its own"),
    "data2db": "give two monitored runs to msprobe compare, or convert one with csv2tensorboard_by_step",
}
_ALIASES = {"nan_analyze": "overflow_check", "acc_check": "run_ut", "multi_acc_check": "multi_run_ut"}


class _Terminated(BaseException):
    """SIGTERM, as CI systems send it, or SIGHUP from a closed terminal: cleans up as Ctrl-C does."""


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from msprobe.core.statistics.kernel import KERNEL

        print(f"msprobe {__version__} ({KERNEL} kernel)")
        parser.exit()


def run_msaccucmp() -> NoReturn:
    run(["msaccucmp"])


def run(prefix: Sequence[str] = ()) -> NoReturn:
    """Run the command line, with `prefix` ahead of its words, and end the process."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    gc.disable()  # a dump is millions of objects that live to the end
    sys.setswitchinterval(2e-4)  # or a thread that compresses would mostly wait for the interpreter's lock
    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, _terminate)
    try:
        status = main([*prefix, *sys.argv[1:]])
    except _Terminated as termination:
        status = 128 + termination.args[0]
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)  # all is closed by now, and freeing millions of objects one by one would take a second


def main(words: Sequence[str]) -> int:
    try:
        return run_guarded(lambda: _dispatch(words))
    except SystemExit as usage:
        if usage.code:
            from msprobe.cli.options.gate_options import fail_junit_of_refused_command

            fail_junit_of_refused_command(words)
        raise


def whole_parser() -> Parser:
    """Build the parser of all subcommands. It imports them all, so only shell completion uses it."""
    parser = _root_parser()
    commands = parser.add_subparsers()
    for name, about in _COMMANDS.items():
        aliases = [alias for alias, command in _ALIASES.items() if command == name]
        _import_command(name).add_arguments(commands.add_parser(name, help=about, aliases=aliases))
    return parser


def _root_parser() -> Parser:
    parser = Parser(
        prog="msprobe",
        description="Find the call at fault when a model's results differ between two devices.",
        epilog="commands:\n" + "\n".join(f"  {name:<23}{about}" for name, about in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("-V", "--version", action=_Version, nargs=0, help="show the version and the kernel in use")
    parser.add_argument("-f", "--framework", choices=("pytorch", "mindspore"), help="accepted, and never needed")
    return parser


def _import_command(name: str) -> ModuleType:
    return importlib.import_module(f"msprobe.cli.commands.{name}")


def _dispatch(words: Sequence[str]) -> int:
    parser = _root_parser()
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="see below")
    parser.add_argument("rest", nargs="*", metavar="...", help="see msprobe COMMAND --help")
    if words and (remedy := _ONLY_IN_MINDSTUDIO_PROBE.get(words[0])):
        raise UserError(f"{words[0]} is a command of mindstudio-probe alone", remedy)
    spelled = [_ALIASES.get(word, word) for word in words]
    split = next((index + 1 for index, word in enumerate(spelled) if word in _COMMANDS), len(words))
    name = parser.parse_args(spelled[:split] or ["--help"]).command

    command, parser = _import_command(name), Parser(prog=f"msprobe {name}", description=as_sentence(_COMMANDS[name]))
    if hasattr(command, "main"):
        return int(command.main(parser, list(words[split:])))
    command.add_arguments(parser)
    return int(command.run(parser.parse_intermixed_args(words[split:])))


def _terminate(number: int, _frame: object) -> None:
    raise _Terminated(number)
