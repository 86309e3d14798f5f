"""Summarising large traces, beside `json.load`. Run: python trace_speed.py FOLDER [GIGABYTES]

The CPU trace is a real step of PyTorch, repeated. The others repeat a made-up step, with as short events as a profiler
writes, which is the worst case for memory. The traces stay in the folder, and the next run uses them again.
`json.load` runs twice: as users run it, and without the garbage collector, which is its best case.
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
LOAD = "import json, sys; json.load(open(sys.argv[1]))"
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


def measured(*arguments):
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss // 1024


def main(folder, gigabytes="1"):
    steps = {
        "CPU": lambda: cpu_step(Path(folder, "step.json")),
        "GPU": lambda: gpu_trace(CALLS)["traceEvents"],
        "Ascend": lambda: ascend_trace(CALLS),
    }
    for name, step in steps.items():
        if not (path := Path(folder, f"{name}-{gigabytes}GB.json")).exists():
            write(path.with_suffix(".part"), step(), float(gigabytes) * 1e9)
            path.with_suffix(".part").rename(path)
        with path.open("rb") as file:  # so that no reader waits for the disk
            while file.read(1 << 20):
                pass
        results = {
            "json.load": measured("-c", LOAD, path),
            "without gc": measured("-c", f"import gc; gc.disable(); {LOAD}", path),
            "--jobs 1": measured("-m", "msprobe", "profile", "summary", path, "--jobs", "1"),
            "msprobe": measured("-m", "msprobe", "profile", "summary", path),
        }
        for reader, (seconds, cpu, megabytes) in results.items():
            figures = f"{seconds:5.1f} s, {cpu:5.1f} s of CPU, {megabytes:5,} MB in the largest process"
            plain, without_gc = (results[base][0] / seconds for base in ("json.load", "without gc"))
            print(f"{path.stem:<14}{reader:<12}{figures}, {plain:.1f}x, or {without_gc:.1f}x without gc", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
