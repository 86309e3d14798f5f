"""`msprobe overflow_check`, which mindstudio-probe 8.x calls `nan_analyze`."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from msprobe.cli import console
from msprobe.cli.options.gate_options import add_fail_on, exit_status
from msprobe.cli.status import ExitStatus
from msprobe.comparison.results import Verdict
from msprobe.core.errors import UserError
from msprobe.core.files.reading import user_path
from msprobe.diagnosis.nonfinite.search_dump import Anomaly, OverflowReport, find_anomalies
from msprobe.dump.frames import user_frame
from msprobe.report.overflow_report import describe_place, verdict_and_headline, write_anomalies
from msprobe.report.summary_text import Line

_LISTED = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "nan_analyze is another name for this command. Exit status: 1 when the verdict reaches --fail-on, or the "
        "search is incomplete; 2 for unusable input; 3 when msprobe itself failed; otherwise 0."
    )
    add = parser.add_argument
    add("path", nargs="?", metavar="DUMP", help="a dump root, step folder, rank folder or dump.json")
    add("-i", "--input_path", metavar="DUMP", help="the same, as mindstudio-probe spells it")
    add("-o", "--output_path", nargs="?", default="output", const="output", metavar="OUT", help="default: ./output")
    add_fail_on(parser, default="error, and never with -i")


def run(arguments: argparse.Namespace) -> ExitStatus:
    paths = [path for path in (arguments.path, arguments.input_path) if path is not None]
    if len(paths) != 1:
        raise UserError("overflow_check needs one dump", remedy="msprobe overflow_check -i DUMP")
    report = find_anomalies(user_path(paths[0]))
    file = write_anomalies(report.anomalies, user_path(arguments.output_path)) if report.anomalies else None
    verdict, headline = verdict_and_headline(report)
    console.show([Line("Verdict", f"{verdict}: {headline}", verdict), *_detail_lines(report, file)])
    fail_on = arguments.fail_on or ("never" if arguments.path is None else "error")
    return exit_status(verdict, bool(report.incomplete), fail_on)


def _detail_lines(report: OverflowReport, file: Path | None) -> Iterator[Line]:
    for index, anomaly in enumerate(report.anomalies[:_LISTED]):
        yield from _anomaly_lines("Also" if index else "Suspect", anomaly)
    if len(report.anomalies) > _LISTED:
        yield Line("Also", f"{len(report.anomalies) - _LISTED:,} more, in the file")
    yield from console.labelled("Incomplete", report.incomplete, Verdict.ERROR, most=_LISTED)
    if report.has_masks:
        yield Line("Note", "infinities that a call was asked to fill in, and -inf among the inputs, count as masks")
    if file:
        yield Line("Files", str(file), is_path=True)


def _anomaly_lines(label: str, anomaly: Anomaly) -> Iterator[Line]:
    _, origin, modules = anomaly
    yield Line(label, f"{origin.call.name}  ({describe_place(anomaly)})", Verdict.ERROR)
    yield Line("", f"{origin.value.slot or 'it'} {origin.describe()}")
    if frame := user_frame(origin.call.stack):
        yield Line("", f"at {frame}")
    if modules:
        yield Line("", f"in {modules[-1]}")
