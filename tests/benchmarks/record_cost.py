"""What recording costs, beside mindstudio-probe: CPU time on a small transformer, and disk for a tensor dump.

    python tests/benchmarks/record_cost.py --original ENV/bin/python [--device cuda] [--large]

Each tool runs in a process of its own, with the same PyTorch, and the two take turns. A process first times bare
steps, before it has imported a recorder, and then recorded ones, from start() to the end of step(). The median of
each is reported. `--large` times a model of a billion parameters at level L1, for an accelerator, by the clock.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
ROUNDS, STEPS = 3, 8


def measure(task, folder, device, large):
    import torch
    from networks import Transformer

    torch.set_num_threads(1)
    torch.manual_seed(0)
    sizes = {"width": 2048, "depth": 32, "length": 1024} if large else {"width": 64, "depth": 12, "length": 32}
    model = Transformer(**sizes).to(device, torch.bfloat16 if large else torch.float32)
    clock = time.perf_counter if large else time.process_time  # which counts every thread

    def median_step(debugger=None):
        seconds = []
        for _ in range(1 + STEPS * (task == "statistics")):
            start = clock()
            debugger and debugger.start(model)
            loss = model().loss
            loss.backward()
            debugger and (debugger.stop(), debugger.step())
            model.embed.weight.grad.sum().item()
            seconds.append(clock() - start)
        return statistics.median(seconds)

    bare = median_step()
    from msprobe.pytorch import PrecisionDebugger

    recorded = median_step(PrecisionDebugger(task=task, dump_path=folder, level="L1" if large else "mix"))
    sizes = {file.stat().st_ino: file.stat().st_blocks * 512 for file in Path(folder, "step0").rglob("*")}
    print("\n" + json.dumps({"bare": bare, "recorded": recorded, "bytes": sum(sizes.values())}), file=sys.stderr)


def in_a_process(python, task, arguments):
    with tempfile.TemporaryDirectory() as folder:
        command = [python, __file__, "--measure", task, folder, "--device", arguments.device]
        if arguments.large:
            command.append("--large")
        ran = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    if ran.returncode:
        sys.exit(ran.stderr[-2000:])
    return json.loads(next(line for line in ran.stderr.splitlines() if line.startswith('{"bare"')))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--original", metavar="PYTHON")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(*arguments.measure, arguments.device, arguments.large)

    tools = {"msprobe": sys.executable, **({"original": arguments.original} if arguments.original else {})}
    for task in ["statistics"] if arguments.large else ["statistics", "tensor"]:
        rounds = [
            {tool: in_a_process(python, task, arguments) for tool, python in tools.items()} for _ in range(ROUNDS)
        ]
        added = {}
        for tool in tools:
            bare, recorded, size = (statistics.median(one[tool][key] for one in rounds) for key in rounds[0][tool])
            added[tool] = recorded - bare
            print(
                f"{task:11}{tool:9}bare {bare * 1e3:7.1f} ms  recorded {recorded * 1e3:7.1f} ms  {size / 1e6:7.1f} MB"
            )
        if "original" in added:
            print(f"{task:11}msprobe adds {added['msprobe'] / added['original']:.0%} of what mindstudio-probe adds")
    return None


if __name__ == "__main__":
    main()
