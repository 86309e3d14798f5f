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
from msprobe.dump.model import Role
from msprobe.report.overflow_report import write_anomalies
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
    verdict, headline = _verdict_and_headline(report)
    console.show([Line("Verdict", f"{verdict}: {headline}", verdict), *_detail_lines(report, file)])
    fail_on = arguments.fail_on or ("never" if arguments.path is None else "error")
    return exit_status(verdict, bool(report.incomplete), fail_on)


def _verdict_and_headline(report: OverflowReport) -> tuple[Verdict, str]:
    if not all(anomaly.is_minus_inf for anomaly in report.anomalies):
        return Verdict.ERROR, "the run has NaN or infinities"
    if report.incomplete:
        return Verdict.ERROR, "the search is incomplete"
    if report.anomalies:
        return Verdict.WARNING, "no NaN or inf, but a -inf, which may be meant"
    if report.unchecked:
        return Verdict.WARNING, f"none found, but {report.unchecked:,} tensors have no statistics"
    if report.uncounted:
        return Verdict.WARNING, (
            f"none found, but in {report.uncounted:,} float16 results a mask would hide an overflow: "
            "record them with msprobe, or as tensors"
        )
    return Verdict.PASS, f"no NaN or overflow in {report.checked:,} tensors"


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
    file, origin, modules = anomaly
    step = "" if file.step is None else f"step {file.step}, "
    yield Line(label, f"{origin.call.name}  ({step}rank {file.rank or 0})", Verdict.ERROR)
    remark = "and no input does" if origin.value.role is Role.OUTPUT else "which no recorded call made"
    if origin.is_behind_mask:
        remark = "in more places than its inputs do"
    yield Line("", f"{origin.value.slot or 'it'} holds {origin.kinds}, {remark}")
    if frame := user_frame(origin.call.stack):
        yield Line("", f"at {frame}")
    if modules:
        yield Line("", f"in {modules[-1]}")
