"""How `TrainerMon` names a sample: its row in a CSV file, and its tag in an alert."""

import math
import re
from collections import Counter
from collections.abc import Collection

from msprobe.config.monitors.schema import TrainerMonConfig, known_statistics
from msprobe.pytorch.monitor.csv_tables import Row, rounded
from msprobe.pytorch.monitor.sample import Owner, Sample

_FEATURE_SUFFIXES = {
    "attention_hook": ".attention",
    "linear_hook": ".linear",
    "moe_router_weight_hook": ".moe_router",
    "moe_router_logit_hook": ".moe_router",
}
_TAG_ENDINGS = {"grad_unreduced": "acc_grad", "grad_reduced": "post_grad"}
_SQUASHED_BEGINNINGS = (r"layers?\.", r"embeddings?\.", "final", "output", "norm")  # in the order of their priority


class RowNames:
    def __init__(self, config: TrainerMonConfig, owners: Collection[Owner], rank: int) -> None:
        self._config, self._rank, self._ops = config, rank, known_statistics(config.ops)
        short = {owner: Owner(owner.chunk, _squashed(owner.name)) for owner in owners if config.squash_name}
        uses = Counter(short.values())
        self._short_names = {owner: own.name for owner, own in short.items() if uses[own] == 1}

    def row(self, sample: Sample, step: int) -> Row:
        row: Row = {"vpp_stage": sample.owner.chunk, "name": self._name(sample), "step": step}
        if (micro_step := self._shown_micro_step(sample)) is not None:
            row["micro_step"] = micro_step
        values = {op: rounded(value, self._config.ndigits) for op, value in sample.values.items()}
        if sample.kind in _FEATURE_SUFFIXES:
            return row | values
        shape, dtype = "nan" if sample.shape is None else str(sample.shape), sample.dtype or "nan"
        return row | {op: values.get(op, math.nan) for op in self._ops} | {"shape": shape, "dtype": dtype}

    def tag(self, sample: Sample) -> str:
        """Return a name such as `0:fc2.input:1/rank0/actv`."""
        micro_step = self._shown_micro_step(sample)
        name = f"{sample.owner.chunk}:{self._name(sample)}{'' if micro_step is None else f':{micro_step}'}"
        return f"{name}/rank{self._rank}/{_TAG_ENDINGS.get(sample.kind, sample.kind)}"

    def _name(self, sample: Sample) -> str:
        name = self._short_names.get(sample.owner, sample.owner.name)
        if slot := sample.slot:
            return f"{name}.{slot.side}_{slot.place}" if slot.total > 1 else f"{name}.{slot.side}"
        return name + _FEATURE_SUFFIXES.get(sample.kind, "")

    def _shown_micro_step(self, sample: Sample) -> int | None:
        return None if sample.kind == "grad_unreduced" and not self._config.monitor_mbs_grad else sample.micro_step


def file_kind(sample: Sample) -> str:
    return "other" if sample.kind in ("mg_direction", "collective") else sample.kind


def _squashed(name: str) -> str:
    matches = (re.match(rf"(?:.*\.)?({beginning}.*)", name) for beginning in _SQUASHED_BEGINNINGS)
    return next((match[1] for match in matches if match), name)
