"""The JSON file of `overflow_check`, in mindstudio-probe's format."""

import json
from pathlib import Path
from typing import Any

from msprobe.core.files.output import ResultFolder
from msprobe.core.files.reading import read_bytes
from msprobe.diagnosis.nonfinite.search_dump import Anomaly
from msprobe.dump.read.dump_json import MAX_JSON_BYTES
from msprobe.dump.read.json_stream import JsonStream


def write_anomalies(anomalies: list[Anomaly], output: Path) -> Path:
    content: dict[str, list[dict[str, Any]]] = {}
    for file, origin, modules in anomalies:
        call = origin.call
        content.setdefault(f"rank_{file.rank or 0}", []).append(
            {
                "op_name": call.name,
                "data_info": _read_record(file.path, call.name),
                "construct_info": [*modules, call.name],
                "stack_info": call.stack,
            }
        )
    with ResultFolder(output) as folder:
        draft, final = folder.stage("anomaly_analyze", "json")
        draft.write_text(json.dumps(content, indent=1) + "\n", encoding="ascii")
    return final


def _read_record(path: Path, name: str) -> Any:
    """Return the call as it was recorded, with the keys that the reader drops. The file may be cut off."""
    stream = JsonStream(read_bytes(path, MAX_JSON_BYTES).decode("utf-8-sig", "surrogateescape"))
    for key in stream.keys():  # noqa: SIM118 (not a dict)
        if key == "data":
            return next(record for other, record in ((n, stream.value()) for n in stream.keys()) if other == name)  # noqa: SIM118
        stream.value()
    return None
