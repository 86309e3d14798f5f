"""Checking one call: what a device computes now, and what the dump recorded, each against the reference."""

import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from msprobe.core.files.output import replacing
from msprobe.dump.model import Phase
from msprobe.operators.entry import Family
from msprobe.operators.table import family_of
from msprobe.pytorch.record.tensors import write_pt
from msprobe.pytorch.record.values import tensors_in
from msprobe.pytorch.replay.detail_columns import detail_columns
from msprobe.pytorch.replay.devices import own_device
from msprobe.pytorch.replay.element_errors import errors
from msprobe.pytorch.replay.find_function import Unreplayable
from msprobe.pytorch.replay.float64_reference import Reference, first_line
from msprobe.pytorch.replay.judge_result import evidence_of, judge, judge_dropout
from msprobe.pytorch.replay.rebuilt_arguments import Damaged, load_tensor
from msprobe.pytorch.replay.run_call import Results, run_on
from msprobe.replay.outcomes import CallCheck, OutputCheck, PhaseCheck, ReplayOptions, Status, not_checked
from msprobe.replay.recorded_calls import RecordedCall, tensor_leaves

_AUTOCAST_ERROR = 0.02
_RANDOM = "it draws random numbers"


class _Candidate(NamedTuple):
    slot: str
    tensor: torch.Tensor
    places: tuple[int, ...]  # among the reference's results


def check_call(call: RecordedCall, task: ReplayOptions) -> CallCheck:
    torch.set_num_threads(task.threads)
    warnings.simplefilter("ignore")
    has_backward = call.backward is not None
    try:
        reference = Reference(call)
        if reference.is_random and reference.call.name != "dropout":
            raise Unreplayable(_RANDOM)
        if not task.devices:
            return _check_recorded(reference, task)
        check = _check_device(reference, task)
        # A kernel may go wrong in the model and not alone: on stale memory, or with other strides.
        with suppress(Unreplayable):
            for phase, recorded in _check_recorded(reference, ReplayOptions()).items():
                if recorded.status is Status.ERROR and check[phase].status is not Status.ERROR:
                    check[phase].remark = Status.ERROR, f"it was wrong when recorded, though not now: {recorded.reason}"
        return check
    except Unreplayable as reason:
        return not_checked(has_backward, Status.SKIP, str(reason))
    except Damaged as reason:
        return not_checked(has_backward, Status.ERROR, str(reason))


def run_as_recorded(reference: Reference, device: torch.device) -> tuple[Results, torch.dtype | None]:
    """A dump does not say whether autocast was on. Its dtypes do. Returns the one that autocast had."""
    wanted = [leaf["dtype"] for leaf in reference.output_leaves]
    try:
        results = run_on(reference.call, device)
        if not (reference.half and wanted) or [str(output.dtype) for output in results.outputs] == wanted:
            return results, None
    except RuntimeError:
        if not reference.half or len(reference.dtypes) < 2:
            raise
    return run_on(reference.call, device, reference.half), reference.half


def _check_device(reference: Reference, task: ReplayOptions) -> CallCheck:
    device, has_backward = own_device(task.devices, task.uses_jit), reference.recorded.backward is not None
    try:
        results, _ = run_as_recorded(reference, device)
    except Exception as error:
        return not_checked(has_backward, *_failure(error, device))
    outputs = [_Candidate(f"output.{n}", tensor, (n,)) for n, tensor in enumerate(results.outputs)]
    check = {Phase.FORWARD: _judged(reference, Phase.FORWARD, outputs[: len(reference.results.outputs)], task)}
    if len(outputs) != len(reference.results.outputs):
        check[Phase.FORWARD].remark = (
            Status.ERROR,
            f"it gives {len(outputs)} results, and not {len(reference.results.outputs)}",
        )
    if not has_backward:
        return check
    if reason := _why_no_backward(reference):
        return check | {Phase.BACKWARD: PhaseCheck(remark=(Status.SKIP, reason))}
    if results.backward_error:
        return check | {Phase.BACKWARD: PhaseCheck(remark=_failure(results.backward_error, device))}
    gradients = [
        _Candidate(f"output.{n}", torch.zeros_like(expected) if own is None else own, (n,))
        for n, expected in enumerate(reference.results.gradients)
        for own in [results.gradients[n] if n < len(results.gradients) else None]
        if expected is not None
    ]
    return check | {Phase.BACKWARD: _judged(reference, Phase.BACKWARD, gradients, task)}


def _failure(error: Exception, device: torch.device) -> tuple[Status, str]:
    """The CPU lacks kernels for some narrow dtypes, which says nothing of a device that it stands in for."""
    is_absent = device.type == "cpu" and bool(re.search("not implemented|not supported|expected", str(error), re.I))
    return Status.SKIP if is_absent else Status.ERROR, f"it raised on {device}: {first_line(error)}"


