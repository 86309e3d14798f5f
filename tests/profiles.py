"""Small profiles whose answers can be worked out by hand, and reading back what `msprobe profile` made of them."""

import json
import tempfile
from pathlib import Path

from command import run

EPOCH = 1_700_000_000_000_000
HEADER = "Step Id,Name,Type,Accelerator Core,Start Time(us),Duration(us),Input Shapes"


def kernel_details(rows):
    """Each row is step, name, type, core, start and duration."""
    lines = (
        f'{step},{name},{kind},{core},"{EPOCH + start}.125\t",{length},"""4,8;8"""'
        for step, name, kind, core, start, length in rows
    )
    return "\r\n".join([HEADER, *lines]) + "\r\n"


def task_table(rows):
    """Each row is step, name, stream, start and duration. A name that begins with `hcom` is a collective."""
    lines = (
        f"{step},{name},{stream},{'HCCL' if name.startswith('hcom') else 'AI_CORE'},{EPOCH + start}.125,{length}"
        for step, name, stream, start, length in rows
    )
    return "\n".join(["Step Id,Name,Stream ID,Accelerator Core,Start Time(us),Duration(us)", *lines]) + "\n"


def span(name, category, start, length, process=1, thread=1, **arguments):
    event = {"ph": "X", "name": name, "pid": process, "tid": thread, "ts": start, "dur": length, "args": arguments}
    return event | ({"cat": category} if category else {})


def nested(names, start, length):
    return [span(name, "cpu_op", start + depth, length - 2 * depth) for depth, name in enumerate(names)]


def gpu_trace(calls, steps=1, rank=0):
    """Each call is the host's nested operators, and the durations of their kernels by name."""
    events, clock = [], 0
    for step in range(steps):
        events.append(span(f"ProfilerStep#{step}", "user_annotation", clock, 100 * len(calls)))
        events.append(span(f"ProfilerStep#{step}", "gpu_user_annotation", clock, 100 * len(calls), 0, 7))
        for operators, kernels in calls:
            events += nested(operators, clock + 1, 90)
            for offset, (name, length) in enumerate(kernels.items(), 20):
                events.append(span("cudaLaunchKernel", "cuda_runtime", clock + offset, 1, correlation=len(events)))
                events.append(
                    span(name, "kernel", 10_000 + 50 * (clock + offset), length, 0, 7, correlation=len(events) - 1)
                )
            clock += 100
    return {"schemaVersion": 1, "distributedInfo": {"backend": "nccl", "rank": rank}, "traceEvents": events}


def ascend_trace(calls):
    events, clock = [span("ProfilerStep#1", "cpu_op", 0, 100 * len(calls))], 0
    for operators, kernels in calls:
        events += nested([*operators, "aclnnCall"], clock + 1, 90)
        for offset, (name, length) in enumerate(kernels.items(), 20):
            start, flow = (
                10_000 + 50 * (clock + offset),
                {"cat": "async_npu", "id": 2**60 + clock + offset, "name": "to"},
            )
            events += [span(name, None, start, length, 800, 3), span("Computing", None, start, length, 900)]
            events += [flow | {"ph": "s", "pid": 1, "tid": 1, "ts": clock + offset}]
            events += [flow | {"ph": "f", "pid": 800, "tid": 3, "ts": start}]
        clock += 100
    processes = {1: "Python", 800: "Ascend Hardware", 900: "Overlap Analysis", 700: "HCCL"}
    metadata = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}} for pid, name in processes.items()
    ]
    return [event | {"ts": f"{EPOCH + event['ts']}.001"} for event in events] + metadata


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str | bytes) else json.dumps(content)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def profile(*words):
    """The run, and its JSON file."""
    with tempfile.TemporaryDirectory() as folder:
        ran = run("profile", *words, "-o", folder)
        return ran, next((json.loads(path.read_text()) for path in Path(folder).glob("*.json")), None)


def totals(result, by="type"):
    return {row[by]: (row["count"], row["total_us"]) for row in result[f"by_{by}"]}
