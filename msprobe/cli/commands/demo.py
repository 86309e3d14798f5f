"""`msprobe demo`."""

import argparse
import shlex

from msprobe.cli import console
from msprobe.cli.commands import compare
from msprobe.cli.status import ExitStatus
from msprobe.core.files.reading import user_path
from msprobe.demo import write_demo


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output_path", default="output", metavar="OUT", help="default: ./output")


def run(arguments: argparse.Namespace) -> ExitStatus:
    folder = user_path(arguments.output_path)
    words = ["-i", str(write_demo(folder)), "-o", str(folder)]
    console.echo("Recorded a small transformer twice. In the target, one matmul leaves its last two columns at zero.")
    console.echo_escaped(f"$ msprobe compare {shlex.join(words)}", "")
    parser = argparse.ArgumentParser()
    compare.add_arguments(parser)
    return compare.run(parser.parse_args(words))
