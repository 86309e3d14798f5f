"""Checking one call: what a device computes now, and what the dump recorded, each against the reference."""

import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import torch

from msprobe.core.files.output import replacing
from msprobe.dump.model import Phase
from msprobe.pytorch.record.tensors import write_pt
from msprobe.pytorch.replay.detail_columns import detail_columns
from msprobe.pytorch.replay.devices import worker_device
from msprobe.pytorch.replay.element_errors import element_errors
from msprobe.pytorch.replay.find_function import NoKernel, Unreplayable, is_fused
from msprobe.pytorch.replay.float64_reference import Reference, describe_error
from msprobe.pytorch.replay.fused_reference import reference_for
from msprobe.pytorch.replay.judge_result import judge_dropout, judge_result, measure
from msprobe.pytorch.replay.rebuilt_arguments import UnreadableTensor, load_tensor
from msprobe.pytorch.replay.run_call import Results, run_on
from msprobe.replay.outcomes import CallCheck, OutputCheck, PhaseCheck, ReplayOptions, Status, check_without_outputs
from msprobe.replay.recorded_calls import RecordedCall, tensor_leaves

_AUTOCAST_ERROR = 0.02
_RANDOM = "it draws random numbers"
_NO_TENSORS = "the dump does not hold its tensors"


class _Result(NamedTuple):
    slot: str
    tensor: torch.Tensor
    places: tuple[int, ...]  # among the reference's results


def check_call(call: RecordedCall, options: ReplayOptions) -> CallCheck:
    """Replay one call, and judge its forward and backward. This is the function that the workers run."""
    torch.set_num_threads(options.threads)
    warnings.simplefilter("ignore")
    has_backward = call.backward is not None
    try:
        reference = reference_for(call)
        if reference.is_random and reference.call.name != "dropout":
            raise Unreplayable(_RANDOM)
        if not options.devices:
            return _check_recorded(reference, options)
        try:
            check = _check_device(reference, options)
        except NoKernel:
            return _check_without_kernel(reference, options)
        # A kernel may go wrong in the model and not alone: on stale memory, or with other strides.
        with suppress(Unreplayable):
            for phase, recorded in _check_recorded(reference, ReplayOptions()).items():
                if recorded.status is Status.ERROR and check[phase].status is not Status.ERROR:
                    check[phase].remark = Status.ERROR, f"it was wrong when recorded, though not now: {recorded.reason}"
        return check
    except Unreplayable as reason:
        return check_without_outputs(has_backward, Status.SKIP, str(reason))
    except UnreadableTensor as reason:
        return check_without_outputs(has_backward, Status.ERROR, str(reason))


def run_as_recorded(reference: Reference, device: torch.device) -> tuple[Results, torch.dtype | None]:
    """Run the call on a device, and return its results and the dtype of autocast, if it needed that.

    A dump does not say whether autocast was on, but the dtypes of the results do.
    """
    wanted = [leaf["dtype"] for leaf in reference.output_leaves]
    try:
        results = run_on(reference.call, device)
        if not (reference.autocast_dtype and wanted) or [str(output.dtype) for output in results.outputs] == wanted:
            return results, None
    except RuntimeError:
        if not reference.autocast_dtype or len(reference.dtypes) < 2:
            raise
    return run_on(reference.call, device, reference.autocast_dtype), reference.autocast_dtype


def _check_device(reference: Reference, options: ReplayOptions) -> CallCheck:
    device, has_backward = worker_device(options.devices, options.uses_jit), reference.recorded.backward is not None
    try:
        results, _ = run_as_recorded(reference, device)
    except Exception as error:
        if isinstance(error, NoKernel) or (is_fused(reference.recorded.operator) and device.type != "npu"):
            raise NoKernel from None
        return check_without_outputs(has_backward, *_status_of_exception(error, device))
    outputs = [_Result(f"output.{n}", tensor, (n,)) for n, tensor in enumerate(results.outputs)]
    wanted = len(reference.results.outputs)
    check = {Phase.FORWARD: _judge_phase(reference, Phase.FORWARD, outputs[:wanted], options)}
    if len(outputs) != wanted:
        check[Phase.FORWARD].remark = Status.ERROR, f"it gives {len(outputs)} results, and not {wanted}"
    if not has_backward:
        return check
    if reason := _why_no_backward(reference):
        return check | {Phase.BACKWARD: PhaseCheck(remark=(Status.SKIP, reason))}
    if results.backward_error:
        return check | {Phase.BACKWARD: PhaseCheck(remark=_status_of_exception(results.backward_error, device))}
    gradients = [
        _Result(f"output.{n}", torch.zeros_like(expected) if own is None else own, (n,))
        for n, (expected, own) in enumerate(zip_longest(reference.results.gradients, results.gradients))
        if expected is not None
    ]
    return check | {Phase.BACKWARD: _judge_phase(reference, Phase.BACKWARD, gradients, options)}


def _check_without_kernel(reference: Reference, options: ReplayOptions) -> CallCheck:
    # The details get no measures, or `api_precision_compare` would take them for this device's.
    check = _check_recorded(reference, options._replace(with_columns=False))
    for own in check.values():
        note = "it cannot be run on this device, so its recorded result was checked"
        own.outputs = [each._replace(reason=f"{each.reason}; {note}" if each.reason else note) for each in own.outputs]
        if own.remark and own.remark[1] == _NO_TENSORS:
            own.remark = Status.SKIP, f"it cannot be run on this device, and {_NO_TENSORS}"
    return check


