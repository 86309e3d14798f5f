"""The command line of the scripts that score pairs of runs in different layouts."""

import argparse
import fnmatch
import sys
import tempfile
from collections import Counter
from pathlib import Path

from layouts.scoring import TASKS, Outcome, score_case
from layouts.truth import check_truth


def describe_totals(counts):
    alarms, named = counts[Outcome.FALSE_ALARM], counts[Outcome.NAMED_FIRST]
    clean = alarms + counts[Outcome.CLEAN]
    return (
        f"false alarms {alarms} of {clean}; named first {named} of {counts.total() - clean}; "
        f"wrong calls {counts[Outcome.WRONG_CALL]}; wrong ranks {counts[Outcome.WRONG_RANK]}; "
        f"missed {counts[Outcome.MISSED]}"
    )


def score_from_command_line(description, cases, record):
    """Score the cases that the command line selects. `record` is like `record_cases`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="a name, or a pattern with *; default: all")
    parser.add_argument("--task", choices=TASKS, help="default: both")
    parser.add_argument("--level", choices=("mix", "L0", "L1"), default="mix")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep recordings here, and reuse those that are")
    parser.add_argument("--list", action="store_true", help="name the selected cases and the folders of their jobs")
    parser.add_argument("--record-only", action="store_true", help="record, check the truth, and compare nothing")
    options = parser.parse_intermixed_args()
    for pattern in options.cases:
        if not fnmatch.filter(cases, pattern):
            parser.error(f"no case is named {pattern}; --list names them")
    names = [name for name in cases if any(fnmatch.fnmatch(name, pattern) for pattern in options.cases or "*")]
    if options.list:
        print("\n".join(f"{name:44} {cases[name].target.name} against {cases[name].bench.name}" for name in names))
        return

    counts = {task: Counter() for task in ([options.task] if options.task else TASKS)}
    with tempfile.TemporaryDirectory() as scratch:
        root = options.keep or Path(scratch)
        record(names, root, list(counts), options.level)
        for name in names:
            error, result = check_truth(cases[name], root)
            if options.record_only:
                print(f"{name:44} {'faulty' if cases[name].accept else 'clean':7} {error:.1e} in {result}")
                continue
            for task in counts:
                outcome, answer = score_case(cases[name], root, task, options.level)
                counts[task][outcome] += 1
                print(f"{name:44} {task:10} {outcome.value:11} {answer}", flush=True)
    if not options.record_only:
        print("", *(f"{task}: {describe_totals(counts[task])}" for task in counts), sep="\n")
    sys.exit(0 if all(set(count) <= {Outcome.CLEAN, Outcome.NAMED_FIRST} for count in counts.values()) else 1)
