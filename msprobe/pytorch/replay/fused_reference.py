"""The float64 result of a fused NPU operator. The CPU has no kernel for it, so its NumPy reference stands in."""

import math
from dataclasses import replace

import numpy as np
import torch

from msprobe.core.dtypes import FLOAT32, find_dtype
from msprobe.diagnosis.own_error.residual import ranking_residual
from msprobe.diagnosis.tolerances import UNSEEN_STEPS, rounding
from msprobe.dump.model import Phase
from msprobe.operators.entry import Family
from msprobe.pytorch.replay.find_function import TorchFunction, Unreplayable, is_fused
from msprobe.pytorch.replay.float64_reference import ErrorLimits, Reference
from msprobe.pytorch.replay.numpy_operator import NumpyOperator, as_numpy
from msprobe.pytorch.replay.rebuilt_arguments import MAX_ELEMENTS, RebuiltCall, dtype_named, is_inexact, rebuild_call
from msprobe.pytorch.replay.run_call import Results, RoundingNoise, run_in_float64
from msprobe.replay.recorded_calls import RecordedCall

_MAX_SCORES = 2**27  # of one sequence: the reference holds them all in float64, several times over
_TIPPED_SHARE = 1 / 8  # of quantised values, those that may be rounded the other way, as `integer_residual` allows


def reference_for(recorded: RecordedCall) -> Reference:
    return FusedReference(recorded) if is_fused(recorded.operator) else Reference(recorded)


