"""Runs in which every tensor that enters or leaves a module is exchanged for the bench's.

The bench leads. Its tensors are rounded to the coarser side's dtype and kept, and it goes on from the rounded values.
A model that follows is given the same values at the same places. So whatever differs at such a place was made by the
code of one module, since the place before, from inputs that were equal. In backward the same holds for gradients.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from msprobe.core.statistics.sums import MASK_CEILING
from msprobe.dump.model import Phase
from msprobe.dump.model import Tensor as Description
from msprobe.pytorch.compile_accuracy_checker.written_state import tensors_within
from msprobe.pytorch.record.storages import version_of
from msprobe.pytorch.record.values import tensors_in
from msprobe.pytorch.two_models.casts import cast, rounded
from msprobe.pytorch.two_models.free_run import WRITTEN, first_gradients, parameter_gradients, results_of
from msprobe.pytorch.two_models.nests import Tensors, is_plain, result_slot, with_tensors
from msprobe.pytorch.two_models.plan import Plan, SlotPair, backward_roots
from msprobe.pytorch.two_models.side import ROOT, CallKey, ModuleCall, Side

GRADIENT, STATE, HELD = (
    "gradient.",
    "state.",
    "held.",
)  # before a parameter's path, a buffer's, and one within an object


class Spot(NamedTuple):
    """Where a tensor was seen: a slot of a call, as the target names it."""

    call: CallKey
    slot: str
    phase: Phase = Phase.FORWARD

    @property
    def is_input(self) -> bool:
        return self.slot.startswith("input.")


@dataclass(slots=True, eq=False)
class Kept:
    """A tensor of the bench."""

    values: torch.Tensor
    description: Description | None = None  # measuring fills it in


Recording = dict[Spot, Kept]
# Called with a spot, the call whose own code made the tensor, the tensor, and the bench's.
Meeting = Callable[[Spot, CallKey, torch.Tensor, Kept], None]


class _IsolatedRun(ABC):
    def __init__(self, side: Side, plan: Plan) -> None:
        self._side, self._plan = side, plan
        self._open: list[CallKey] = []
        self._ends: list[torch.Tensor] = []
        self._leaf = torch.zeros((), device="cpu", requires_grad=True)

    def run(self, mode: AbstractContextManager[Any] | None = None) -> None:
        """Run the model, and backward if the plan has gradients. `mode` is entered around both."""
        side = self._side
        with side.running(), ExitStack() as stack:
            arguments, _ = side.arguments()
            stack.enter_context(mode or nullcontext())
            result = side.call(arguments, self, keeps_activations=side.wants_gradients)
            with torch._C._DisableTorchDispatch():
                self._meet_all(self._written_state(arguments, result), Phase.FORWARD)
            outputs = results_of(result, {})
            if roots := [outputs[self._slot(pair)] for pair in backward_roots(self._plan)]:
                with torch._C._DisableTorchDispatch():
                    gradients = [*first_gradients(side, roots), *map(torch.zeros_like, self._ends)]
                found = parameter_gradients(side, [*roots, *self._ends], gradients, [self._leaf])
                stack.close()
                self._meet_all({GRADIENT + path: own for path, own in found.items()}, Phase.PARAMETER_GRADIENTS)
        self._ends.clear()

    def around(self, call: ModuleCall) -> Any:
        planned, inputs = self._plan.get(call.key), call.inputs()
        if planned is None or not self._can_isolate(call.key, planned.inputs, inputs):
            return call.run({})
        caller = self._open[-1] if self._open else ROOT
        given = self._exchange(call.key, planned.inputs, inputs, caller, call.key)
        versions = {slot: version_of(tensor) for slot, tensor in (inputs | given).items()}
        self._open.append(call.key)
        with ExitStack() as undoing:  # it stays open for the results, since a call may return one of its arguments
            try:
                result = call.run(given, undoing)
            finally:
                self._open.pop()
            written = {slot: own for slot, own in (inputs | given).items() if version_of(own) != versions[slot]}
            results = results_of(result, written)
            new = self._exchange(call.key, planned.results, results, call.key, caller)
            replaced = {id(results[slot]): tensor for slot, tensor in new.items()}
            for slot in written.keys() & given.keys():  # the caller counts on what a call does in place
                inputs[slot].copy_(replaced.get(id(written[slot]), written[slot]))
            return with_tensors(result_slot(result), result, new)

    def _exchange(self, key: CallKey, pairs: list[SlotPair], own: Tensors, maker: CallKey, reader: CallKey) -> Tensors:
        """Return the tensors that take the place of a call's inputs or results. `reader` will make their gradients."""
        new: Tensors = {}
        by_target_slot: Tensors = {}
        for pair in pairs:
            slot, spot = self._slot(pair), Spot(key, pair.target)
            if pair.same_as in by_target_slot:
                new[slot] = by_target_slot[pair.same_as]
            elif slot in own and is_plain(tensor := own[slot]):
                with torch._C._DisableTorchDispatch():  # a control run would alter these copies
                    if (kept := self._meet(spot, maker, tensor.detach(), pair.dtype)) is None:
                        continue
                    values = _in_the_form_of(tensor, kept.values)
                if pair.has_gradient and torch.is_grad_enabled():
                    meet = partial(self._exchange_gradient, spot._replace(phase=Phase.BACKWARD), reader, pair.dtype)
                    values, end = _Exchange.apply(tensor, self._leaf, [values], meet)  # type: ignore[no-untyped-call]
                    self._ends.append(end)
                self._note_copy(values, kept)
                new[slot] = by_target_slot[pair.target] = values
        return new

    def _exchange_gradient(
        self, spot: Spot, maker: CallKey, dtype: torch.dtype, gradient: torch.Tensor
    ) -> torch.Tensor:
        with torch._C._DisableTorchDispatch():
            gradient = gradient.to_dense()
            kept = self._meet(spot, maker, gradient, dtype)
            return gradient if kept is None else _in_the_form_of(gradient, kept.values)

    def _written_state(self, arguments: Any, result: Any) -> Tensors:
        """Return the buffers after the run, and the tensors in objects such as a cache of keys."""
        found = {
            STATE + path: tensor
            for path, tensor in self._side.weights().items()
            if not isinstance(tensor, torch.nn.Parameter) and is_plain(tensor) and self._wants_buffer(path, tensor)
        }
        seen, exchanged = set(map(id, self._side.model.modules())), set(map(id, tensors_in([result, arguments])))
        for name, value in (("args", arguments[0]), ("kwargs", arguments[1]), ("output", result)):
            within = tensors_within(HELD + name, value, seen, 0)
            found |= {path: tensor for path, tensor in within if id(tensor) not in exchanged and is_plain(tensor)}
        return found

    def _meet_all(self, tensors: Tensors, phase: Phase) -> None:
        for slot, tensor in tensors.items():
            self._meet(Spot(ROOT, slot, phase), ROOT, tensor.detach(), None)

    def _slot(self, pair: SlotPair) -> str:
        return pair.target if self._side.label == "target" else pair.bench

    @abstractmethod
    def _can_isolate(self, key: CallKey, pairs: list[SlotPair], inputs: Tensors) -> bool: ...

    @abstractmethod
    def _meet(self, spot: Spot, maker: CallKey, tensor: torch.Tensor, dtype: torch.dtype | None) -> Kept | None:
        """Return the values to go on with, or None to go on with the tensor. Without `dtype`, nothing goes on."""

    @abstractmethod
    def _wants_buffer(self, path: str, buffer: torch.Tensor) -> bool: ...

    @abstractmethod
    def _note_copy(self, copy: torch.Tensor, kept: Kept) -> None: ...


