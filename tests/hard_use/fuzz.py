"""Feed each parser damaged files, under caps on memory and time. A fault is anything but an answer or a clear error.

    python tests/hard_use/fuzz.py COUNT [--quick] [--first SEED] [--keep FOLDER] [PARSER ...]

Tasks run in this process, so that a worker cannot turn a crash into a message. Read-only files are not damaged.
"""

import argparse
import contextlib
import gc
import os
import pkgutil
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from pathlib import Path
from random import Random

from mutations import mutated
from parsers import PARSERS, SLOW_PARSERS

from msprobe.core.errors import MsprobeError
from msprobe.core.pools.pool import Failure, WorkerPool

SECONDS, SPARE_BYTES = 10, 1 << 30
OFTEN_DAMAGED = ("dump.json", "layout.json", "row_sums.bin", ".metadata", "model.safetensors.index.json")


class TooSlow(BaseException):
    pass


def run_here(_pool, function, tasks):
    for index, task in enumerate(tasks):
        try:
            yield index, pkgutil.resolve_name(function)(*task.arguments)
        except MsprobeError as error:
            yield index, Failure(error.cause)


def too_slow(*_):
    raise TooSlow


def fault_of(read):
    signal.alarm(SECONDS)
    try:
        texts = [ran.stderr for ran in read() if ran.status == 3 or "MemoryError" in ran.stdout + ran.stderr]
        return next(iter(texts), None)
    except (Exception, TooSlow):
        return traceback.format_exc()
    finally:
        signal.alarm(0)
        shutil.rmtree("../out", ignore_errors=True)


def fuzz(parser, seeds, keep):
    """The number of distinct faults."""
    read, faults = parser(), set()
    if refused := [ran.stderr for ran in read() if ran.status > 1]:
        sys.exit(f"{parser.__name__} refuses its sound input: {refused[0]}")
    shutil.rmtree("../out", ignore_errors=True)
    files = sorted(path for path in Path().rglob("*") if path.is_file() and path.stat().st_mode & 0o200)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    if "LD_PRELOAD" not in os.environ:  # AddressSanitizer reserves terabytes
        resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES, resource.RLIM_INFINITY))
    gc.freeze()
    for seed in seeds:
        random = Random(seed)
        path = random.choices(files, [20 if path.name in OFTEN_DAMAGED else 1 for path in files])[0]
        sound = path.read_bytes()
        path.write_bytes(mutated(sound, random))
        if (fault := fault_of(read)) is not None:
            places = [line for line in fault.splitlines() if "msprobe/" in line][-1:]
            if tuple(places) not in faults:
                faults.add(tuple(places))
                print(f"{parser.__name__}, seed {seed}, {path}:", *places, fault[-400:], sep="\n")
                if keep:
                    shutil.copytree(".", keep / f"{parser.__name__}-{seed}", dirs_exist_ok=True)
        path.write_bytes(sound)
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    print(f"{parser.__name__}: {len(seeds):,} inputs, {len(faults)} faults", flush=True)
    return len(faults)


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("count", type=int)
    options.add_argument("parsers", nargs="*")
    options.add_argument("--quick", action="store_true", help="leave out the parsers whose inputs take long")
    options.add_argument("--first", type=int, default=0)
    options.add_argument("--keep", type=lambda text: Path(text).absolute(), help="copy each fault's input there")
    given, faults = options.parse_intermixed_args(), 0
    WorkerPool.run, WorkerPool.start_early = run_here, lambda *_: None
    signal.signal(signal.SIGALRM, too_slow)
    offered = PARSERS if given.quick else PARSERS + SLOW_PARSERS
    for parser in (parser for parser in offered if parser.__name__ in (given.parsers or [parser.__name__])):
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            os.mkdir(f"{folder}/in")
            os.chdir(f"{folder}/in")
            stack.callback(os.chdir, "/")
            faults += fuzz(parser, range(given.first, given.first + given.count), given.keep)
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
