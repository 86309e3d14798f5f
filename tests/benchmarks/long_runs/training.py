"""One monitored training of a task: on PyTorch's kernels, or on kernels that round differently and may have a fault."""

import contextlib
from typing import NamedTuple

import torch
from models import TASKS, loss_of
from torch.utils._python_dispatch import TorchDispatchMode

from msprobe.pytorch import monitor

aten = torch.ops.aten
# Where each must be found: in the faulty module, or by a word in the finding.
FAULTS = {
    "output_scaled": None,  # by 1.1, from its step on
    "output_rows": None,  # one row in sixteen is zero, in one step
    "weight_gradient": None,  # one element in sixteen is zero, in one step
    "frozen": None,  # its weight has no gradient, from its step on
    "weights_rounded": "weights",  # to bfloat16, as a checkpoint may
    "gradients_scaled": "all gradients",  # by 1.2
    "update_scaled": "update",  # by 1.1, with the same settings
    "state_lost": "state",
    "batch": "batch",  # one row is that of the batch before
    "labels": "labels",  # two rows have each other's
}


class Run(NamedTuple):
    task: str
    precision: str  # `float32`, `autocast`, `bfloat16` for the weights too, or `scaler` for float16 with a GradScaler
    optimizer: str = "adamw"  # or `sgd`, or `hot` for AdamW at a rate that makes the loss spike
    seed: int = 0


class OtherRounding(TorchDispatchMode):
    """Computes products, softmax and norms in float64, as another device would round them differently."""

    KERNELS = frozenset(
        (aten.mm, aten.addmm, aten.bmm, aten.convolution, aten.convolution_backward, aten._log_softmax, aten.sum)
    )

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        floats = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.is_floating_point()]
        if func.overloadpacket not in self.KERNELS or not floats or kwargs:
            return func(*args, **(kwargs or {}))
        results = func(*(arg.double() if any(arg is each for each in floats) else arg for arg in args))
        if isinstance(results, torch.Tensor):
            return self._rounded(results, floats[0].dtype)
        return tuple(each if each is None else self._rounded(each, floats[0].dtype) for each in results)

    @staticmethod
    def _rounded(exact, dtype):
        """Round as if in two steps. A sum in float32 alone would give most 16-bit results the very same bits."""
        return (exact * 0.73).to(dtype).double().div(0.73).to(dtype)


def train(run, folder, steps, is_target=False, fault="", fault_step=0):
    task = TASKS[run.task]
    torch.manual_seed(run.seed)
    model = task.build().train().to(torch.bfloat16 if run.precision == "bfloat16" else torch.float32)
    faulty, dtype = model.get_submodule(task.faulty_module), next(model.parameters()).dtype
    if run.optimizer == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), 20 * task.rate, momentum=0.9, weight_decay=1e-4)
    else:
        optimizer = torch.optim.AdamW(
            model.parameters(), task.rate * (20 if run.optimizer == "hot" else 1), weight_decay=0.05
        )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 10, 30 / (step + 1) ** 0.75, 1)
    )
    scaler = torch.amp.GradScaler("cpu", 2.0**15, growth_interval=50, enabled=run.precision == "scaler")
    narrow = {"autocast": torch.bfloat16, "scaler": torch.float16}.get(run.precision)
    if fault == "update_scaled":
        optimizer.register_step_pre_hook(lambda *_: before.__setitem__(slice(None), [p.clone() for p in weights]))
        optimizer.register_step_post_hook(lambda *_: step >= fault_step and _stretch(weights, before))
    weights, before = [parameter.data for parameter in model.parameters()], []

    def batch(number):
        return task.batch(torch.Generator().manual_seed(1000 * run.seed + number + 1))

    with monitor(model, optimizer, folder):
        for step in range(steps):
            now = fault if step == fault_step else ""
            inputs, labels = _change_batch(now, *batch(step), batch(step - 1)[0])
            hook = _change_model(now, model, faulty, optimizer)
            with OtherRounding() if is_target else contextlib.nullcontext():
                with torch.autocast("cpu", narrow, enabled=narrow is not None):
                    loss = loss_of(model(inputs.to(dtype) if inputs.is_floating_point() else inputs), labels)
                scaler.scale(loss).backward()
            if hook:
                hook.remove()
            scaler.unscale_(optimizer)
            if now == "weight_gradient":
                faulty.weight.grad.view(-1)[::16] = 0
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if fault == "gradients_scaled" and step >= fault_step:
                torch._foreach_mul_([p.grad for p in model.parameters() if p.grad is not None], 1.2)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            schedule.step()


def _stretch(weights, before):
    for weight, earlier in zip(weights, before, strict=True):
        weight += 0.1 * (weight - earlier)


def _change_batch(fault, inputs, labels, earlier_inputs):
    if fault == "batch":
        inputs = torch.cat([earlier_inputs[:1], inputs[1:]])
    if fault == "labels":
        other = next(row for row in range(len(labels)) if not torch.equal(labels[row], labels[0]))
        labels = labels.clone()
        labels[[0, other]] = labels[[other, 0]]
    return inputs, labels


def _change_model(fault, model, faulty, optimizer):
    """Plant a fault before the forward pass. Return the hook, if it is to last for one step."""
    if fault == "output_scaled":
        faulty.register_forward_hook(lambda module, args, output: output * 1.1)
    elif fault == "output_rows":
        return faulty.register_forward_hook(lambda module, args, output: output * _all_but_every_16th_row(output))
    elif fault == "frozen":
        faulty.weight.requires_grad_(False)
    elif fault == "weights_rounded":
        for parameter in model.parameters():
            parameter.data.copy_(parameter.data.bfloat16())
    elif fault == "state_lost":
        optimizer.state.clear()
    return None


def _all_but_every_16th_row(output):
    rows = torch.arange(output[..., 0].numel()).view(output.shape[:-1])
    return (rows % 16 != 5).unsqueeze(-1).to(output.dtype)
