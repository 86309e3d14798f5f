"""`TrainerMonitorV2`, as scripts written for mindstudio-probe call it."""

import logging
from itertools import chain, count
from pathlib import Path
from typing import Any, get_args

from msprobe.capture.log_setup import show_messages
from msprobe.config.config_json.fields import suggest_choice
from msprobe.config.monitors.schema import Framework, Monitor, MonitorV2Config, known_statistics
from msprobe.config.monitors.validation import NO_MINDSPORE, load_monitor_config
from msprobe.core.errors import UserError
from msprobe.core.files.output import writing_into
from msprobe.core.files.reading import PathLike, user_path
from msprobe.core.text import printable
from msprobe.pytorch.monitor.collectors.training import WatchedTraining
from msprobe.pytorch.monitor.csv_tables import Row, append_rows, steps_of_file
from msprobe.pytorch.monitor.plan import Plan
from msprobe.pytorch.monitor.sample import Measures, Sample

log = logging.getLogger("msprobe")
# For each kind of sample, the monitor that writes it and its `scope`.
_PLACES = {
    "actv": ("module", "forward"),
    "actv_grad": ("module", "backward"),
    "grad_unreduced": ("weight_grad", "unreduced"),
    "grad_reduced": ("weight_grad", "reduced"),
    "exp_avg": ("optimizer", "exp_avg"),
    "exp_avg_sq": ("optimizer", "exp_avg_sq"),
    "param_origin": ("param", "param_origin"),
    "param_updated": ("param", "param_updated"),
    "collective": ("cc", "comm"),
}


class TrainerMonitorV2:
    """Writes statistics of a training's tensors to CSV files, from `start` to `stop`."""

    def __init__(self, config_path: PathLike, fr: str | None = None) -> None:
        if fr is not None and fr.lower() not in get_args(Framework):
            raise UserError(f"fr is {fr!r}", suggest_choice(fr, get_args(Framework)))
        if fr is not None and fr.lower() in ("mindspore", "ms"):
            raise UserError(*NO_MINDSPORE)
        show_messages()
        self._config = load_monitor_config(user_path(config_path), MonitorV2Config)
        self._root = user_path(self._config.output_dir or ".").absolute()
        self._training: WatchedTraining | None = None
        self._plan: Plan | None = None
        self._folder: Path | None = None
        self._step = self._steps_written = 0
        self._counts_steps = False

    def start(self, model: Any = None, optimizer: Any = None, **context: Any) -> None:
        """Watch a module, or a list of them. `context` has no effect, since the micro-batches are counted."""
        if self._training:  # scripts also call this at the top of each step
            return
        self._counts_steps = optimizer is not None and self._config.patch_optimizer_step
        self._training = training = WatchedTraining([] if model is None else model, optimizer, self._after_update)
        if training.rank in (self._config.rank or [training.rank]):
            self._plan = _make_plan(self._config, training, has_optimizer=optimizer is not None)
            self._folder = self._folder or _claim_folder(self._root, training.rank)
        self._begin_step(training)

    def step(self) -> None:
        """End a step, unless the optimizer's steps do that."""
        if self._training is None:
            raise UserError("TrainerMonitorV2 has not been started", remedy="call start before step")
        if self._counts_steps:
            self._training.samples.warn_once("step() does nothing, since the optimizer's steps are counted")
        else:
            self._end_step(self._training)

    def stop(self) -> None:
        """Remove all hooks. What has been measured since the end of the last step is dropped."""
        if self._training:
            self._training.close()
        self._training = None

    def _after_update(self) -> None:
        if self._training and self._counts_steps:
            self._end_step(self._training)

    def _begin_step(self, training: WatchedTraining) -> None:
        training.follow(self._plan if self._config.selects(self._step, self._steps_written) else None)

    def _end_step(self, training: WatchedTraining) -> None:
        self._steps_written += training.plan is not None
        training.finish_step(self._write)
        self._step += 1
        self._begin_step(training)

    def _write(self, samples: list[Sample]) -> None:
        assert self._folder
        last = max((sample.micro_step or 0 for sample in samples if sample.kind == "grad_unreduced"), default=0)
        tables: dict[str, list[Row]] = {}
        for sample in (sample for sample in samples if sample.values):
            tables.setdefault(_PLACES[sample.kind][0], []).append(_row(sample, self._step, last))
        steps = steps_of_file(self._step, self._config.step_count_per_record, self._config.start_step)
        for monitor, rows in tables.items():
            append_rows(self._folder, f"{monitor}_step", self._step, steps, rows)


def _make_plan(config: MonitorV2Config, training: WatchedTraining, has_optimizer: bool) -> Plan:
    monitors, warn = config.monitors, training.samples.warn_once
    is_on = {
        "module": monitors.module.enabled,
        "weight_grad": monitors.weight_grad.enabled,
        "optimizer": monitors.optimizer.enabled and monitors.optimizer.mv_distribution,
        "param": monitors.param.enabled and monitors.param.param_distribution,
        "cc": monitors.cc.enabled and training.rank in (monitors.cc.module_ranks or [training.rank]),
    }
    if not training.modules and any(is_on[name] for name in is_on if name != "cc"):
        warn("start() was given no model, so only collectives can be recorded")
    elif not has_optimizer and (is_on["weight_grad"] or is_on["optimizer"] or is_on["param"]):
        warn("start() was given no optimizer, so reduced gradients, moments and parameters are not recorded")
    targets = monitors.module.targets
    for target in targets if is_on["module"] else ():
        if not any(target in owner.name for owner in training.modules):
            warn(f'"{target:.200}" in "targets" matches no module on rank {training.rank}')
    chosen: dict[str, Monitor] = {kind: getattr(monitors, name) for kind, (name, _) in _PLACES.items() if is_on[name]}
    return Plan(
        {kind: Measures(known_statistics(monitor.ops), monitor.eps) for kind, monitor in chosen.items()},
        modules=[owner for owner in training.modules if not targets or any(part in owner.name for part in targets)],
        parameters=set(training.parameters),
        each_micro_batch=monitors.weight_grad.monitor_mbs_grad,
        moments_after_update=True,
        collectives=monitors.cc if is_on["cc"] else None,
    )


def _claim_folder(root: Path, rank: int) -> Path:
    """Make the rank's folder. If an earlier run has written into it, take that in `run2`, `run3` and so on."""
    runs = chain([root], (root / f"run{number}" for number in count(2)))
    folder = next(folder for run in runs if not any((folder := run / f"rank_{rank}").glob("*.csv")))
    with writing_into(folder):
        log.info("the monitor writes into %s", printable(str(folder)))
    return folder


def _row(sample: Sample, step: int, last_micro_step: int) -> Row:
    monitor, scope = _PLACES[sample.kind]
    name = sample.owner.name
    if sample.slot:
        name += f".{'grad_' if scope == 'backward' else ''}{sample.slot.side}.{sample.slot.place}"
    elif monitor == "optimizer":
        name += f".{scope}"
    row: Row = {"vpp_stage": sample.owner.chunk, "step": step, "module_name": name, "scope": scope}
    if monitor in ("module", "weight_grad"):
        row["micro_step"] = 1 + (last_micro_step if sample.micro_step is None else sample.micro_step)
    return row | sample.values
