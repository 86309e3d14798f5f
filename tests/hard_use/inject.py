"""Kill a comparison or its workers at random moments, run several into one folder, and fill the disk under them.

    python tests/hard_use/inject.py COUNT [--small-disk FOLDER]

Each run must end in the right tables or in a clear error. FOLDER is an empty file system of about 1 MB.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[1]))
from command import MSPROBE, run
from many_ranks import table_bytes, write_ranks


class Trial:
    def __init__(self, folder):
        self.sides = write_ranks(folder, ranks=4, calls=150, faults={2: [70]})
        begun = time.monotonic()
        self.finish(self.start(folder / "whole"))
        self.seconds, self.right = time.monotonic() - begun, table_bytes(folder / "whole")

    def start(self, out, *flags):
        command = [*MSPROBE, "compare", *self.sides, "-o", out, *flags]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True)

    def finish(self, process):
        said = process.communicate(timeout=60)[0].decode()
        assert "this is a bug" not in said, said
        return process.returncode, said

    def kill_the_run(self, out, random):
        process = self.start(out)
        time.sleep(random.uniform(0, self.seconds * 1.1))
        with suppress(ProcessLookupError):
            random.choice([os.kill, os.killpg])(process.pid, random.choice([9, signal.SIGTERM, signal.SIGINT]))
        self.finish(process)
        if (tables := table_bytes(out)) not in ({}, self.right):
            assert "not put all its files" in run("gate", out).stdout, sorted(tables)
        for path in out.glob("compare_result_*"):
            path.unlink()
        assert self.finish(self.start(out, "--resume"))[0] == 0 and table_bytes(out) == self.right

    def kill_a_worker(self, out, random):
        process = self.start(out)
        time.sleep(random.uniform(0, self.seconds))
        with suppress(OSError, IndexError):
            workers = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            os.kill(int(random.choice(workers)), signal.SIGKILL)
        status, said = self.finish(process)
        assert status == 0 and table_bytes(out) == self.right, said

    def share_a_folder(self, out, random):
        processes = [self.start(out, *["--resume"] * random.randrange(2)) for _ in range(3)]
        assert [self.finish(process)[0] for process in processes] == [0] * 3
        tables = [path.read_bytes() for path in out.glob("compare_result_*")]
        assert sorted(tables) == sorted([*self.right.values()] * 3)

    def fill_the_disk(self, out, random):
        out.mkdir()
        free = shutil.disk_usage(out).free
        (out / "earlier").write_bytes(earlier := bytes(max(free - random.randrange(600_000), 0)))
        status, said = self.finish(self.start(out))
        assert table_bytes(out) == (self.right if status == 0 else {}), said
        assert (status == 0 or "No space left" in said) and (out / "earlier").read_bytes() == earlier, said


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("count", type=int)
    options.add_argument("--small-disk", type=Path)
    given, faults = options.parse_args(), 0
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(Path(folder))
        blows = [(blow, Path(folder)) for blow in (trial.kill_the_run, trial.kill_a_worker, trial.share_a_folder)]
        if given.small_disk:
            blows.append((trial.fill_the_disk, given.small_disk))
        for blow, place in blows:
            for seed in range(given.count):
                try:
                    blow(place / "out", Random(seed))
                except AssertionError as error:
                    faults += 1
                    print(f"{blow.__name__}, seed {seed}: {error}")
                shutil.rmtree(place / "out", ignore_errors=True)
            print(f"{blow.__name__}: {given.count} runs", flush=True)
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
