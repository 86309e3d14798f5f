"""Kill a training under `msprobe record` at random moments, and fill the disk under it, for each task.

    python tests/hard_use/inject_recording.py COUNT [--small-disk FOLDER]

A full disk must not stop or change the training. What a broken run has left must never pass against a whole one, and
must give no finding either. FOLDER is an empty file system of about 1 MB; without it, the size of each file is limited.
"""

import argparse
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[1]))
from command import MSPROBE

import msprobe

SCRIPT = """
import sys, torch
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(48, 48), torch.nn.Tanh()) for _ in range(6)))
optimizer = torch.optim.AdamW(model.parameters())
print("begun", flush=True)
for step in range(int(sys.argv[1])):
    optimizer.zero_grad()
    (loss := model(torch.randn(16, 48)).square().mean()).backward()
    optimizer.step()
print("loss", loss.item())
"""
TASKS = {"monitor": ([], 600), "statistics": (["--step", "all"], 30), "tensor": (["--step", "all"], 10)}


class Trial:
    def __init__(self, folder, task):
        self.folder, self.task = folder, task
        (folder / "train.py").write_text(SCRIPT)
        process, begun = self.start(folder / "whole"), time.monotonic()
        self.loss, self.seconds = self.finish(process), time.monotonic() - begun

    def start(self, out, limit=resource.RLIM_INFINITY):
        options, steps = TASKS[self.task]
        record = [*MSPROBE, "record", "--task", self.task, *options, "-o", out]
        process = subprocess.Popen(
            [*record, "--", sys.executable, "-B", self.folder / "train.py", str(steps)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        )
        next(line for line in process.stdout if line == "begun\n")
        return process

    def finish(self, process):
        said = process.stdout.read()
        process.wait(120)
        assert "this is a bug" not in said, said
        return [line for line in said.splitlines() if line.startswith("loss")]

    def kill(self, out, random):
        process = self.start(out)
        time.sleep(random.uniform(0, self.seconds * 0.3))
        os.killpg(process.pid, random.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
        return self.judge(out, may_be_whole=bool(self.finish(process)))

    def fill_the_disk(self, out, random, is_small):
        limit = resource.RLIM_INFINITY if is_small else random.randrange(2_000, 20_000)
        assert self.finish(self.start(out, limit)) == self.loss
        return self.judge(out)

    def judge(self, out, may_be_whole=False):
        try:
            result = msprobe.compare(out, self.folder / "whole")
        except msprobe.UserError:
            return "refused"
        assert not result.findings and (may_be_whole or result.verdict != "pass"), result
        return "incomplete" if result.incomplete else str(result.verdict)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("count", type=int)
    parser.add_argument("--small-disk", type=Path, metavar="FOLDER")
    options, random = parser.parse_args(), Random(0)
    for task in TASKS:
        with tempfile.TemporaryDirectory() as scratch:
            trial = Trial(Path(scratch), task)
            for number in range(options.count):
                killed = trial.kill(Path(scratch, f"killed{number}"), random)
                out = (options.small_disk or Path(scratch)) / f"full{number}"
                full = trial.fill_the_disk(out, random, bool(options.small_disk))
                shutil.rmtree(out, ignore_errors=True)
                print(f"{task}: killed, {killed}; disk full, {full}", flush=True)


if __name__ == "__main__":
    main()
