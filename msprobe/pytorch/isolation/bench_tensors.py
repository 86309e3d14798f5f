"""The bench's tensors of one step, in the dtypes and on the devices of the target's."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import torch

from msprobe.capture.bench_dump import read_bench
from msprobe.config.config_json.schema import Load
from msprobe.core.errors import UserError
from msprobe.dump.model import Call, Phase, Role, Tensor, Value
from msprobe.pytorch.record.tensors import is_batched
from msprobe.pytorch.replay.find_function import Unreplayable
from msprobe.pytorch.replay.rebuilt_arguments import UnreadableTensor, load_tensor


class NotIsolated(Exception):
    """A tensor cannot be replaced. The text says why."""


class BenchTensors:
    def __init__(self, load: Load, step: int, rank: int | None) -> None:
        self._calls: dict[tuple[str, int, Phase], Call] = {}
        self._folder, self._absence = "", "the bench has no such call"
        self._first_runs: defaultdict[str, list[int]] = defaultdict(list)  # the bench's numbers, by operator
        self._counts: Counter[str] = Counter()  # of the target's first runs
        self._not_recomputed: defaultdict[str, list[int]] = defaultdict(list)
        try:
            dump = read_bench(load, step, rank)
        except UserError as error:
            self._absence = error.cause
        else:
            self._folder = str(dump.tensor_folder)
            self._calls = {(call.operator, call.number, call.phase): call for call in dump.calls if call.is_module}
            for call in sorted(self._calls.values(), key=lambda call: call.number):
                if call.phase is Phase.FORWARD and not call.recomputed:
                    self._first_runs[call.operator].append(call.number)

    def partner_of(self, operator: str, number: int, is_recomputed: bool) -> int:
        """Return the bench's number for the operator's next call. Checkpointing on one side shifts the numbers."""
        waiting = self._not_recomputed[operator]
        if not is_recomputed:
            index, numbers = self._counts[operator], self._first_runs[operator]
            self._counts[operator] += 1
            if index >= len(numbers):
                raise NotIsolated(self._absence)
            waiting.append(numbers[index])
            return numbers[index]
        if (same := self._calls.get((operator, number, Phase.FORWARD))) and same.recomputed:
            return number
        if len(waiting) != 1:
            raise NotIsolated(
                "checkpointing runs it again, and it is not known which of the bench's calls that repeats"
            )
        return waiting.pop()

    def values(self, operator: str, number: int, phase: Phase, role: Role) -> dict[str, Value]:
        """Return the tensors of one of the bench's calls, by their slots."""
        if (call := self._calls.get((operator, number, phase))) is None:
            raise NotIsolated(self._absence)
        return {value.slot: value for value in call.values if value.role is role and type(value.content) is Tensor}

    def read_all(self, values: Mapping[str, Value], own: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return the bench's tensor for each of the target's. Both sides must have tensors in the same slots."""
        if alone := sorted(values.keys() ^ own.keys()):
            side = "target" if alone[0] in own else "bench"
            raise NotIsolated(f"the arguments do not pair: only the {side} has a tensor as {alone[0]}")
        return {slot: self.read(values[slot], tensor) for slot, tensor in own.items()}

    def read(self, value: Value, like: torch.Tensor) -> torch.Tensor:
        """Return a recorded tensor in host memory, in the dtype of the tensor that it is to replace."""
        recorded, slot = value.content, value.slot
        assert type(recorded) is Tensor
        is_plain = type(like) in (torch.Tensor, torch.nn.Parameter) and like.layout is torch.strided
        if not is_plain or like.is_nested or like.is_meta or like.is_quantized or is_batched(like):
            raise NotIsolated(f"{slot} is no plain tensor")
        if recorded.shape != tuple(like.shape):
            raise NotIsolated(f"{slot} has the shape {list(like.shape)}, and the bench's {list(recorded.shape)}")
        if value.file is None:
            raise NotIsolated(f"the bench has saved no file for {slot}")
        leaf = {"data_name": value.file, "dtype": recorded.dtype, "shape": list(recorded.shape)}
        try:
            return _cast(load_tensor(leaf, self._folder), like.dtype, slot)
        except (UnreadableTensor, Unreplayable) as error:
            raise NotIsolated(str(error)) from None


def _cast(tensor: torch.Tensor, dtype: torch.dtype, slot: str) -> torch.Tensor:
    if tensor.dtype is dtype:
        return tensor
    if _kind(tensor.dtype) != _kind(dtype):
        raise NotIsolated(f"{slot} is {dtype}, and the bench's {tensor.dtype}")
    if dtype.is_floating_point:
        own, lowest = torch.finfo(dtype), torch.finfo(tensor.dtype).min
        wide = tensor.double()
        # A mask holds its dtype's lowest value. A cast would make -inf of that, and NaN of a row that is all masked.
        is_mask = (wide <= lowest / 2) & wide.isfinite()
        fits = not (lowest < own.min and ((wide.abs() > own.max) & wide.isfinite() & ~is_mask).any())
        result = (wide.masked_fill(is_mask, own.min) if lowest < own.min else wide).to(dtype)
    else:
        result = tensor.to(dtype)
        fits = dtype.is_complex or torch.equal(result.to(tensor.dtype), tensor)
    if not fits:
        raise NotIsolated(f"the bench's {slot} has values that {dtype} cannot hold")
    return result


def _kind(dtype: torch.dtype) -> tuple[bool, ...]:
    return dtype.is_floating_point, dtype.is_complex, dtype is torch.bool
