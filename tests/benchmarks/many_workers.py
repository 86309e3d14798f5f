"""Time of `msprobe compare` on many ranks of statistics: with one worker and with two, locally and on Dask.

    python tests/benchmarks/many_workers.py FOLDER CASE [--on local|dask] [--ranks 64] [--steps 4]

FOLDER keeps the dumps for later runs. In `clean`, `one` and `all`, a fault is on so many ranks of made-up dumps, and
`ddp` is a recorded training in which errors cross ranks. Exits with 1 unless all runs write the same bytes.
"""

import argparse
import hashlib
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from growth import write_case

# The command, which prints its own CPU seconds, those of its workers, and its peak memory in MB. Linux only.
MEASURED = """
import atexit, os, sys
from msprobe.cli.main import main
def report():
    peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
    print(sum(os.times()[:2]), sum(os.times()[2:4]), int(peak) / 1024, file=sys.stderr)
atexit.register(report)
main(sys.argv[1:])
"""


@contextmanager
def local_workers(count):
    """Yield the options that choose the workers, and a function for the CPU seconds that the command cannot see."""
    yield ["--jobs", str(count)], lambda: 0.0


@contextmanager
def dask_workers(count):
    from distributed import Client, LocalCluster

    options = {"n_workers": count, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        yield ["--scheduler", cluster.scheduler_address], lambda: sum(client.run(time.process_time).values())


def compare(dumps, workers, count):
    """Return the seconds, the CPU seconds of the command and of all, the command's MB, and a hash of the results."""
    with workers(count) as (options, other_seconds), tempfile.TemporaryDirectory() as out:
        words = ["compare", dumps / "target", dumps / "bench", "-o", out, *options]
        before, start = other_seconds(), time.perf_counter()
        ran = subprocess.run([sys.executable, "-c", MEASURED, *words], capture_output=True, text=True)
        seconds = time.perf_counter() - start
        if "Verdict" not in ran.stdout or "could not finish" in ran.stderr:
            sys.exit(ran.stderr)
        own, children, memory = map(float, ran.stderr.splitlines()[-1].split())
        results = hashlib.sha256()
        for path in sorted(Path(out).glob("[!.]*")):
            results.update(re.sub(rb"_\d{14}\.|" + re.escape(os.fsencode(out)), b"", path.read_bytes()))
        return seconds, own, own + children + other_seconds() - before, memory, results.hexdigest()[:12]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("case", choices=("clean", "one", "all", "ddp"))
    parser.add_argument("--on", choices=("local", "dask"), nargs="+", default=["local", "dask"])
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    ranks, steps = options.ranks, options.steps
    dumps = options.folder / f"{options.case}-{ranks}x{steps}"
    if options.case != "ddp":
        faulty = {"clean": (), "one": [17 % ranks], "all": range(ranks)}[options.case]
        write_case(dumps, ranks=ranks, steps=steps, faulty=faulty)
    elif not (dumps / "done").exists():
        recorder = Path(__file__).with_name("ddp_dumps.py")
        subprocess.run([sys.executable, recorder, dumps, str(ranks), str(steps)], check=True, capture_output=True)

    hashes = set()
    for name in options.on:
        first = None
        for count in options.workers:
            seconds, own, total, memory, results = compare(
                dumps, {"local": local_workers, "dask": dask_workers}[name], count
            )
            first = first or seconds
            hashes.add(results)
            print(
                f"{name:<6}{count} workers {seconds:7.1f} s {first / seconds:5.2f}x   CPU {total:6.1f} s, "
                f"of which the command {own / total:6.1%} in {memory:.0f} MB   results {results}",
                flush=True,
            )
    sys.exit(len(hashes) > 1)


if __name__ == "__main__":
    main()
