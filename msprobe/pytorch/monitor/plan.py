"""What to collect in a step. Each of the two monitors makes this from its own kind of config."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from msprobe.config.monitors.schema import CollectiveOptions
from msprobe.pytorch.monitor.sample import Measures, Owner


@dataclass(frozen=True, slots=True)
class Plan:
    measures: Mapping[str, Measures]  # for each kind of sample that is wanted, apart from the features
    modules: Collection[Owner] = ()
    parameters: Collection[Owner] = ()
    replicated: Collection[Owner] = ()  # the parameters whose reduced gradient another rank writes
    each_micro_batch: bool = False  # or else only the last one's unreduced gradient is kept
    moments_after_update: bool = False
    features: Mapping[str, Collection[Owner]] = field(default_factory=dict)
    is_batch_first: bool = False  # the order of the axes that an attention is given
    collectives: CollectiveOptions | None = None
    keeps_stacks: bool = False
