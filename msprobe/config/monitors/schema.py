"""The keys of the two monitors' config files, with mindstudio-probe's defaults."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from msprobe.config.config_json.fields import PathText
from msprobe.formats.monitor_folders import STATISTICS, parse_stamp

Feature = Literal["attention_hook", "linear_hook", "moe_router_weight_hook", "moe_router_logit_hook"]
Framework = Literal["pytorch", "pt", "torch", "mindspore", "ms"]


def _check_patterns(patterns: list[str]) -> list[str]:
    for pattern in patterns:
        try:
            re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"correct the pattern: {error}") from None
    return patterns


def _check_stamps(stamps: list[str]) -> list[str]:
    if len(stamps) not in (0, 2) or not all(map(parse_stamp, stamps)):
        raise ValueError('give two stamps of folders, such as ["Dec03_21-34-40", "Dec03_21-34-41"]')
    return stamps


# JSON's 1e8 is read as a float.
Whole = Annotated[
    int, BeforeValidator(lambda value: int(value) if isinstance(value, float) and value.is_integer() else value)
]
Natural = Annotated[Whole, Field(ge=0)]
Positive = Annotated[Whole, Field(ge=1)]
Magnitude = Annotated[float, Field(ge=0)]


class Section(BaseModel):
    """Unknown keys are kept, so that `validation.py` can tell a misspelt key from one of another version."""

    model_config = ConfigDict(strict=True, extra="allow", frozen=True)


class Schedule(Section):
    """Which steps a monitor writes."""

    MONITOR: ClassVar[str]

    start_step: Natural = 0
    step_interval: Positive = 1
    collect_times: Natural = 100_000_000
    step_count_per_record: Annotated[Positive, Field(le=1_000_000)] = 1

    def selects(self, step: int, steps_written: int) -> bool:
        is_on_interval = step >= self.start_step and (step - self.start_step) % self.step_interval == 0
        return is_on_interval and steps_written < self.collect_times


class CollectiveOptions(Section):
    cc_pre_hook: bool = False
    cc_log_only: bool = False
    cc_codeline: Annotated[list[str], AfterValidator(_check_patterns)] = []


class CcDistribution(CollectiveOptions):
    enable: bool = False


class RuleArguments(Section):
    threshold: Magnitude | None = None


class AlertRule(Section):
    rule_name: Literal["AnomalyNan", "AnomalyTurbulence"]
    args: RuleArguments = RuleArguments()


class Alert(Section):
    rules: list[AlertRule] = []
    dump: bool = False


class TrainerMonConfig(Schedule):
    MONITOR = "TrainerMon"

    targets: dict[str, Any] = {}
    wg_distribution: bool = False
    monitor_mbs_grad: bool = False
    xy_distribution: bool = False
    all_xy: bool = False
    forward_only: bool = False
    backward_only: bool = False
    param_distribution: bool = False
    mv_distribution: bool = False
    mg_direction: bool = False
    ur_distribution: bool = False
    cc_distribution: CcDistribution = CcDistribution()
    recording_l2_features: bool = False
    l2_targets: dict[Feature, list[str]] = {}
    sa_order: Annotated[
        Literal["s,b,h,d", "b,s,h,d"],
        BeforeValidator(lambda order: order.replace(" ", "") if isinstance(order, str) else order),
    ] = "s,b,h,d"
    ops: list[str] = ["norm"]
    eps: Magnitude = 1e-8
    format: Literal["csv", "tensorboard", "api"] = "csv"
    ndigits: Annotated[Positive, Field(le=20)] = 6
    module_ranks: list[Natural] = []
    print_struct: bool = False
    stack_info: bool = False
    squash_name: bool = False
    append_output: Annotated[list[str], AfterValidator(_check_stamps)] = []
    alert: Alert = Alert()
    dynamic_on: bool = False


class Monitor(Section):
    """One entry of `TrainerMonitorV2`'s `monitors`."""

    enabled: bool = False
    ops: list[str] = ["min", "max", "mean", "norm", "nans"]
    eps: Magnitude = 1e-8


class ModuleMonitor(Monitor):
    enabled: bool = True
    targets: list[str] = []


class WeightGradMonitor(Monitor):
    monitor_mbs_grad: bool = False
    micro_batch_number: Positive = 1
    grad_acc_steps: Positive = 1


class OptimizerMonitor(Monitor):
    mv_distribution: bool = True


class ParamMonitor(Monitor):
    param_distribution: bool = True


class CcMonitor(Monitor, CollectiveOptions):
    module_ranks: list[Natural] = []


class Monitors(Section):
    module: ModuleMonitor = ModuleMonitor(enabled=False)
    weight_grad: WeightGradMonitor = WeightGradMonitor()
    optimizer: OptimizerMonitor = OptimizerMonitor()
    param: ParamMonitor = ParamMonitor()
    cc: CcMonitor = CcMonitor()


class MonitorV2Config(Schedule):
    MONITOR = "TrainerMonitorV2"

    framework: Framework = "pytorch"
    output_dir: PathText = "./"
    format: Literal["csv"] = "csv"
    async_write: bool = False
    rank: Annotated[list[Natural], BeforeValidator(lambda ranks: [ranks] if type(ranks) is int else ranks)] = []
    stop_step: Natural | None = None
    patch_optimizer_step: bool = True
    monitors: Monitors = Monitors()

    def selects(self, step: int, steps_written: int) -> bool:
        return super().selects(step, steps_written) and (self.stop_step is None or step < self.stop_step)


def known_statistics(ops: list[str]) -> tuple[str, ...]:
    """Return the `ops` that exist, each once and in their order, or the norm if there is none."""
    return tuple(dict.fromkeys(op for op in ops if op in STATISTICS)) or ("norm",)