class LeadingRun(_IsolatedRun):
    """The bench's run, which fills `recording`. A tensor that several modules read is kept once."""

    def __init__(self, side: Side, plan: Plan, held_dtype: torch.dtype) -> None:
        super().__init__(side, plan)
        self.recording: Recording = {}
        self._held_dtype = held_dtype
        self._latest: dict[int, Kept] = {}  # by the address of a tensor that may still hold these values

    def _can_isolate(self, key: CallKey, pairs: list[SlotPair], inputs: Tensors) -> bool:
        return True

    def _meet(self, spot: Spot, maker: CallKey, tensor: torch.Tensor, dtype: torch.dtype | None) -> Kept:
        if spot.slot.startswith(GRADIENT):
            kept = Kept(tensor)
        else:
            values, earlier = rounded(tensor, dtype or self._held_dtype), self._latest.get(tensor.data_ptr())
            is_known = earlier and (earlier.values.dtype, earlier.values.shape) == (values.dtype, values.shape)
            kept = earlier if earlier and is_known and torch.equal(earlier.values, values) else Kept(values)
            self._note_copy(tensor, kept)
        self.recording[spot] = kept
        return kept

    def _wants_buffer(self, path: str, buffer: torch.Tensor) -> bool:
        return self._side.state.has_changed(buffer)

    def _note_copy(self, copy: torch.Tensor, kept: Kept) -> None:
        self._latest[copy.data_ptr()] = kept


