"""What is done with one call: checking its forward or its backward, or putting the second result in its place."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import unserializable_hook

from msprobe.config.config_json.schema import FreeBenchmark
from msprobe.pytorch.free_benchmark.alterations import CHANGES_DTYPES
from msprobe.pytorch.free_benchmark.consistency import FLIPPED, THRESHOLDS, agrees_with_cpu, largest_ratio
from msprobe.pytorch.free_benchmark.preheat import Preheat
from msprobe.pytorch.free_benchmark.reruns import Rerun
from msprobe.pytorch.record.as_typed import Arguments
from msprobe.pytorch.record.values import map_leaves, tensors_in

log = logging.getLogger("msprobe")

Results = Sequence[torch.Tensor | None]
_NOTHING_TO_ALTER, _RANDOM = "the mode finds nothing to alter", "it draws random numbers"


class Inconsistency(NamedTuple):
    call: str
    excess: float | str | None  # the ratio, less 1
    dtype: torch.dtype
    shape: torch.Size
    output_index: int | None


class CallChecker:
    """Checks the calls of one step. An exception in a second run counts as a skip, and never reaches the model."""

    def __init__(
        self, settings: FreeBenchmark, preheat: Preheat | None, report: Callable[[Inconsistency], None]
    ) -> None:
        self.is_open = True
        self.done = 0
        self.skips: Counter[str] = Counter()
        self._settings, self._mode, self._preheat, self._report = settings, settings.pert_mode, preheat, report

    def run_call(self, operator: str, name: str, function: Callable[..., Any], arguments: Arguments) -> Any:
        is_sampled = self._preheat is not None and self._preheat.is_sampled(operator)
        usual = partial(function, *arguments[0], **arguments[1])
        if (self._preheat and self._preheat.only_counts) or not (rerun := self._attempt(Rerun, function, arguments)):
            return usual()
        if self._settings.handler_type == "fix":
            return self._run_fixed(rerun, function, arguments)
        modes = [self._mode, "to_cpu"] if is_sampled else [self._mode]
        if self._settings.fuzz_stage == "forward":
            # The second run goes first, since the model's own may change its inputs.
            seconds = [self._attempt(rerun.results, mode) for mode in modes]
            result = usual()
            outputs = tensors_in(arguments[0][:1] if result is None else result)
            self._attempt(self._judge, operator, name, rerun, outputs, seconds, isinstance(result, list | tuple))
            return result
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(arguments))):
            return usual()
        self._attempt(rerun.keep_inputs)
        result = usual()
        for place, output in enumerate(tensors_in(result)):
            if output.requires_grad and output.grad_fn:
                hook = partial(self._on_gradient, operator, name, rerun, modes, place)
                output.register_hook(unserializable_hook(hook))  # type: ignore[no-untyped-call]
        return result

    def _attempt(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except Exception as error:
            log.debug("in a second run", exc_info=True)
            self.skips[f"the second run raised {type(error).__name__}: {str(error).partition(chr(10))[0]:.100}"] += 1
            return False

    def _on_gradient(
        self, operator: str, name: str, rerun: Rerun, modes: Sequence[str], place: int, arriving: torch.Tensor | None
    ) -> None:
        if self.is_open and arriving is not None:
            with torch._C.DisableTorchFunction():
                usual, *seconds = (self._attempt(rerun.gradients, m, place, arriving) for m in ("no_change", *modes))
                if usual:
                    self._attempt(self._judge, operator, name, rerun, usual, seconds, True)

    def _judge(
        self, operator: str, name: str, rerun: Rerun, usual: Results, seconds: list[Any], is_tuple: bool
    ) -> None:
        second, on_cpu, *_ = *seconds, None
        if not second or (rerun.is_random and self._mode in CHANGES_DTYPES):
            if second is None or second:  # `_attempt` has counted a run that raised
                self.skips[_RANDOM if second else _NOTHING_TO_ALTER] += 1
            return
        self.done += 1
        for index, (own, other) in enumerate(zip(usual, second, strict=True)):
            if own is None or other is None or own.shape != other.shape:
                continue
            if own.dtype not in THRESHOLDS or not own.numel():
                continue
            own, other = own.detach(), other.detach()
            if self._mode == "to_cpu":
                is_consistent, excess = agrees_with_cpu(own, other), None
            else:
                ratio = largest_ratio(own, other, is_backward=self._settings.fuzz_stage == "backward")
                is_consistent = ratio <= self._threshold(operator, own.dtype)
                excess = "symbol_flipping" if ratio == FLIPPED else math.inf if math.isnan(ratio) else ratio - 1
                if self._preheat and on_cpu and not rerun.is_random:
                    self._preheat.add((operator, own.dtype), ratio, agrees_with_cpu(own, on_cpu[index].detach()))
            if not is_consistent:
                self._report(Inconsistency(name, excess, own.dtype, own.shape, index if is_tuple else None))

    def _threshold(self, operator: str, dtype: torch.dtype) -> float:
        if self._mode == "no_change":
            return 1
        floor = THRESHOLDS[dtype].ratio
        return self._preheat.threshold((operator, dtype), floor) if self._preheat else floor

    def _run_fixed(self, rerun: Rerun, function: Callable[..., Any], arguments: Arguments) -> Any:
        """Put the altered call into the model's graph, and cast its results to those of a trial run on copies."""
        trial = self._attempt(rerun.trial)
        has_floats = trial and trial.is_replaceable and any(tensor.dtype in THRESHOLDS for tensor in trial.results)
        needs_own_dtype = arguments[1].get("sparse") or "nan_to_num" in getattr(function, "__name__", "")
        can_fix = has_floats and not (rerun.is_random or needs_own_dtype)
        changed = rerun.alter_arguments(self._mode, arguments) if can_fix else None
        if changed is None or not self._attempt(rerun.results, self._mode):
            if changed is None:
                self.skips[_RANDOM if rerun.is_random else _NOTHING_TO_ALTER] += 1
            return function(*arguments[0], **arguments[1])
        with rerun.autocast_for(self._mode):
            result = function(*changed[0], **changed[1])
        originals = {}
        for index, (own, copy) in enumerate(zip(tensors_in(arguments), tensors_in(changed), strict=True)):
            originals[id(copy)] = own
            if index in trial.changed_inputs and own is not copy:
                own.copy_(copy)
        self.done += 1
        expected = iter(trial.results)

        def cast_back(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            like, given = next(expected), originals.get(id(value))
            return given if given is not None and given.dtype is like.dtype else value.to(like.device, like.dtype)

        is_named = isinstance(result, tuple) and type(result) is not tuple  # as `sort` and `max` give
        return type(result)(map_leaves(tuple(result), cast_back)) if is_named else map_leaves(result, cast_back)
