"""The time and memory of comparing two long monitored runs, at two lengths.

    python tests/benchmarks/long_run_scale.py FOLDER [--steps N]

The model is that of `monitor_cost.py`. It trains for 100 steps on each side, in float32 and under autocast, and the
files are then made longer by repeating those steps. FOLDER needs room for 40 KB a step.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TRAINED_STEPS = 100


def record(folder, is_target):
    import torch
    from monitor_cost import make_training, time_step

    from msprobe.pytorch import monitor

    model, optimizer = make_training()
    model.forward = torch.autocast("cpu", enabled=is_target)(model.forward)
    with monitor(model, optimizer, folder):
        for _ in range(TRAINED_STEPS):
            time_step(model, optimizer)


def lengthen(source, folder, steps):
    from msprobe.dump.curves.read_parts import open_parts
    from msprobe.dump.curves.write_parts import PartWriter

    (part,) = open_parts(source / "rank0")
    records, writer = part.read(part.steps), PartWriter(folder, 0)
    writer.begin_at(0, {}, 1)
    writer.begin_part(part.header)
    for step in range(steps):
        # To and fro, so that the distance never leaps.
        index = min(step % (2 * TRAINED_STEPS), -(step + 1) % (2 * TRAINED_STEPS))
        # The first steps come once, and must come: runs that begin with other weights are not judged any further.
        record = records[[max(index, min(step, TRAINED_STEPS // 2))]]
        record["step"] = step
        writer.append(record)
    writer.close(None)


def measure(folder):
    start = time.perf_counter()
    command = [sys.executable, "-m", "msprobe", "compare", folder / "target", folder / "bench", "-o", folder / "out"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    verdict = process.stdout.read().splitlines()[0]
    _, _, usage = os.wait4(process.pid, 0)
    cpu = usage.ru_utime + usage.ru_stime
    return f"{time.perf_counter() - start:.1f} s, {cpu:.1f} s of CPU, {usage.ru_maxrss / 1024:.0f} MB; {verdict}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--record", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.record:
        for side in ("target", "bench"):
            record(options.folder / side, side == "target")
        return
    with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
        # In another process, since a child's peak memory begins at its parent's.
        subprocess.run([sys.executable, __file__, scratch, "--record"], check=True)
        for steps in (options.steps // 10, options.steps):
            for side in ("target", "bench"):
                lengthen(Path(scratch, side), Path(scratch, "long", side), steps)
            print(f"{steps:,} steps: {measure(Path(scratch, 'long'))}", flush=True)
            shutil.rmtree(Path(scratch, "long"))


if __name__ == "__main__":
    main()
