"""Time and memory of `msprobe compare` as a job grows along each axis.

    python tests/benchmarks/growth.py FOLDER [CASE ...]

FOLDER gets about 10 GB of made-up dumps, in which ranks and steps are hard links to one.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from compare_speed import timed

sys.path.insert(0, str(Path(__file__).parents[1]))
from dump_builder import DumpBuilder

OPERATORS = {"target": ("Torch.tanh", "Torch.sigmoid"), "unrelated": ("Tensor.cumsum", "Tensor.erf")}


def write_rank(folder, calls, elements, mode, operators=OPERATORS["target"], fault=None):
    """A chain of calls with two rows each. From the call `fault` on, it is wrong."""
    builder, values = DumpBuilder(folder, mode), np.linspace(-1, 1, elements, dtype="f4")
    for number in range(calls):
        result = np.sin(values + np.float32(number)) * np.float32(1.5 if number == fault else 1)
        builder.forward(f"{operators[number % 2]}.{number // 2}.forward", [values], [result], line=f"f({number % 50})")
        values = result
    builder.save()


def write_case(folder, calls=5000, elements=64, mode="statistics", ranks=1, steps=1, bench="target", faulty=()):
    if (folder / "done").exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    write_rank(folder / "clean", calls, elements, mode)
    write_rank(folder / "other", calls, elements, mode, OPERATORS[bench])
    if faulty:
        write_rank(folder / "faulty", calls, elements, mode, fault=calls // 2)
    for place in (Path(f"step{step}/rank{rank}") for step in range(steps) for rank in range(ranks)):
        target = "faulty" if int(place.name[4:]) in faulty else "clean"
        for side, source in (("target", target), ("bench", "other")):
            shutil.copytree(folder / source, folder / side / place, copy_function=os.link)
    (folder / "done").touch()


TENSORS = {"calls": 50, "mode": "tensor"}
CASES = {
    "10,000 rows": {},
    "100,000 rows": {"calls": 50_000},
    "0.4 GB": {**TENSORS, "elements": 500_000},
    "4 GB": {**TENSORS, "elements": 5_000_000},
    "10 ranks": {"ranks": 10},
    "10 steps": {"steps": 10},
    "1 rank, with a fault": {"faulty": [0]},
    "64 ranks x 4 steps, a fault on one": {"ranks": 64, "steps": 4, "faulty": [17]},
    "64 ranks x 4 steps, a fault on all": {"ranks": 64, "steps": 4, "faulty": range(64)},
    "tensors of 0.1 GB": {"calls": 1, "mode": "tensor", "elements": 25_000_000},
    "tensors of 1 GB": {"calls": 1, "mode": "tensor", "elements": 250_000_000},
    "10,000 rows, nothing in common": {"bench": "unrelated"},
    "100,000 rows, nothing in common": {"calls": 50_000, "bench": "unrelated"},
}


def main():
    root, *chosen = sys.argv[1:]
    for number, (name, settings) in enumerate(CASES.items()):
        if chosen and not any(word in name for word in chosen):
            continue
        folder = Path(root, f"case{number}")
        if child := os.fork():  # or the memory of writing would count for the command too
            os.waitpid(child, 0)
        else:
            write_case(folder, **settings)
            os._exit(0)
        # Under a cap on the address space of each process, which one large tensor exceeds.
        script = 'ulimit -v 800000; "$0" -m msprobe compare "$1/target" "$1/bench" -o "$2" > "$1/screen"; [ $? -lt 2 ]'
        with tempfile.TemporaryDirectory() as out:
            rounds = 1 if settings.get("ranks") == 64 else 3
            seconds, memory = min(timed(["sh", "-c", script, sys.executable, folder, out]) for _ in range(rounds))
        print(f"{name:<40}{seconds:8.2f} s {memory:6.0f} MB", flush=True)


if __name__ == "__main__":
    main()
