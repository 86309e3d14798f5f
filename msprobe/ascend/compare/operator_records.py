"""What the values, calls and tables of Ascend operators hold beyond those of any other dump."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from msprobe.ascend.compare.operator_request import NetworkOptions
from msprobe.comparison.results import Table
from msprobe.dump.model import BareValue, Call

if TYPE_CHECKING:
    from msprobe.ascend.files.device_tensor import DeviceTensor


@dataclass(slots=True)
class OperatorValue(BareValue):
    """A tensor of an Ascend operator, or its ground truth."""

    layout: str = "ND"  # in which it is compared
    device: "DeviceTensor | None" = None
    dtype: str | None = None  # as it is stored, where `content` has the one that it is judged by


@dataclass(slots=True)
class OperatorCall(Call):
    """An operator of an Ascend graph, whose `number` is its id there. One that left no dump has no values."""

    type: str = ""
    group: int = 0  # operators that stand for the same ones of the framework share it
    originals: tuple[str, ...] = ()  # the framework's operators that were fused into it
    remark: str = ""  # why it was not compared
    has_kernel: bool = True

    @property
    def originals_cell(self) -> str:
        return ",".join(self.originals) or "*"


@dataclass(slots=True, kw_only=True)
class OperatorTable(Table):
    """One step of one model, on both sides."""

    network: NetworkOptions
    target_is_device: bool = False  # or else it is a framework's ground truth
    bench_is_device: bool = False
