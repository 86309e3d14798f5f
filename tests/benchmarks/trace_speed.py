"""Summarising traces of 0.1 and 1 GB, beside `json.load`. Run: python trace_speed.py FOLDER

The CPU trace is a real step of PyTorch, repeated. The others repeat a made-up step, with as short events as a profiler
writes, which is the worst case for memory.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

sys.path += [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "profiler")]
from profiles import ascend_trace, gpu_trace

CALLS = [([f"aten::outer{n % 7}", f"aten::inner{n % 40}"], {f"aclnnOp_Impl_Type{n % 90}": 20}) for n in range(500)]
RECORD = """
import sys, torch
model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 4)
with torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1)) as profiler:
    for _ in range(2):
        model(torch.ones(2, 4, 16)).sum().backward()
        profiler.step()
profiler.export_chrome_trace(sys.argv[1])
"""


def cpu_step(path):
    subprocess.run([sys.executable, "-c", RECORD, path], check=True, capture_output=True)
    return json.loads(path.read_text())["traceEvents"]


def shifted(event, turn):
    """The same event, `turn` steps later."""
    event, delay = dict(event), turn * 3_000_000
    if isinstance(moment := event.get("ts"), str):
        event["ts"] = f"{int(moment[:-4]) + delay}{moment[-4:]}"
    elif moment is not None:
        event["ts"] += delay
    if event["name"].startswith("ProfilerStep"):
        event["name"] = f"ProfilerStep#{turn}"
    if "id" in event:
        event["id"] += delay
    if "correlation" in event.get("args", ()):
        event["args"] = {"correlation": event["args"]["correlation"] + delay}
    return event


def write(path, step, size):
    turn = 0
    with path.open("w") as file:
        file.write('{"traceEvents": [')
        while file.tell() < size:
            file.write((",\n" if turn else "") + json.dumps([shifted(event, turn) for event in step])[1:-1])
            turn += 1
        file.write("]}")
    return turn * len(step)


def measured(*arguments):
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return f"{time.perf_counter() - start:5.1f} s {usage.ru_maxrss // 1024:5,} MB"


def main(folder):
    path = folder / "trace.json"
    steps = {"CPU": cpu_step(path), "GPU": gpu_trace(CALLS)["traceEvents"], "Ascend": ascend_trace(CALLS)}
    for name, step in steps.items():
        for size in (1e8, 1e9):
            events = write(path, step, size)
            ours = measured("-m", "msprobe", "profile", "summary", path)
            plain = measured("-c", "import gc, json, sys; gc.disable(); json.load(open(sys.argv[1]))", path)
            print(
                f"{name:<7}{size / 1e9:4.1f} GB {events:>11,} events   msprobe {ours}   json.load {plain}", flush=True
            )
    path.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
