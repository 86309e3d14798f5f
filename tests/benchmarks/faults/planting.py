"""Ways to plant a fault in a run that is about to start."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from device import Device, KernelBug
from models import Batch


@dataclass(frozen=True)
class Run:
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer | None
    batches: list[Batch]
    device: Device
    dice: random.Random

    def pick(self, pattern: str) -> torch.nn.Module:
        """One of the modules whose path matches; the seed decides which."""
        return self.dice.choice([module for path, module in self.model.named_modules() if fnmatchcase(path, pattern)])


Fault = Callable[[Run], None]


def kernel(ops: str, bug: KernelBug, site: str, from_step: int = 0) -> Fault:
    return lambda run: run.device.break_kernel(set(ops.split()), bug, run.pick(site), from_step)


def setting(site: str, **attributes: object) -> Fault:
    return lambda run: vars(run.pick(site)).update(attributes)


def optimizer_setting(**options: float) -> Fault:
    return lambda run: run.optimizer.param_groups[0].update(options)


def data(change: Callable[[Batch], Batch], step: int = 0) -> Fault:
    return lambda run: run.batches[step].update(change(run.batches[step]))


def as_bgr(batch: Batch) -> Batch:
    return {"images": batch["images"].flip(1)}


def truncated(batch: Batch) -> Batch:
    return {name: text[:, :-4].clone() for name, text in batch.items()}


def unshifted_labels(batch: Batch) -> Batch:
    return {"labels": batch["tokens"].clone()}


def missing_from_checkpoint(site: str) -> Fault:
    return lambda run: run.pick(site).reset_parameters()


def gates_in_onnx_order(run: Run) -> None:
    weight = run.pick("layers.?").weight_hh_l0
    weight.data = weight.data.unflatten(0, (4, -1))[[0, 3, 1, 2]].flatten(0, 1)


def stray_random_draw(run: Run) -> None:
    torch.rand(16)


def stray_autocast(site: str) -> Fault:
    def plant(run: Run) -> None:
        module = run.pick(site)
        module.forward = torch.autocast("cpu", torch.bfloat16)(module.forward)

    return plant
