"""A sink decides which calls a `task` of `config.json` keeps. To add one, subclass `base.Sink` and list it here."""

import pkgutil

from msprobe.capture.sinks.base import Sink
from msprobe.config.config_json.schema import Config

# By name, so that a run imports only the one that it uses.
SINKS = {
    "statistics": "msprobe.capture.sinks.statistics:StatisticsSink",
    "tensor": "msprobe.capture.sinks.tensor:TensorSink",
    "overflow_check": "msprobe.capture.sinks.overflow_check:OverflowCheckSink",
    "structure": "msprobe.capture.sinks.structure:StructureSink",
    "online": "msprobe.capture.sinks.online:OnlineSink",
}


def sink_class(config: Config) -> type[Sink]:
    """Return the class for the config's task. `free_benchmark` and `grad_probe` write their own files instead."""
    task = "online" if config.task == "tensor" and config.tensor.online_run_ut else config.task
    return pkgutil.resolve_name(SINKS[task]) if task in SINKS else Sink