class FusedReference(Reference):
    """Its `results` hold NaN where a result may be anything. `expected` has zeros there."""

    def _rebuild(self) -> RebuiltCall:
        shapes = [leaf["shape"] for leaf in self.output_leaves]
        if not shapes:
            raise Unreplayable("the dump holds no result of it")
        if max(map(math.prod, shapes)) > MAX_ELEMENTS:
            raise Unreplayable(f"a tensor has more than {MAX_ELEMENTS:,} elements")
        call, self._numpy = rebuild_call(self.recorded), NumpyOperator(self.recorded.operator, shapes)
        call.kwargs = {key: value for key, value in call.kwargs.items() if key not in call.entry.ignores}
        named = self._numpy.by_name(call.args, call.kwargs)
        if call.entry.family is Family.ATTENTION and _scores_of_a_sequence(named) > _MAX_SCORES:
            raise Unreplayable(f"one of its sequences has more than {_MAX_SCORES:,} attention scores")
        if not call.has_real_inputs:
            if any(tensor.dtype in (torch.int32, torch.int64) for tensor in call.inputs):
                raise Unreplayable("its indices or lengths cannot be made up, and the dump does not hold its tensors")
            if isinstance(mask := named.get("atten_mask"), torch.Tensor) and mask.dim() > 1:
                mask.copy_(_causal_mask(mask, named))
        return call

    def _in_float64(self, noise: RoundingNoise | None = None) -> Results:
        # Noise would tip a ranking. It is judged by its scores, in `settled`.
        noise = None if self._numpy.reference.ranking else noise
        return run_in_float64(replace(self.call, operator=TorchFunction(self._numpy, "")), noise)

    def expected(self, phase: Phase, places: tuple[int, ...], results: Results | None = None) -> torch.Tensor:
        values = super().expected(phase, places, results)
        values = values.masked_fill(self.undefined(phase, places), 0)
        return values.long() if self._is_integer(phase, places) else values

    def undefined(self, phase: Phase, places: tuple[int, ...]) -> torch.Tensor:
        return super().expected(phase, places).isnan()

    def settled(self, phase: Phase, actual: dict[tuple[int, ...], torch.Tensor]) -> dict[tuple[int, ...], torch.Tensor]:
        kept = {}
        for places, tensor in actual.items():
            if (is_undefined := self.undefined(phase, places)).all():
                continue
            expected = self.expected(phase, places)
            if tensor.shape == expected.shape:
                is_free = is_undefined | self._rounded_the_other_way(phase, places, tensor)
                tensor = torch.where(is_free, expected.to(tensor.dtype), tensor)
            kept[places] = tensor
        if phase is Phase.FORWARD and (is_tipped := self._tipped_rows(kept)) is not None:
            for places, tensor in kept.items():
                if tensor.shape[:-1] == is_tipped.shape[:-1] and tensor.shape == self.expected(phase, places).shape:
                    kept[places] = torch.where(is_tipped, self.expected(phase, places).to(tensor.dtype), tensor)
        return kept

    def limits(
        self, phase: Phase, places: tuple[int, ...], dtype: torch.dtype, gaps: torch.Tensor | None, is_recorded: bool
    ) -> ErrorLimits:
        if not self._is_integer(phase, places):
            return super().limits(phase, places, dtype, gaps, is_recorded)
        if gaps is None and self._is_quantized(phase, places):  # for a script, which cannot call `settled`
            return ErrorLimits(math.sqrt(self.expected(phase, places).numel() * _TIPPED_SHARE), 1.0)
        return ErrorLimits(0.0, 0.0)

    def _is_integer(self, phase: Phase, places: tuple[int, ...]) -> bool:
        return phase is Phase.FORWARD and not is_inexact(dtype_named(self.output_leaves[places[0]]["dtype"]))

    def _is_quantized(self, phase: Phase, places: tuple[int, ...]) -> bool:
        return self._is_integer(phase, places) and self.call.entry.family in (Family.STEP, Family.CONTRACTION)

    def _rounded_the_other_way(self, phase: Phase, places: tuple[int, ...], actual: torch.Tensor) -> torch.Tensor:
        """Mark the quantised values that are off by one, unless there are more of them than rounding explains."""
        if not self._is_quantized(phase, places):
            return torch.tensor(False)
        is_next = (actual.double() - self.expected(phase, places)).abs() == 1
        return is_next & (is_next.sum() <= actual.numel() * _TIPPED_SHARE)

    def _tipped_rows(self, actual: dict[tuple[int, ...], torch.Tensor]) -> torch.Tensor | None:
        """Mark the rows in which a router chose otherwise, if all its choices are among scores equal up to rounding."""
        if not (ranking := self._numpy.reference.ranking) or (found := actual.get((ranking[0],))) is None:
            return None
        expected = self.expected(Phase.FORWARD, (ranking[0],))
        if found.shape != expected.shape or found.equal(expected.to(found.dtype)):
            return None
        scores, axis = ranking[1](**as_numpy(self._numpy.by_name(self.call.args, self.call.kwargs)))
        epsilon = max(rounding(find_dtype(str(dtype)) or FLOAT32, UNSEEN_STEPS) for dtype in self.dtypes)
        with np.errstate(all="ignore"):
            residual = ranking_residual(as_numpy(found), as_numpy(expected), scores, axis, epsilon, is_ordered=True)
        return None if residual.excess else (found != expected).any(-1, keepdim=True)


def _scores_of_a_sequence(named: dict[str, object]) -> int:
    """Return the size of an attention's score matrices, or 0 where the sequences are packed or paged."""
    query, key, layout = named.get("query"), named.get("key"), str(named.get("input_layout", "")).upper()
    heads, axis = named.get("head_num", named.get("num_heads")), layout.partition("_")[0].find("S")
    if not (isinstance(query, torch.Tensor) and isinstance(key, torch.Tensor) and type(heads) is int):
        return 0
    is_whole = named.get("block_table") is None and 0 <= axis < min(query.dim(), key.dim())
    return heads * query.shape[axis] * key.shape[axis] if is_whole else 0


def _causal_mask(mask: torch.Tensor, named: dict[str, object]) -> torch.Tensor:
    """Return a mask that is valid in each `sparse_mode`. A kernel takes for granted that it agrees with its window."""
    ahead = torch.arange(mask.shape[-1]) - torch.arange(mask.shape[-2])[:, None]
    before = named.get("pre_tockens", named.get("pre_tokens"))
    has_window = not named.get("sparse_mode") and type(before) is int
    return (ahead > 0) | (-ahead > before) if has_window else ahead > 0  # type: ignore[operator]
