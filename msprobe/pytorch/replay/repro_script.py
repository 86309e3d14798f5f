"""Writing a script that shows one call's fault and needs nothing but PyTorch."""

import inspect
import keyword
import math
import warnings
from pathlib import Path
from string import Template
from typing import Any

import torch

from msprobe.core.errors import UserError
from msprobe.core.files.output import replacing, writing_into
from msprobe.dump.model import Phase
from msprobe.pytorch.record.tensors import write_pt
from msprobe.pytorch.replay.check_call import run_as_recorded
from msprobe.pytorch.replay.devices import REDUCED_PRECISION_SWITCHES, turn_off_tf32
from msprobe.pytorch.replay.element_errors import element_errors, resolve_tied_indices
from msprobe.pytorch.replay.find_function import Unreplayable, is_fused
from msprobe.pytorch.replay.float64_reference import Reference, describe_error
from msprobe.pytorch.replay.fused_reference import reference_for
from msprobe.pytorch.replay.rebuilt_arguments import UnreadableTensor
from msprobe.pytorch.replay.run_call import CPU, Results
from msprobe.replay.recorded_calls import RecordedCall

SCRIPT, TENSORS = "repro.py", "tensors.pt"


def write_repro(call: RecordedCall, phase: Phase, device: str, folder: Path) -> bool:
    """Write the script and its tensors, and say whether these are the recorded ones. `device` is its default."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            reference = reference_for(call)
            if reference.is_random:
                raise Unreplayable("it draws random numbers")
            if not reference.call.operator.source:
                raise Unreplayable("only its recorded results can be checked, which run_ut does")
            text, saved = _build_script(reference, phase, device)
    except (Unreplayable, UnreadableTensor) as reason:
        raise UserError(f"{call.name} cannot be run again: {reason}", remedy="choose another call") from None
    with writing_into(folder):
        if taken := [name for name in (SCRIPT, TENSORS) if (folder / name).exists()]:
            raise UserError(f"{folder / taken[0]} exists already", remedy="name another folder with -o")
        with replacing(folder / SCRIPT) as script, replacing(folder / TENSORS) as tensors:
            script.write(text.encode())
            script.flush()  # before the tensors appear, so that a full disk leaves neither file
            write_pt(saved, tensors)
    return reference.call.has_real_inputs


def _build_script(reference: Reference, phase: Phase, device: str) -> tuple[str, dict[str, Any]]:
    call, results, is_forward = reference.call, reference.results, phase is Phase.FORWARD
    try:
        usual, autocast = run_as_recorded(reference, CPU)
    except Exception as error:  # only the dtypes of its results are wanted of it
        if not (reference.dtypes or is_fused(reference.recorded.operator)):
            raise Unreplayable(describe_error(error)) from None
        usual, autocast = results, None
    inputs: list[torch.Tensor] = []
    arguments = [_python_source(value, inputs) for value in call.args]
    arguments += [f"{_checked_keyword(key)}={_python_source(value, inputs)}" for key, value in call.kwargs.items()]
    expression = f"{call.operator.source}({', '.join(arguments)})"
    lines = [f"result = {expression}"] if call.name != "setitem" else [expression, "result = x[0]"]
    if autocast:
        lines = [f"with torch.autocast(device.type, {autocast}):", *(f"    {line}" for line in lines)]
    lines += [
        "results = result if isinstance(result, (list, tuple)) else [result]",
        "results = [torch.as_tensor(each) for each in results if each is not None]",
    ]
    if call.written:
        lines.append(f"results += [{', '.join(f'x[{place}]' for place in call.written)}]")
    places = [n for n, tensor in enumerate(results.outputs if is_forward else results.gradients) if tensor is not None]
    places = [n for n in places if not reference.undefined(phase, (n,)).all()]
    if not places:
        raise Unreplayable("it has no result" if is_forward else "the dump holds no gradient that fits its results")
    if not is_forward:
        trained = [index for index, tensor in enumerate(inputs) if tensor.requires_grad]
        lines += [
            f"roots = [{', '.join(f'results[{place}]' for place in results.arrivals)}]",
            'arriving = [g.to(root).reshape(root.shape) for g, root in zip(saved["gradients"], roots)]',
            f"results = torch.autograd.grad(roots, [{', '.join(f'inputs[{trained[n]}]' for n in places)}], arriving)",
        ]
    undefined = [reference.undefined(phase, (n,)) for n in places] if is_fused(reference.recorded.operator) else []
    if undefined:
        lines.insert(0, "import torch_npu  # it registers the operator")
        if is_forward:
            lines.append(f"results = [results[place] for place in {places}]  # those that have a reference")
        lines.append('results = [each.cpu().masked_fill(free, 0) for each, free in zip(results, saved["undefined"])]')
    functions: list[Any] = [turn_off_tf32, element_errors]
    if ranking := reference.ranking(phase, (places[-1],)):
        functions.append(resolve_tied_indices)
        given = f'results[-1].cpu(), saved["expected"][-1], saved["inputs"][0], *{ranking}'
        lines.append(f"results[-1] = resolve_tied_indices({given})  # any of equal elements may be chosen")
    elif not is_forward and places == [0] and (tied := reference.tied_gradients((0,))).any():
        undefined = [tied]
        lines.append("# Any of equal elements may be chosen, and gets the gradient.")
        lines.append('right = saved["expected"][0].to(results[0].dtype)')
        lines.append('results = [torch.where(saved["undefined"][0], right, results[0].cpu())]')
    dtypes = {n: _result_dtype(usual, reference, phase, n) for n in places}
    limits = [reference.limits(phase, (n,), dtype, None, is_recorded=False) for n, dtype in dtypes.items()]
    text = Template(Path(__file__).with_name("repro.py.txt").read_text(encoding="utf-8")).substitute(
        name=f"{call.operator.source}, {phase.value}",
        origin="those that the model gave it" if call.has_real_inputs else "made up, within the recorded ranges",
        device=repr(device),
        functions="\n\n".join(map(inspect.getsource, functions)).rstrip(),
        switches=REDUCED_PRECISION_SWITCHES,
        lines="\n".join(lines),
        limits=_python_source([tuple(float(f"{limit:.3g}") for limit in own) for own in limits], []),
        what="result" if is_forward else "gradient",
    )
    return text, {
        "inputs": [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs],
        "gradients": [] if is_forward else [call.gradients[index].clone() for index in results.arrivals.values()],
        "expected": [reference.expected(phase, (n,)).clone() for n in places],
        "undefined": undefined,
    }


def _result_dtype(usual: Results, reference: Reference, phase: Phase, place: int) -> torch.dtype:
    has_it = phase is Phase.FORWARD or (place < len(usual.gradients) and usual.gradients[place] is not None)
    return reference.expected(phase, (place,), usual if has_it else None).dtype


def _checked_keyword(key: str) -> str:
    if not key.isidentifier() or keyword.iskeyword(key):
        raise Unreplayable(f"{key!r:.60} is not the name of an argument")
    return key


def _python_source(value: Any, inputs: list[torch.Tensor]) -> str:
    """Return Python source for a value. Text from the dump becomes a literal, and tensors are added to `inputs`."""
    if isinstance(value, torch.Tensor):
        inputs.append(value)
        return f"x[{len(inputs) - 1}]"
    if isinstance(value, list | tuple):
        items = ", ".join(_python_source(item, inputs) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, complex):
        return f"complex({_python_source(value.real, inputs)}, {_python_source(value.imag, inputs)})"
    return "device" if isinstance(value, torch.device) else ascii(value)
