"""The API calls of a dump, with their records as they were written."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from msprobe.core.errors import UserError
from msprobe.dump.model import Dump, Format, Phase
from msprobe.dump.names import parse_call_name
from msprobe.dump.read.dump_json import attach_parents, attach_stacks, read_dump
from msprobe.dump.read.find_dumps import find_dumps
from msprobe.dump.tf32 import tf32_kinds
from msprobe.operators.table import find_operator

Record = dict[str, Any]
# These create a tensor or move it to a device, so there is no computation to check.
_NOT_COMPUTING = re.compile(
    r"(Torch|Tensor)\.(rand(n|int)?(_like)?|randperm|random_|uniform_|(as_|new_)?tensor|asarray|cpu|cuda|mtia|npu|xpu)"
)


class RecordedCall(NamedTuple):
    operator: str
    number: int
    forward: Record
    backward: Record | None
    tensor_folder: str
    is_msprobe_dump: bool  # and not mindstudio-probe's
    tf32_kinds: tuple[str, ...]  # the keys of `TF32_SWITCHES` that were on when it was recorded

    @property
    def name(self) -> str:
        return f"{self.operator}.{self.number}"

    @property
    def api(self) -> str:
        """The operator without its namespace, as `white_list` and `black_list` name it."""
        return self.operator.partition(".")[2]

    @property
    def unused_gradients(self) -> set[str]:
        """Return the slots of recorded gradients that no input takes. `cat` gives one to each of its parts."""
        if find_operator(self.operator).name not in ("cat", "stack"):
            return set()
        parts = tensor_leaves([self.forward.get("input_args"), self.forward.get("input_kwargs")])
        return {f"output.{place}" for place, (_, leaf) in enumerate(parts) if not leaf.get("requires_grad")}


def find_single_dump(path: Path) -> Path:
    files = [file.path for file in find_dumps(path).files if file.format is Format.RECORDS]
    files = [file for file in files if file.name != "debug.json"]
    if not files:
        raise UserError(f"{path} holds no dump.json", remedy="name a recording at level L1 or mix")
    if len(files) > 1:
        raise UserError(f"{path} holds {len(files):,} dumps of steps and ranks", f"name one, such as {files[0]}")
    return files[0]


def read_calls(path: Path) -> tuple[Dump, list[RecordedCall]]:
    records: dict[str, Any] = {}
    dump = read_dump(path, records.__setitem__)
    if dump.framework != "pytorch":
        raise UserError(f"{path} is a dump of {dump.framework:.40}", remedy="only PyTorch calls can be replayed")
    sections = [section for section in (dump.config or {}).values() if isinstance(section, dict)]
    if any(section.get("slice") or section.get("request_id") for section in sections):
        raise UserError(f"{path} holds only slices of its tensors", remedy='record without "slice" and "request_id"')
    attach_stacks(dump)
    attach_parents(dump)
    return dump, list(pair_records(records, dump.tensor_folder, dump.environment))


def pair_records(
    records: Mapping[str, Any], folder: Path, environment: Mapping[str, Any] | None
) -> Iterator[RecordedCall]:
    """Yield each API's forward record with its backward. Modules, random constructors and transfers are left out."""
    places = {parse_call_name(name): record for name, record in records.items() if not name.startswith("Module.")}
    reduced = tf32_kinds(environment)
    for (operator, number, phase), record in places.items():
        if _NOT_COMPUTING.fullmatch(operator):
            continue
        backward = places.get((operator, number, Phase.BACKWARD))
        has_forward = (operator, number, Phase.FORWARD) in places
        if phase is Phase.FORWARD or (phase is Phase.BACKWARD and not has_forward):
            forward = record if has_forward and isinstance(record, dict) else {}
            backward = backward if isinstance(backward, dict) else None
            yield RecordedCall(operator, number, forward, backward, str(folder), environment is not None, reduced)


def tensor_leaves(node: Any, slot: str = "") -> Iterator[tuple[str, Record]]:
    """Yield the slot and the record of each tensor within a nested record, in order."""
    if isinstance(node, dict) and isinstance(node.get("type"), str):
        if "shape" in node and "dtype" in node:
            yield slot, node
    elif isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from tensor_leaves(child, f"{slot}.{key}".lstrip("."))
