"""The shell's command `pk`, which prints the records of calls."""

import argparse
import sys

from msprobe.cli import console
from msprobe.cli.shell.command_table import Session
from msprobe.cli.status import ExitStatus
from msprobe.core.files.reading import user_path
from msprobe.core.text import printable
from msprobe.inspection.pkl_records import Stack, look_up


def add_pk_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--file", required=True, help="a .pkl file or a dump.json")
    parser.add_argument("-n", "--name", required=True, metavar="PREFIX", help="how the names start")


def run_pk(arguments: argparse.Namespace, _session: Session) -> ExitStatus:
    path, seen = user_path(arguments.file), set()
    for record in look_up(path, arguments.name):
        if isinstance(record, Stack):
            console.echo_escaped(f"Trace back({record.name}):")
            for file, line, function, code in reversed(record.frames):
                console.echo_escaped(f'  File "{file}", line {line}, in {function}', f"    {code}")
        else:
            fields = "".join(f"[{key}: {value}]" for key, value in record.fields.items())
            if type(record) not in seen:
                console.echo("Statistic Info:")
            console.echo_escaped(f"  [{record.name}]{fields}")
        seen.add(type(record))
    if not seen:
        console.echo(printable(f"no name in {path} starts with {arguments.name}"), sys.stderr)
    return ExitStatus.OK
