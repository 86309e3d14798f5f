"""`anomaly.json`, in which each rank lists its alerts, and the search for the earliest ones of all ranks."""

import json
from collections.abc import Collection, Mapping
from itertools import count
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from msprobe.core.errors import UserError
from msprobe.core.files.output import replacing, writing_into
from msprobe.core.files.reading import read_bytes, require_existing, walk

RANK_FILE, EARLIEST_FILE = "anomaly.json", "anomaly_analyse.json"
_MAX_BYTES = 1 << 30
# By the last part of a tag. Whatever is not listed is taken at the optimizer's step.
_FORWARD, _BACKWARD, _UPDATE = range(3)
_PHASES = {
    **dict.fromkeys(("actv", "attention_hook", "linear_hook"), _FORWARD),
    **dict.fromkeys(("moe_router_weight_hook", "moe_router_logit_hook"), _FORWARD),
    **dict.fromkeys(("actv_grad", "acc_grad", "pre_grad"), _BACKWARD),
}


class Anomaly(BaseModel):
    rank: int
    step: int
    micro_step: int
    pp_stage: int
    vpp_stage: int
    call_id: int
    tag_name: str
    message: str
    group_mates: list[int]

    @property
    def key(self) -> str:
        return f"{self.tag_name}_step_{self.step}_call_{self.call_id}"

    def time(self) -> tuple[int, ...]:
        """Return a sort key for when it happened. The backward pass runs through the stages from the last one."""
        phase = _PHASES.get(self.tag_name.rpartition("/")[2], _UPDATE)
        direction = 1 if phase == _FORWARD else -1
        stages = direction * self.vpp_stage, direction * self.pp_stage
        return self.step, phase == _UPDATE, self.micro_step, phase, *stages, self.call_id, self.rank


def write_anomalies(path: Path, anomalies: Collection[Anomaly]) -> None:
    with writing_into(path.parent), replacing(path) as file:
        file.write(json.dumps({anomaly.key: anomaly.model_dump() for anomaly in anomalies}, indent=1).encode())


def set_aside(path: Path) -> None:
    """Keep an earlier run's file as `NAME.1`, `NAME.2` and so on, unless it lists nothing."""
    with writing_into(path.parent):
        if path.is_file() and path.stat().st_size > len("{}"):
            path.rename(next(kept for n in count(1) if not (kept := path.with_name(f"{path.name}.{n}")).exists()))


def find_earliest(root: Path, most: int, steps: Collection[int]) -> list[Anomaly]:
    """Return the earliest anomalies of all ranks below `root`. If `steps` lists any, only theirs count."""
    require_existing(root)
    files = [folder / RANK_FILE for folder, names in walk(root) if RANK_FILE in names]
    if not files:
        raise UserError(f"{root} holds no {RANK_FILE}", 'name the folder anomaly_detected of a run with "dump": true')
    found = [anomaly for file in files for anomaly in _read(file).values() if not steps or anomaly.step in steps]
    return sorted(found, key=Anomaly.time)[:most]


def _read(path: Path) -> Mapping[str, Anomaly]:
    try:
        return TypeAdapter(dict[str, Anomaly]).validate_python(json.loads(read_bytes(path, _MAX_BYTES).strip() or "{}"))
    except (ValueError, RecursionError) as error:
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        raise UserError(f"{path} is damaged: {reason}", remedy="copy the file again as it was written") from None
