"""`msprobe api_precision_compare`."""

import argparse

from msprobe.cli.commands.run_ut import show_totals
from msprobe.cli.status import ExitStatus
from msprobe.core.files.reading import user_path
from msprobe.replay.run_ut.precision_compare import compare_precision


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 1 when a call fails, none was checked, or a table is incomplete; 2 for unusable input."
    )
    add = parser.add_argument
    add("-npu", "--npu_csv_path", required=True, metavar="DETAILS", help="the accuracy_checking_details of the NPU")
    add("-gpu", "--gpu_csv_path", required=True, metavar="DETAILS", help="those of the GPU, for the same dump")
    add("-o", "--out_path", "--output_path", default=".", metavar="OUT", help="default: the working folder")


def run(arguments: argparse.Namespace) -> ExitStatus:
    paths = map(user_path, (arguments.npu_csv_path, arguments.gpu_csv_path, arguments.out_path))
    return show_totals(*compare_precision(*paths))
