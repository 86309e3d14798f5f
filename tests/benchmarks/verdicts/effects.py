"""Check the pretrained cases themselves, without msprobe: each must run, and each bug must stand out from rounding.

    python tests/benchmarks/verdicts/effects.py models|held_out [CASE ...]

Prints how far the target's result is from the bench's, without the bug and with it.
"""

import argparse
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from benchmarks.verdicts.pairs import Selection
from benchmarks.verdicts.pretrained.recording import Run, run_in_process


def run_bare(run: Run) -> torch.Tensor:
    with tempfile.TemporaryDirectory() as scratch:
        run_in_process(run, Path(scratch, "result.pt"))
        return torch.load(Path(scratch, "result.pt"))


def describe_distance(target: torch.Tensor, bench: torch.Tensor) -> str:
    if bench.is_floating_point():
        return f"{(target.double() - bench.double()).norm() / bench.double().norm():.1e}"
    return "same tokens" if torch.equal(target, bench) else "other tokens"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("set", choices=("models", "held_out"))
    parser.add_argument("cases", nargs="*", metavar="CASE")
    options = parser.parse_args()
    torch.set_num_threads(1)
    module = f"benchmarks.verdicts.pretrained.{options.set}"
    for name in filter(Selection(tuple(options.cases)).includes, import_module(module).CASES):
        run = Run(module, name, "bench")
        bench = run_bare(run)
        line = f"{name:30} rounding {describe_distance(run_bare(run._replace(side='twin')), bench):14}"
        if run.case.bug:
            line += f"bug {describe_distance(run_bare(run._replace(side='target')), bench)}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