def _check_recorded(reference: Reference, task: ReplayOptions) -> CallCheck:
    call = reference.recorded
    leaves = list(tensor_leaves(call.forward.get("output"), "output"))
    if not (reference.call.is_real and all(leaf.get("data_name") for _, leaf in leaves)):
        return not_checked(call.backward is not None, Status.SKIP, "the dump does not hold its tensors")
    outputs = [_Candidate(slot, load_tensor(leaf, call.tensor_folder), (n,)) for n, (slot, leaf) in enumerate(leaves)]
    check = {Phase.FORWARD: _judged(reference, Phase.FORWARD, outputs, task, is_recorded=True)}
    if reference.call.name.startswith(("lstm", "gru", "rnn")) and check[Phase.FORWARD].status is Status.ERROR:
        first = outputs[0].tensor
        exact = reference.expected(Phase.FORWARD, (0,))
        if first.shape == exact.shape and (first - exact).norm() < _AUTOCAST_ERROR * exact.norm():
            raise Unreplayable("it is as exact as under autocast, which its dtypes would not show")
    if not leaves:
        check[Phase.FORWARD].remark = Status.SKIP, "the dump holds no result of it"
    if call.backward is None:
        return check
    reason = _why_no_backward(reference)
    if not (reason or call.is_ours or reference.results.is_one_node):
        reason = "the original records the gradients of its last step, and not those of its inputs"
    gradients = [] if reason else list(_recorded_gradients(reference))
    check[Phase.BACKWARD] = _judged(reference, Phase.BACKWARD, gradients, task, is_recorded=True)
    if not gradients:
        check[Phase.BACKWARD].remark = Status.SKIP, reason or "the dump holds no gradient of its inputs"
    return check


def _why_no_backward(reference: Reference) -> str | None:
    results = reference.results
    if reference.is_random:
        return _RANDOM
    if results.backward_error:
        return f"its backward does not run on the CPU: {first_line(results.backward_error)}"
    return None if any(own is not None for own in results.gradients) else "no recorded gradient fits its results"


def _recorded_gradients(reference: Reference) -> Iterator[_Candidate]:
    """A record lists them as its autograd node does, which differs by device. So each goes to the closest one."""
    call, expected = reference.recorded, reference.results.gradients
    inputs = [tensor for tensor in tensors_in([reference.call.args, reference.call.kwargs]) if tensor.requires_grad]
    live = [n for n, gradient in enumerate(expected) if gradient is not None]
    twins = {
        tuple(m for m in live if inputs[m].shape == inputs[n].shape and torch.equal(inputs[m], inputs[n])) for n in live
    }
    free = [*((n,) for n in live), *(places for places in twins if len(places) > 1)]
    leaves = [
        (slot, leaf)
        for slot, leaf in tensor_leaves((call.backward or {}).get("output"), "output")
        if leaf.get("data_name")
    ]
    tensors = {slot: load_tensor(leaf, call.tensor_folder) for slot, leaf in leaves}
    distances = sorted(
        (float(errors(tensor, own, tensor.dtype).norm() / (own.nan_to_num(0, 0, 0).norm() + 1e-300)), slot, places)
        for slot, tensor in tensors.items()
        for places in free
        if (own := reference.expected(Phase.BACKWARD, places)).shape == tensor.shape
    )
    matched: dict[str, tuple[int, ...]] = {}
    for _, slot, places in distances:
        if slot not in matched and not any(set(places) & set(taken) for taken in matched.values()):
            matched[slot] = places
    return (_Candidate(slot, tensor, matched[slot]) for slot, tensor in tensors.items() if slot in matched)


def _judged(
    reference: Reference, phase: Phase, candidates: list[_Candidate], task: ReplayOptions, is_recorded: bool = False
) -> PhaseCheck:
    operator, outputs = reference.recorded.operator, []
    for slot, tensor, places in candidates:
        expected = reference.expected(phase, places)
        if reference.is_random:
            output: OutputCheck = judge_dropout(reference, tensor)
            expected = tensor if output.status is Status.PASS else expected
        else:
            output = judge(reference, phase, places, slot, tensor, is_recorded)
        if task.with_columns:
            output = output._replace(columns=detail_columns(operator, tensor, expected))
        if task.with_evidence:
            accumulates = family_of(operator) in (Family.CONTRACTION, Family.ATTENTION, Family.EXPONENTIAL)
            output = output._replace(evidence=evidence_of(tensor, expected, output, accumulates))
        outputs.append(output)
    outcome = PhaseCheck(outputs)
    if task.error_folder and outcome.status in (Status.ERROR, Status.WARNING):
        _save(reference, phase, candidates, Path(task.error_folder))
    return outcome


def _save(reference: Reference, phase: Phase, candidates: list[_Candidate], folder: Path) -> None:
    call = reference.call
    groups = {
        "input": tensors_in([call.args, call.kwargs]) if phase is Phase.FORWARD else call.gradients,
        "output.bench": [reference.expected(phase, candidate.places) for candidate in candidates],
        "output.device": [candidate.tensor for candidate in candidates],
    }
    stem = re.sub(r"[^\w.]", "_", reference.recorded.name)
    files = {f"{stem}.{phase.value}.{name}": tensors for name, tensors in groups.items()}
    if phase is Phase.BACKWARD:  # a backward cannot be repeated without its forward's inputs
        files[f"{stem}.forward.input"] = tensors_in([call.args, call.kwargs])
    folder.mkdir(parents=True, exist_ok=True)
    for name, tensors in files.items():
        for index, tensor in enumerate(tensors):
            with replacing(folder / f"{name}.{index}.pt") as file:
                write_pt(tensor.detach().clone(), file)
