"""False alarms and hits of `msprobe compare` on monitored trainings of eight small models.

    python tests/benchmarks/long_runs/score.py FOLDER [--seed N] [--steps N] [TASK...]

Each model trains in several precisions. A clean pair differs by rounding alone. A faulty run has one fault, at step 0
or at step 40, and counts as named if the first finding has that step and that place. Runs that FOLDER holds are reused.
"""

import argparse
import warnings
from collections import Counter
from pathlib import Path

import torch
from models import TASKS
from training import FAULTS, Run, train

import msprobe

KINDS = [("float32", "adamw"), ("float32", "sgd"), ("autocast", "adamw"), ("bfloat16", "adamw"), ("scaler", "sgd")]
UNSTABLE = [("float32", "hot"), ("autocast", "hot")]  # these soon drift apart, and serve as clean pairs only
FAULT_STEPS = (0, 40)


def recorded(root, run, steps, is_target=False, fault="", fault_step=0):
    folder = root / "_".join(map(str, run)) / (f"{fault}_{fault_step}" if fault else "target" if is_target else "bench")
    if not folder.exists():
        train(run, folder, steps, is_target, fault, fault_step)
    return folder


def changes_nothing(run, fault, step):
    is_before_any_update = step == 0 and (
        fault == "state_lost" or (fault == "update_scaled" and run.precision == "scaler")
    )
    return is_before_any_update or (fault == "weights_rounded" and run.precision == "bfloat16")


def outcome(result, run, fault, step):
    if not result.findings:
        table = result.to_dataframe()
        if table["Reason"][table["Verdict"] == "warning"].str.startswith(f"at step {step},").any():
            return "warned of at its step"
        return "behind a warning of drift" if "have drifted" in str(result) else "missed"
    first, word = result.findings[0], FAULTS[fault]
    is_placed = (
        word in f"{first.call} {first.kind} {first.message}"
        if word
        else f".{TASKS[run.task].faulty_module}." in first.row
    )
    return "named" if first.step == step and is_placed else "found elsewhere"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tasks", nargs="*", metavar="TASK")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=300, help="of a clean pair")
    parser.add_argument("--clean", action="store_true", help="plant no faults")
    options = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    counts = {precision: Counter() for precision, _ in KINDS}
    for run in (Run(task, *kind, options.seed) for task in options.tasks or TASKS for kind in KINDS + UNSTABLE):
        bench = recorded(options.folder, run, options.steps)
        result = msprobe.compare(recorded(options.folder, run, options.steps, True), bench)
        counts[run.precision]["false alarm" if result.findings else f"clean, {result.verdict}"] += 1
        for first in result.findings[:1]:
            print(*run, f"false alarm at step {first.step}: {first.call}: {first.message}")
        for fault, step in (
            ()
            if options.clean or run.optimizer == "hot"
            else ((fault, step) for fault in FAULTS for step in FAULT_STEPS)
        ):
            if not changes_nothing(run, fault, step):
                result = msprobe.compare(recorded(options.folder, run, step + 8, True, fault, step), bench)
                counts[run.precision][found := outcome(result, run, fault, step)] += 1
                if found != "named":
                    seen = "".join(f", step {each.step}, {each.row}: {each.message}" for each in result.findings[:1])
                    print(*run, f"{fault} at step {step}: {found}{seen}")
    for precision, own in counts.items():
        print(f"{precision}: " + ", ".join(f"{count} {what}" for what, count in sorted(own.items())))


if __name__ == "__main__":
    main()
