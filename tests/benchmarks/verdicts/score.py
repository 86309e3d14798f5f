"""Score msprobe's verdicts on pairs of runs whose truth is known.

    python tests/benchmarks/verdicts/score.py SET [CASE ...]

  operators   one faulty kernel at a time, forward or backward, in a small network; a draw by the seed
  models      pretrained models, with real rounding differences and, in half of them, one porting bug
  held_out    the same, of other models and bugs. Do not read it or tune on it: it shows what to expect elsewhere
  untrained   the small models of tests/benchmarks/faults, on a simulated device

`models` and `held_out` need transformers, and load their models from Hugging Face.
Exits with 1 unless every pair is judged rightly, leaving aside subtle faults.
"""

import argparse
import importlib
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
os.environ.setdefault("MSPROBE_LOG_LEVEL", "3")

from benchmarks.verdicts.pairs import TASKS, Selection
from benchmarks.verdicts.scoring import Outcome, describe_totals, record_pair, score_pair

SETS = {
    "operators": "operators.cases",
    "models": "pretrained.models",
    "held_out": "pretrained.held_out",
    "untrained": "untrained",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("set", choices=SETS, metavar="SET")
    parser.add_argument("cases", nargs="*", metavar="CASE", help="a name, its first parts, or a pattern with *")
    parser.add_argument("--task", choices=TASKS, help="default: tensor; `operators` draws it")
    parser.add_argument("--level", choices=("mix", "L0", "L1"), default="mix")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--all", action="store_true", help="both tasks, and every precision and fault of `operators`")
    parser.add_argument("--control", action="store_true", help="also record a control of a pretrained model")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep recordings here, and reuse those that are")
    parser.add_argument("--list", action="store_true", help="name the selected pairs, and record nothing")
    parser.add_argument("--record-only", action="store_true", help="with --keep, as in mindstudio-probe's environment")
    options = parser.parse_intermixed_args()
    if options.record_only and not options.keep:
        parser.error("--record-only needs --keep DIR")

    import torch  # not at the top: msprobe's worker processes import this file again

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    selection = Selection(tuple(options.cases), options.task, options.level, options.seed, options.all, options.control)
    pairs = list(importlib.import_module(f"benchmarks.verdicts.{SETS[options.set]}").list_pairs(selection))
    for pattern in options.cases:
        if not any(Selection((pattern,)).includes(pair.name) for pair in pairs):
            parser.error(f"no case is named {pattern}; --list names them, and --all adds those that were not drawn")
    if options.list:
        print("\n".join(f"{pair.name} {pair.task}" for pair in pairs))
        return
    if options.record_only:
        for pair in pairs:
            print(record_pair(pair, selection, options.keep), flush=True)
        return

    scores = []
    for pair in pairs:
        scores.append(score_pair(pair, selection, options.keep))
        print(scores[-1], flush=True)
    print("", *describe_totals(scores), sep="\n")
    right = (Outcome.CLEAN, Outcome.NAMED_FIRST)
    sys.exit(0 if all(score.outcome in right or score.truth.is_subtle for score in scores) else 1)


if __name__ == "__main__":
    main()
