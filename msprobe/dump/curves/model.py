"""The records that hold a monitored run in memory, whichever program wrote it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Steps = NDArray[np.int64]
Numbers = NDArray[Any]  # of floats
COMPILED_NODE = "CompiledFunctionBackward"  # stands for all that `torch.compile` has put into one graph


class Quantity(Enum):
    """What a channel follows, in the order in which a step comes to it."""

    BATCH = "batch"  # an argument of the model
    WEIGHT = "weight"  # a parameter before the update
    OUTPUT = "output"  # of a module
    LOSS = "loss"
    GRADIENT = "gradient"  # as the optimizer gets it
    STATE = "state"  # the optimizer's, after the update
    UPDATE = "update"  # what the optimizer added to a parameter


QUANTITY_ORDER = {quantity: place for place, quantity in enumerate(Quantity)}
PASS_QUANTITIES = (Quantity.BATCH, Quantity.OUTPUT, Quantity.LOSS)
PARAMETER_QUANTITIES = (Quantity.WEIGHT, Quantity.GRADIENT, Quantity.STATE, Quantity.UPDATE)


class ChannelKey(NamedTuple):
    quantity: Quantity
    name: str  # of an argument, a module or a parameter, without the prefixes of wrappers
    state: str = ""  # the key in the optimizer's state, such as `exp_avg`


class Channel(NamedTuple):
    """One tensor that is followed through the steps."""

    key: ChannelKey
    dtype: str = "float32"
    class_name: str = ""  # of the module that has the output or the parameter
    shape: tuple[int, ...] = ()  # of a whole parameter, or of the first tensor that was seen
    group: int | None = None  # a parameter's place in `param_groups`, counted through all optimizers
    # The flat index in the whole parameter at which this rank's part begins. None for a part that is no such range.
    start: int | None = 0

    @property
    def module(self) -> str:
        """The path of the module that it belongs to, which is empty for the model itself."""
        quantity, name, _ = self.key
        if quantity in (Quantity.BATCH, Quantity.LOSS):
            return ""
        return name if quantity is Quantity.OUTPUT else name.rpartition(".")[0]


class Setting(NamedTuple):
    """One number in an optimizer's `param_groups`. Those of a tuple are `betas.0` and `betas.1`."""

    group: int
    name: str


class Block(NamedTuple):
    """Some steps of a run. The axes are the steps, then the channels or the settings, and then the buckets."""

    steps: Steps
    elements: Numbers  # 0 where the step had no such tensor
    norms: Numbers  # L2. NaN or infinite if any element is
    sketches: Numbers  # see `core.statistics.short_sketch`. A loss is its own first bucket. Norms alone have no buckets
    settings: Numbers  # NaN where a step had none
    passes: Numbers  # the model's calls, such as micro-batches; 0 if they were not seen
    loss_scales: Numbers  # 1 without a scaler
    is_skipped: NDArray[np.bool_]  # the scaler left the update out


class Graph(NamedTuple):
    """What the autograd graph of a run's first loss shows. It is empty if no loss was found."""

    nodes: frozenset[str] = frozenset()  # their names without numbers: `ReluBackward`
    after_choices: frozenset[str] = frozenset()  # the modules whose outputs come first after a node such as top-k
    compiled_dtypes: frozenset[str] = frozenset()  # the floats that compiled code keeps for its backward pass
    ahead_of_kinks: frozenset[str] = frozenset()  # the parameters whose gradients pass no node such as ReLU's

    @classmethod
    def join(cls, graphs: Iterable["Graph"]) -> "Graph":
        return cls(*(frozenset().union(*field) for field in zip(*graphs, strict=True)))


@dataclass(slots=True)
class Description:
    """What is known of one rank's run without reading its steps."""

    path: Path
    steps: Steps  # in rising order
    channels: list[Channel]  # outputs in the order of their calls, and parameters in the model's
    settings: list[Setting] = field(default_factory=list)
    setup: dict[str, Any] | None = None
    graph: Graph = field(default_factory=Graph)
    has_sketches: bool = True
    has_sizes: bool = True  # or else `elements` only says whether a step had the tensor
    resolution: float = 0.0  # the least by which two norms can differ, if they were written with few decimal places
    failure: str | None = None  # why the run or its monitor stopped early
    omissions: list[str] = field(default_factory=list)  # what was not watched, or makes the check weak
    # `channels` has each as it first was. These are the steps from which one has another dtype, group or place.
    changes: list[tuple[int, Channel]] = field(default_factory=list)


class Curves(Protocol):
    """One rank of a monitored run."""

    description: Description

    def read(self, steps: Steps) -> Block:
        """Return these steps, which the run has. Callers ask for them in rising order, a few hundred at a time."""


Ranks = dict[int, Curves]
