"""`python -m msprobe.core.monitor.anomaly_processor`."""

import argparse
from collections.abc import Sequence

from msprobe.cli import console
from msprobe.cli.options.argument_types import number_list, positive
from msprobe.cli.status import ExitStatus, run_guarded
from msprobe.core.files.reading import user_path
from msprobe.pytorch.monitor.v1.anomalies import EARLIEST_FILE, find_earliest, set_aside, write_anomalies


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m msprobe.core.monitor.anomaly_processor",
        description=f"List the earliest alerts of all ranks of a TrainerMon run, and write them to {EARLIEST_FILE}.",
    )
    add = parser.add_argument
    add("-d", "--data_path", required=True, metavar="DIR", help="the run's folder anomaly_detected")
    add("-o", "--out_path", "--output_path", metavar="DIR", help="default: the same folder")
    add("-k", "--topk", type=positive, default=8, metavar="K", help="how many to keep; default: %(default)s")
    add("-s", "--step", type=number_list, default=[], metavar="LIST", help="only these steps, such as 1,4-7")
    arguments = parser.parse_args(words)
    return run_guarded(lambda: _run(arguments))


def _run(arguments: argparse.Namespace) -> ExitStatus:
    earliest = find_earliest(user_path(arguments.data_path), arguments.topk, arguments.step)
    set_aside(path := user_path(arguments.out_path or arguments.data_path) / EARLIEST_FILE)
    write_anomalies(path, earliest)
    console.echo_escaped(*([anomaly.message for anomaly in earliest] or ["there is no alert"]), f"wrote {path}")
    return ExitStatus.OK
