"""What the rules find in monitored runs."""

from typing import NamedTuple

from msprobe.comparison.results import Kind, Verdict
from msprobe.dump.curves.model import QUANTITY_ORDER, Channel, Quantity

STAGES = {
    Quantity.BATCH: "data",
    Quantity.WEIGHT: "data",
    Quantity.OUTPUT: "forward",
    Quantity.LOSS: "forward",
    Quantity.GRADIENT: "backward",
    Quantity.STATE: "update",
    Quantity.UPDATE: "update",
}


class Event(NamedTuple):
    step: int
    rank: int | None  # None for the merged parameters of all ranks
    channel: Channel
    kind: Kind
    rule: str
    reason: str
    verdict: Verdict = Verdict.ERROR  # a warning for what correct runs may do as well
    explains: float = 0.0  # for such a warning: the relative distance that it may cause in the tensors after it

    @property
    def running_order(self) -> tuple[int, int, int]:
        """The sort key that puts the cause first. Through a pipeline, the backward pass runs from the last rank."""
        quantity, rank = self.channel.key.quantity, self.rank or 0
        return self.step, QUANTITY_ORDER[quantity], -rank if quantity is Quantity.GRADIENT else rank
