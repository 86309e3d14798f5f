"""The JSON file of `overflow_check`, in mindstudio-probe's format."""

import json
from pathlib import Path
from typing import Any

from msprobe.core.files.output import ResultFolder
from msprobe.diagnosis.nonfinite.search_dump import Anomaly
from msprobe.dump.read.dump_json import read_record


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