class FollowingRun(_IsolatedRun):
    """A run that is given the recorded values, after `meeting` has seen its own."""

    def __init__(self, side: Side, plan: Plan, recording: Recording, meeting: Meeting) -> None:
        super().__init__(side, plan)
        self._recording, self._meeting = recording, meeting
        self.isolated: set[CallKey] = set()

    def _can_isolate(self, key: CallKey, pairs: list[SlotPair], inputs: Tensors) -> bool:
        """Check the shapes again, since those that depend on the data need not be those of the free runs."""
        for pair in pairs:
            kept, own = self._recording.get(Spot(key, pair.same_as or pair.target)), inputs.get(self._slot(pair))
            if kept is None or own is None or not is_plain(own) or own.shape != kept.values.shape:
                return key == ROOT
        self.isolated.add(key)
        return True

    def _meet(self, spot: Spot, maker: CallKey, tensor: torch.Tensor, dtype: torch.dtype | None) -> Kept | None:
        kept = self._recording.get(spot)
        if kept is None and spot.phase is Phase.BACKWARD:  # the bench ran this module without gradients
            kept = Kept(torch.zeros_like(tensor))
        if kept is None or _are_masks_with_other_constants(tensor, kept.values):
            return None
        is_alike = tensor.shape == kept.values.shape and tensor.is_floating_point() == kept.values.is_floating_point()
        if is_alike or (dtype and not spot.slot.startswith(WRITTEN)):
            self._meeting(spot, maker, self._side.padding.filled(tensor, kept.values), kept)
        return kept if is_alike else None

    def _wants_buffer(self, path: str, buffer: torch.Tensor) -> bool:
        return True

    def _note_copy(self, copy: torch.Tensor, kept: Kept) -> None:
        pass


class _Exchange(torch.autograd.Function):
    """Puts other values in a tensor's place, and in backward other values in its gradient's.

    `leaf` and the second result tie it into the backward pass even where the model's own graph is cut, as by a stray
    `detach`. It then sees a gradient of zeros, and the modules before it still get the bench's.
    """

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, leaf: torch.Tensor, values: list[torch.Tensor], meet: Any) -> Any:
        ctx.meet = meet
        return values[0], leaf.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return ctx.meet(gradients[0]), None, None, None


def _in_the_form_of(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return a copy of `values` with the tensor's device, dtype and order in memory."""
    copy = cast(values, tensor.device, tensor.dtype)
    return copy if copy.stride() == tensor.stride() else torch.empty_like(tensor, requires_grad=False).copy_(copy)


def _are_masks_with_other_constants(target: torch.Tensor, bench: torch.Tensor) -> bool:
    """Say whether these are additive masks that hide the same places, such as by -1e4 and by -inf."""
    if (
        target.shape != bench.shape
        or target.dim() < 2
        or not (target.is_floating_point() and bench.is_floating_point())
    ):
        return False
    if min(target.element_size(), bench.element_size()) == 1 or bench[(0,) * bench.dim()].item() > 0:
        return False
    if not float(bench.min()) <= MASK_CEILING or float(bench.max()) != 0:
        return False
    own, other = (tensor.cpu().float() for tensor in (target, bench))
    return torch.equal(own.clamp(min=MASK_CEILING), other.clamp(min=MASK_CEILING))
