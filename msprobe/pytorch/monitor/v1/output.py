"""Everything that `TrainerMon` writes for one rank: tables, call stacks, the model's structure and alerts."""

import json
import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch.distributed as dist

from msprobe.config.monitors.schema import TrainerMonConfig
from msprobe.core.files.output import replacing, writing_into
from msprobe.core.text import counted, printable
from msprobe.formats.monitor_folders import list_rank_folders, new_rank_folder, parse_stamp
from msprobe.formats.tables.csv_writer import csv_text
from msprobe.pytorch.monitor.csv_tables import Row, append_rows, steps_of_file
from msprobe.pytorch.monitor.sample import Owner, Sample
from msprobe.pytorch.monitor.v1.alerts import Alerts
from msprobe.pytorch.monitor.v1.anomalies import RANK_FILE, Anomaly, set_aside, write_anomalies
from msprobe.pytorch.monitor.v1.rows import RowNames, file_kind

log = logging.getLogger("msprobe")
_MOST_ANOMALIES = 10_000  # after a NaN every row has one, and the file is rewritten whole


class RankOutput:
    def __init__(self, root: Path, rank: int, append_between: list[str], pipeline_group: Any) -> None:
        self._root, self._rank, self._append_between = root, rank, append_between
        self._stage = 0 if pipeline_group is None else dist.get_rank(pipeline_group)
        self._mates = [rank] if pipeline_group is None else dist.get_process_group_ranks(pipeline_group)
        self._anomaly_file = root / "anomaly_detected" / f"rank{rank}" / RANK_FILE
        self._anomalies: list[Anomaly] | None = None  # None until a config asks for the file
        self._stacks_written = 0

    @cached_property
    def folder(self) -> Path:
        earlier = []
        if self._append_between:
            first, last = map(parse_stamp, self._append_between)
            own = (folder for folder in list_rank_folders(self._root) if folder.rank == self._rank and folder.stamp)
            if not (earlier := [folder.path for folder in own if folder.is_between(first, last)]):
                log.warning('rank %d has no folder in the range of "append_output", and starts a new one', self._rank)
        folder = earlier[-1] if earlier else new_rank_folder(self._root, self._rank)
        log.info("the monitor writes into %s", printable(str(folder)))
        return folder

    def write_tables(self, samples: list[Sample], step: int, names: RowNames, config: TrainerMonConfig) -> None:
        tables: dict[str, list[Row]] = {}
        for sample in samples:
            tables.setdefault(file_kind(sample), []).append(names.row(sample, step))
        for kind, rows in tables.items():
            append_rows(self.folder, f"{kind}_", step, steps_of_file(step, config.step_count_per_record), rows)

    def write_stacks(self, stacks: Mapping[Owner, str]) -> None:
        if len(stacks) > self._stacks_written:
            text = csv_text(["module_name", "stack_info"], ([str(owner), stack] for owner, stack in stacks.items()))
            with writing_into(self.folder), replacing(self.folder / "stack_info.csv") as file:
                file.write(text.encode("utf-8", "backslashreplace"))
            self._stacks_written = len(stacks)

    def write_structure(self, samples: list[Sample]) -> None:
        structure: dict[str, dict[str, dict[str, str]]] = {}
        for sample in samples:
            if (slot := sample.slot) and not sample.micro_step:
                key = slot.side if sample.kind == "actv" else f"{slot.side}_grad"
                is_bare = key == "output" and slot.total == 1
                container = "tensor" if is_bare else f"{'list' if key == 'input' else 'tuple'}[{slot.total}]"
                entry = structure.setdefault(str(sample.owner), {}).setdefault(key, {"config": container})
                size = f"size={tuple(sample.shape or ())}, dtype={sample.dtype}"
                entry["tensor" if is_bare else str(slot.place)] = size if sample.dtype else str(type(None))
        with writing_into(self.structure_file.parent), replacing(self.structure_file) as file:
            file.write(json.dumps(structure, indent=4).encode())

    @property
    def structure_file(self) -> Path:
        return self._root / "module_struct" / f"rank{self._rank}" / "module_struct.json"

    def begin_anomaly_file(self) -> None:
        if self._anomalies is None:
            set_aside(self._anomaly_file)
            write_anomalies(self._anomaly_file, [])
            self._anomalies = []

    def report_alerts(self, samples: list[Sample], step: int, names: RowNames, alerts: Alerts) -> None:
        """Log the step's first alert, and add all of them to the anomaly file if there is one."""
        found = []
        for number, sample in enumerate(samples):
            if message := alerts.check(tag := names.tag(sample), step, sample.values):
                anomaly = Anomaly(
                    rank=self._rank,
                    step=step,
                    micro_step=sample.micro_step or 0,
                    pp_stage=self._stage,
                    vpp_stage=sample.owner.chunk,
                    call_id=number,
                    tag_name=tag,
                    message=message,
                    group_mates=self._mates,
                )
                found.append(anomaly)
        if not found:
            return
        others = f" The step has {counted(len(found) - 1, 'more alert')}." if len(found) > 1 else ""
        log.warning("%s%s", printable(found[0].message), others)
        if self._anomalies is not None and len(self._anomalies) < _MOST_ANOMALIES:
            self._anomalies += found
            write_anomalies(self._anomaly_file, self._anomalies)