def _status_of_exception(error: Exception, device: torch.device) -> tuple[Status, str]:
    """Return an error, or a skip where the CPU only lacks a kernel for a narrow dtype, which a device would have."""
    is_absent = device.type == "cpu" and bool(re.search("not implemented|not supported|expected", str(error), re.I))
    return Status.SKIP if is_absent else Status.ERROR, f"it raised on {device}: {describe_error(error)}"


def _check_recorded(reference: Reference, options: ReplayOptions) -> CallCheck:
    call = reference.recorded
    leaves = list(tensor_leaves(call.forward.get("output"), "output"))
    if not (reference.call.has_real_inputs and all(leaf.get("data_name") for _, leaf in leaves)):
        return check_without_outputs(call.backward is not None, Status.SKIP, _NO_TENSORS)
    outputs = [_Result(slot, load_tensor(leaf, call.tensor_folder), (n,)) for n, (slot, leaf) in enumerate(leaves)]
    check = {Phase.FORWARD: _judge_phase(reference, Phase.FORWARD, outputs, options, is_recorded=True)}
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
    if not (reason or call.is_msprobe_dump or reference.results.is_one_node):
        reason = "mindstudio-probe records the gradients of its last step, and not those of its inputs"
    gradients = [] if reason else list(_recorded_gradients(reference))
    check[Phase.BACKWARD] = _judge_phase(reference, Phase.BACKWARD, gradients, options, is_recorded=True)
    if not gradients:
        check[Phase.BACKWARD].remark = Status.SKIP, reason or "the dump holds no gradient of its inputs"
    return check


def _why_no_backward(reference: Reference) -> str | None:
    results = reference.results
    if reference.is_random:
        return _RANDOM
    if results.backward_error:
        return f"its backward does not run on the CPU: {describe_error(results.backward_error)}"
    return None if any(own is not None for own in results.gradients) else "no recorded gradient fits its results"


def _recorded_gradients(reference: Reference) -> Iterator[_Result]:
    """Match each recorded gradient with the closest expected one, since their order in a record differs by device."""
    call, expected = reference.recorded, reference.results.gradients
    inputs = [tensor for tensor in reference.call.inputs if tensor.requires_grad]
    defined = [n for n, gradient in enumerate(expected) if gradient is not None]
    # An input may be passed twice.
    repeated = {tuple(m for m in defined if inputs[m].equal(inputs[n])) for n in defined}
    candidates = [*((n,) for n in defined), *(places for places in repeated if len(places) > 1)]
    leaves = tensor_leaves((call.backward or {}).get("output"), "output")
    tensors = {slot: load_tensor(leaf, call.tensor_folder) for slot, leaf in leaves if leaf.get("data_name")}
    distances = sorted(
        (float(element_errors(tensor, own, tensor.dtype).norm() / (own.nan_to_num(0, 0, 0).norm() + 1e-300)), slot, at)
        for slot, tensor in tensors.items()
        for at in candidates
        if (own := reference.expected(Phase.BACKWARD, at)).shape == tensor.shape
    )
    matched: dict[str, tuple[int, ...]] = {}
    for _, slot, places in distances:
        if slot not in matched and not any(set(places) & set(taken) for taken in matched.values()):
            matched[slot] = places
    return (_Result(slot, tensor, matched[slot]) for slot, tensor in tensors.items() if slot in matched)


def _judge_phase(
    reference: Reference, phase: Phase, actual: list[_Result], options: ReplayOptions, is_recorded: bool = False
) -> PhaseCheck:
    outputs = []
    settled = reference.settled(phase, {result.places: result.tensor for result in actual})
    for slot, _, places in actual:
        if (tensor := settled.get(places)) is None:
            continue
        expected = reference.expected(phase, places)
        if reference.is_random:
            output: OutputCheck = judge_dropout(reference, tensor)
            expected = tensor if output.status is Status.PASS else expected
        else:
            output = judge_result(reference, phase, places, slot, tensor, is_recorded)
        if options.with_columns:
            output = output._replace(columns=detail_columns(reference.recorded.operator, tensor, expected))
        if options.with_measurements:
            output = output._replace(measurements=measure(tensor, expected, output, reference.call.entry.family))
        outputs.append(output)
    outcome = PhaseCheck(outputs)
    if actual and not outputs:
        outcome.remark = Status.SKIP, "its reference defines none of its results"
    if options.error_folder and outcome.status in (Status.ERROR, Status.WARNING):
        _save_tensors(reference, phase, actual, Path(options.error_folder))
    return outcome


def _save_tensors(reference: Reference, phase: Phase, actual: list[_Result], folder: Path) -> None:
    call = reference.call
    groups = {
        "input": call.inputs if phase is Phase.FORWARD else call.gradients,
        "output.bench": [reference.expected(phase, result.places) for result in actual],
        "output.device": [result.tensor for result in actual],
    }
    stem = re.sub(r"[^\w.]", "_", reference.recorded.name)
    files = {f"{stem}.{phase.value}.{name}": tensors for name, tensors in groups.items()}
    if phase is Phase.BACKWARD:  # a backward cannot be repeated without its forward's inputs
        files[f"{stem}.forward.input"] = call.inputs
    folder.mkdir(parents=True, exist_ok=True)
    for name, tensors in files.items():
        for index, tensor in enumerate(tensors):
            with replacing(folder / f"{name}.{index}.pt") as file:
                write_pt(tensor.detach().clone(), file)
