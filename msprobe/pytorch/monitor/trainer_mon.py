"""`TrainerMon`, as scripts written for mindstudio-probe call it. It imports PyTorch when it is given a model."""

import os
from typing import TYPE_CHECKING, Any

from msprobe.capture.log_setup import show_messages
from msprobe.core.errors import UserError
from msprobe.core.files.reading import PathLike, user_path

if TYPE_CHECKING:
    from msprobe.pytorch.monitor.v1.run import Metrics, MonitorRun


class TrainerMon:
    """Writes statistics of a training's tensors to CSV files, in the folder that `MONITOR_OUTPUT_DIR` names.

        TrainerMon("monitor_config.json").set_monitor(model, optimizer)

    `process_group` is the pipeline's group, by which alerts are ordered. The other two arguments have no effect: a
    parameter's `main_grad` is read wherever it has one.
    """

    def __init__(
        self,
        config_file_path: PathLike,
        process_group: Any = None,
        params_have_main_grad: bool = True,
        opt_ty: str | None = None,
    ) -> None:
        from msprobe.pytorch.monitor.v1.config_file import ConfigFile

        show_messages()
        is_dynamic = os.environ.get("DYNAMIC_MONITOR", "").strip().lower() == "true"
        self._file = ConfigFile(user_path(config_file_path).absolute(), is_dynamic)
        self._root = user_path(os.environ.get("MONITOR_OUTPUT_DIR") or "monitor_output").absolute()
        self._pipeline_group, self._optimizer = process_group, None
        self._run: MonitorRun | None = None

    def set_monitor(
        self,
        model: Any,
        optimizer: Any,
        grad_acc_steps: Any = 1,
        tp_group: Any = None,
        dp_group: Any = None,
        start_iteration: int = 0,
    ) -> None:
        """Watch a module, or a list of virtual-pipeline chunks. Each step of `optimizer` ends a step and writes it.

        `grad_acc_steps` has no effect, since the micro-batches are counted. Reduced gradients that `tp_group` or
        `dp_group` replicates are written by the group's first rank alone. `start_iteration` numbers the first step.
        """
        from msprobe.pytorch.monitor.v1.planning import Groups
        from msprobe.pytorch.monitor.v1.run import MonitorRun

        if isinstance(optimizer, int):  # the order in mindstudio-probe's manual
            optimizer, tp_group, dp_group = grad_acc_steps, dp_group, tp_group
        if optimizer is None:
            raise UserError("TrainerMon has no optimizer, whose steps it counts", "give set_monitor the optimizer")
        self.stop()
        groups = Groups(self._pipeline_group, tp_group, dp_group)
        self._run = MonitorRun(self._file, self._root, model, optimizer, groups, start_iteration)

    def stop(self) -> None:
        """Remove all hooks. A script need not call this, since each step is written as it ends."""
        if self._run:
            self._run.close()
        self._run = None

    def set_wrapped_optimizer(self, optimizer: Any) -> None:
        """Keep the optimizer for `monitor_gnorm_with_ad`."""
        self._optimizer = optimizer

    def monitor_gnorm_with_ad(self, model: Any, optimizer: Any = None, *args: Any, **kwargs: Any) -> None:
        """Call `set_monitor`, under the name that it had before mindstudio-probe 1.2.2."""
        self.set_monitor(model, self._optimizer if optimizer is None else optimizer, *args, **kwargs)

    def generate_xy_metrics(self) -> "tuple[Metrics, Metrics]":
        """Return the statistics of this step's activations so far, and of their gradients."""
        return self._running().metrics_so_far("actv"), self._running().metrics_so_far("actv_grad")

    def generate_wgrad_metrics(self, post_grad_dict: object = None) -> "tuple[Metrics, Metrics]":
        """Return the statistics of the parameters' gradients as they are now, and as they were before the reduction."""
        return self._running().metrics_of_reduced(), self._running().metrics_so_far("grad_unreduced")

    @property
    def ops(self) -> list[str]:
        return list(self._file.config.ops)

    @ops.setter
    def ops(self, ops: list[str]) -> None:
        self._change(ops=list(ops))

    def reload_xy(self, xy_distribution: bool = False) -> None:
        """Switch the activations on or off."""
        self._change(xy_distribution=xy_distribution)

    def _change(self, **settings: object) -> None:
        self._file.config = self._file.config.model_copy(update=settings)
        if self._run:
            self._run.apply_config_between_steps()

    def _running(self) -> "MonitorRun":
        if self._run is None:
            raise UserError("TrainerMon watches no model", remedy="call set_monitor first")
        return self._run
