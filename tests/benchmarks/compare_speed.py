"""Time `msprobe compare` beside mindstudio-probe and beside `cat`: whole processes, from dumps to Excel.

    python tests/benchmarks/compare_speed.py --original ENV/bin/msprobe WORKLOAD [WORKLOAD ...]

A workload is a folder with `target/`, `bench/` and an `input.json`. The three commands take turns, so that a
machine whose speed drifts treats them alike, and the median of each is reported.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def timed(command):
    """Seconds, and the peak memory in MB of the largest process among the command and its children."""
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        if status:
            log.seek(0)
            sys.exit(f"{command[0]} failed:\n{log.read().decode(errors='replace')[-2000:]}")
    return seconds, usage.ru_maxrss / 1024


def timed_to_excel(command):
    with tempfile.TemporaryDirectory() as out:
        result = timed([*command, "-o", out])
        if not list(Path(out).glob("compare_result_*.xlsx")):  # mindstudio-probe can fail and still exit with 0
            sys.exit(f"{command[0]} wrote no workbook")
    return result


def evict(sides):
    """From this machine's page cache. A virtual machine's host may still have them."""
    os.sync()
    for file in (file for side in sides for file in side.rglob("*") if file.is_file()):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def benchmark(workload, ours, original, rounds, is_cold):
    paths = json.loads((workload / "input.json").read_text())
    sides = [workload / "target", workload / "bench"]
    size = sum(file.stat().st_size for side in sides for file in side.rglob("*") if file.is_file())
    cat = ["find", *sides, "-type", "f", "-exec", "cat", "{}", "+"]
    contenders = {
        "cat": lambda: timed(cat),
        "msprobe": lambda: timed_to_excel([ours, "compare", "-i", workload / "input.json"]),
    }
    if original:
        flags = ["-tp", paths["npu_path"], "-gp", paths["bench_path"], "--xlsx"]
        contenders["original"] = lambda: timed_to_excel([original, "compare", *flags])

    def prepared(run):
        if is_cold:
            evict(sides)
        return run()

    timed(cat)  # fills the page cache
    contenders["msprobe"]()  # compiles the modules that it needs
    runs = [{name: prepared(run) for name, run in contenders.items()} for _ in range(rounds)]
    print(f"{workload.name}: {size / 1e6:,.0f} MB")
    medians = {}
    for name in contenders:
        seconds, memory = zip(*(run[name] for run in runs), strict=True)
        medians[name] = statistics.median(seconds)
        print(f"  {name:<9}{medians[name]:7.2f} s  ({min(seconds):.2f} to {max(seconds):.2f})  {max(memory):6.0f} MB")
    if original:
        print(f"  {medians['original'] / medians['msprobe']:.1f} times as fast as mindstudio-probe")


def main():
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each run would compile a checkout, as no installed copy does
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", type=Path)
    parser.add_argument("--original", help="the msprobe command of an environment that holds mindstudio-probe 26.x")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cold", action="store_true", help="empty the page cache ahead of each command")
    arguments = parser.parse_args()
    ours = Path(sys.executable).with_name("msprobe")
    print(f"msprobe --help: {statistics.median(timed([ours, '--help'])[0] for _ in range(11)):.3f} s")
    for workload in arguments.workloads:
        benchmark(workload, ours, arguments.original, arguments.rounds, arguments.cold)


if __name__ == "__main__":
    main()
