"""The outcome of `overflow_check`: its verdict, and its JSON file in mindstudio-probe's format."""

import json
from pathlib import Path
from typing import Any

from msprobe.comparison.results import Verdict
from msprobe.core.files.output import ResultFolder
from msprobe.diagnosis.nonfinite.search_dump import Anomaly, OverflowReport
from msprobe.dump.read.dump_json import read_record


def verdict_and_headline(report: OverflowReport) -> tuple[Verdict, str]:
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


def describe_place(anomaly: Anomaly) -> str:
    step = "" if anomaly.file.step is None else f"step {anomaly.file.step}, "
    return f"{step}rank {anomaly.file.rank or 0}"


def write_anomalies(anomalies: list[Anomaly], output: Path) -> Path:
    content: dict[str, list[dict[str, Any]]] = {}
    for file, origin, modules in anomalies:
        call = origin.call
        content.setdefault(f"rank_{file.rank or 0}", []).append(
            {
                "op_name": call.name,
                "data_info": read_record(file.path, call.name),
                "construct_info": [*modules, call.name],
                "stack_info": call.stack,
            }
        )
    with ResultFolder(output) as folder:
        return folder.write("anomaly_analyze", "json", json.dumps(content, indent=1) + "\n")
