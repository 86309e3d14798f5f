"""Count the recorder's launches and scratch memory on the stand-in accelerator, beside mindstudio-probe's.

    python tests/benchmarks/device_launches.py [--original ENV/bin/python]

The workload is a forward and a backward pass of a transformer with two layers, at level `mix` with the task
`statistics`. Kernels and copies to the host count where the bare step lacks them. Scratch is the most device memory
that is needed to record the `max` of one transposed bfloat16 tensor, a hundred times the size of an activation but at
most 128 MiB. The stand-in has no Triton, so this measures the plain operators.
"""

import argparse
import builtins
import json
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
WIDTHS = {64: 32, 512: 256, 2048: 512}  # and the length of each of the three sequences


def measure(width):
    import stand_in_device as device
    import torch
    from networks import Transformer

    device.install()
    builtins.torch_npu = None  # mindstudio-probe uses this name for any tensor on an `npu`, imported or not
    torch.manual_seed(0)
    with torch.device("npu"):
        model = Transformer(width=width, length=WIDTHS[width])

    def train():
        model.zero_grad()
        model().loss.backward()

    def cost(work, debugger=None):
        device.launches.clear()
        device.memory.peak = before = device.memory.live
        debugger and debugger.start(model)
        work()
        debugger and (debugger.stop(), debugger.step())
        copies = device.launches.pop("to_host", 0) + device.launches.pop("_local_scalar_dense", 0)
        return device.launches.total(), copies, device.memory.peak - before

    bare_kernels, bare_copies, _ = cost(train)
    from msprobe.pytorch import PrecisionDebugger

    debugger = PrecisionDebugger(task="statistics", dump_path="dump", level="mix")
    cost(train, debugger)  # the first step also uploads tables
    kernels, copies, _ = cost(train, debugger)
    tensors = next(Path("dump/step1").glob("*/dump.json")).read_text().count('"torch.Tensor"')
    large = torch.ones(width, min(300 * WIDTHS[width], 2**26 // width), dtype=torch.bfloat16, device="npu").t()
    scratch = cost(lambda: torch.max(large), debugger)[2]
    figures = [tensors, (kernels - bare_kernels) / tensors, (copies - bare_copies) / tensors, scratch / 2**20]
    print("\nfigures", json.dumps(figures), file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--original", metavar="PYTHON")
    parser.add_argument("--measure", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(arguments.measure)

    tools = {"msprobe": sys.executable, **({"original": arguments.original} if arguments.original else {})}
    for width, length in WIDTHS.items():
        print(f"activations of {3 * length * width:,} elements")
        for tool, python in tools.items():
            with tempfile.TemporaryDirectory() as folder:
                command = [python, Path(__file__).resolve(), "--measure", str(width)]
                ran = subprocess.run(command, capture_output=True, text=True, cwd=folder)
            if ran.returncode:
                sys.exit(ran.stderr[-2000:])
            tensors, kernels, copies, scratch = json.loads(ran.stderr.rpartition("\nfigures ")[2].splitlines()[0])
            each = f"{kernels:.1f} kernels and {copies:.1f} copies for each of {tensors} tensors"
            print(f"  {tool:9}{each}, {scratch:.0f} MiB of scratch")
    return None


if __name__ == "__main__":
    main()
