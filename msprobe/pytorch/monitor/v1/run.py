"""One training under `TrainerMon`: which steps are written, and what happens at the end of each."""

from pathlib import Path
from typing import Any

import torch

from msprobe.config.monitors.schema import TrainerMonConfig
from msprobe.core.errors import UserError
from msprobe.core.files.output import writing_into
from msprobe.pytorch.monitor.collectors.training import WatchedTraining
from msprobe.pytorch.monitor.plan import Plan
from msprobe.pytorch.monitor.sample import Sample
from msprobe.pytorch.monitor.v1.alerts import Alerts
from msprobe.pytorch.monitor.v1.config_file import ConfigFile
from msprobe.pytorch.monitor.v1.output import RankOutput
from msprobe.pytorch.monitor.v1.planning import Groups, make_plan
from msprobe.pytorch.monitor.v1.rows import RowNames

Metrics = dict[str, dict[str, torch.Tensor]]  # by tag, and then by statistic


class MonitorRun:
    def __init__(self, file: ConfigFile, root: Path, model: Any, optimizer: Any, groups: Groups, step: int) -> None:
        with writing_into(root):  # a folder that cannot be made is refused now, and not after the first step
            self._file, self._groups = file, groups
        self._step, self._steps_written = step, 0
        self._training = WatchedTraining(model, optimizer, self._end_step)
        self._output = RankOutput(root, self._training.rank, file.config.append_output, groups.pipeline)
        self._apply_config()
        self._begin_step()

    def close(self) -> None:
        self._training.close()

    def apply_config_between_steps(self) -> None:
        """Follow a changed config at once, unless the step has begun. Then it applies from the next one."""
        if not len(self._training.samples):
            self._begin_step()

    def metrics_so_far(self, kind: str) -> Metrics:
        return self._as_metrics([sample for sample in self._training.samples.so_far() if sample.kind == kind])

    def metrics_of_reduced(self) -> Metrics:
        return self._as_metrics(self._training.reduced_gradients())

    def _as_metrics(self, samples: list[Sample]) -> Metrics:
        return {
            self._names.tag(sample): {op: torch.tensor(value) for op, value in sample.values.items()}
            for sample in samples
        }

    def _apply_config(self) -> None:
        training, config = self._training, self._file.config
        self._config: TrainerMonConfig = config  # the one in force, which during a step may no longer be the file's
        self._names = RowNames(config, [*training.modules, *training.parameters], training.rank)
        self._alerts = Alerts(config.alert.rules)
        self._plan: Plan | None = None
        if self._file.is_on and training.rank in (config.module_ranks or [training.rank]):
            self._plan = make_plan(config, training, self._groups)
            if config.alert.dump:
                training.samples.guarded(self._output.begin_anomaly_file)()

    def _begin_step(self) -> None:
        if self._config is not self._file.config:
            self._apply_config()
        is_due = self._config.print_struct or self._config.selects(self._step, self._steps_written)
        self._training.follow(self._plan if is_due else None)

    def _end_step(self) -> None:
        self._steps_written += self._training.plan is not None
        self._training.finish_step(self._write)
        if self._file.is_on:
            self._stop_if_asked()
        self._step += 1
        if self._file.reload_if_changed():
            self._steps_written = 0
        self._begin_step()

    def _write(self, samples: list[Sample]) -> None:
        if self._config.print_struct:
            self._output.write_structure(samples)
            return
        self._output.write_tables(samples, self._step, self._names, self._config)
        self._output.write_stacks(self._training.stacks)
        if self._config.alert.rules:
            self._output.report_alerts(samples, self._step, self._names, self._alerts)

    def _stop_if_asked(self) -> None:
        """End the training for the two keys that ask for a look at it, as mindstudio-probe does."""
        collectives = self._config.cc_distribution
        if self._config.print_struct:
            key, result = "print_struct", f"the model's structure is in {self._output.structure_file.parent.parent}"
        elif collectives.enable and collectives.cc_log_only and self._steps_written > 1:
            key, result = "cc_log_only", "the calls of the collectives are in the log"
        else:
            return
        self.close()
        raise UserError(f'the training stops here, as "{key}" asks: {result}', f'set "{key}" to false to train')
