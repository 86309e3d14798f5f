"""Measures `msprobe.check_run` on healthy trainings of many kinds, and on trainings with one planted fault.

python tests/benchmarks/long_runs/single_runs.py [--keep DIR] [PATTERN ...]
"""

import argparse
import math
import tempfile
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path

import torch
from models import TASKS, loss_of

import msprobe
from msprobe.pytorch import monitor

STEPS, FAULT_STEP = 200, 120
SCHEDULES = {
    "to_zero": lambda step: min(step / 20, max(0, (170 - step) / 150)),
    "restarts": lambda step: (1 + math.cos(math.pi * (step % 60) / 60)) / 2,
    "drops": lambda step: 0.01 ** (step // 60),
}
HEALTHY = (
    *(*SCHEDULES, "bfloat16", "scaler", "plain_sgd", "one_row", "memorised", "varied_rows", "last_row"),
    *("growing_sum", "curriculum", "zero_head", "unfreezing"),
)
FAULTS = {
    "nan_output": "overflow or NaN",
    "inf_gradient": "overflow or NaN",
    "endless_skips": "overflow or NaN",
    "large_output": "spike",  # 100 times, in one step
    "large_gradient": "spike",  # 1,000 times, in one step, before clipping
    "large_loss": "spike",  # 30 times, in one step
    "large_rate": "spike",  # 300 times, in one step
    "zero_output": "collapse",
    "zero_gradient": "collapse",
    "lost_updates": "collapse",
}


def train(task, scene, folder):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if scene == "bfloat16" else torch.float32
    model = task.build().train().to(dtype)
    parameters, faulty = list(model.parameters()), model.get_submodule(task.faulty_module)
    if scene == "plain_sgd":
        optimizer = torch.optim.SGD(parameters, 30 * task.rate, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(parameters, task.rate)
    if scene == "zero_head":
        [each for each in parameters if each.ndim > 1][-1].data.zero_()
    rate = SCHEDULES.get("to_zero" if scene in ("bfloat16", "zero_head") else scene, lambda step: 1)
    scaler = torch.amp.GradScaler("cpu", 2.0**24, growth_interval=20, enabled=scene in ("scaler", "endless_skips"))
    factors = {"nan_output": math.nan, "large_output": 100.0, "zero_output": 0.0}
    gradient_factors = {"inf_gradient": math.inf, "endless_skips": math.inf, "large_gradient": 1e3, "zero_gradient": 0}
    faulty.register_forward_hook(lambda module, args, output: output * factors.get(now, 1))
    faulty.weight.register_hook(lambda gradient: gradient * gradient_factors.get(now, 1))
    kept = []
    optimizer.register_step_post_hook(lambda *_: [p.data.copy_(old) for p, old in zip(parameters, kept, strict=False)])
    with monitor(model, optimizer, folder):
        for step in range(STEPS):
            lasts = scene in ("endless_skips", "zero_output", "zero_gradient", "lost_updates")
            now = scene if step == FAULT_STEP or (lasts and step > FAULT_STEP) else ""
            kept = [each.detach().clone() for each in parameters] if now == "lost_updates" else []
            optimizer.param_groups[0]["lr"] = (
                optimizer.defaults["lr"] * rate(step) * (300 if now == "large_rate" else 1)
            )
            for each in parameters[:-2]:
                each.requires_grad_(scene != "unfreezing" or step >= FAULT_STEP)
            inputs, labels = batch_of(task, scene, step)
            with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
                loss = loss_of(model(inputs.to(dtype) if inputs.is_floating_point() else inputs), labels)
            loss = loss * (len(labels) if scene == "growing_sum" else 30 if now == "large_loss" else 1)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            if scene in ("large_gradient", "to_zero", "plain_sgd", "varied_rows"):
                torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


def batch_of(task, scene, step):
    generator = torch.Generator().manual_seed(step % 3 if scene == "memorised" else step)
    inputs, labels = task.batch(generator)
    rows = {
        "one_row": 1,
        "varied_rows": int(torch.randint(1, len(labels) + 1, (), generator=generator)),
        "last_row": 1 if step % 50 == 49 else None,
        "growing_sum": 1 if step < FAULT_STEP else None,
    }.get(scene)
    if scene == "curriculum" and step < FAULT_STEP:  # a fifth of the classes, or the first few tokens, come first
        if inputs.is_floating_point():
            inputs, labels = map(torch.cat, zip(*(task.batch(generator) for _ in range(30)), strict=True))
            rows, is_easy = len(labels) // 30, labels < 2
            inputs, labels = inputs[is_easy], labels[is_easy]
        else:
            inputs, labels = inputs % 8, labels % 8
    return inputs[:rows], labels[:rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="of names such as llama-curriculum")
    parser.add_argument("--keep", type=Path, help="record into this folder, and use what it holds")
    arguments, counts = parser.parse_args(), Counter()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for task, scene in ((task, scene) for task in TASKS for scene in (*HEALTHY, *FAULTS)):
            folder = (arguments.keep or Path(scratch)) / f"{task}-{scene}"
            if not any(fnmatch(folder.name, pattern) for pattern in arguments.patterns):
                continue
            if not folder.exists():
                train(TASKS[task], scene, folder)
            result = msprobe.check_run(folder)
            found = [(each.step, each.kind) for each in result.findings[:1]]
            is_right = found == [(FAULT_STEP, FAULTS[scene])] if scene in FAULTS else result.verdict == "pass"
            counts[scene in FAULTS, is_right] += 1
            if not is_right:
                print(folder.name, result.verdict, *(f"{f.step} {f.call}: {f.message}" for f in result.findings))
    print(f"faults found at their step: {counts[True, True]} of {counts[True, True] + counts[True, False]}")
    print(f"healthy runs with an alert: {counts[False, False]} of {counts[False, True] + counts[False, False]}")


if __name__ == "__main__":
    main()
