"""Count the bytes that `msprobe compare` and its workers read, beside the bytes that the two dumps take on disk.

    python tests/benchmarks/bytes_read.py FOLDER

The dumps hold the tensors of a pretrained model that generates 16 tokens. Each weight is stored once, and has a hard
link for each use. The bench runs in float32. One target does too, with weights that are off by a rounding. The other
runs in bfloat16, so that many of its calls are computed again. Dumps that are already in FOLDER are used again.
It needs Linux, which does the counting.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

MOST_TIMES = 1.2
TOKENS = 16
DTYPES = {"bench": "float32", "float32": "float32", "bfloat16": "bfloat16"}


def record(checkpoint, dtype, folder):
    import torch
    import transformers

    from msprobe.pytorch import PrecisionDebugger

    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=getattr(torch, dtype)).eval()
    if folder.name == "float32":
        for weight in model.parameters():
            weight.data *= 1 + 1e-7 * torch.randn_like(weight)
    prompt = transformers.AutoTokenizer.from_pretrained(checkpoint)("One, two, three, four, five,", return_tensors="pt")
    with PrecisionDebugger(task="tensor", dump_path=str(folder), level="mix").start(model):
        model.generate(**prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)


def bytes_read():
    """By this process and by all descendants that have ended, from the disk or from the page cache."""
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["rchar"])


def measure(target, bench):
    """Print the figures of one comparison, and return how many times it read the bytes on disk."""
    files = [file.stat() for side in (target, bench) for file in side.rglob("*") if file.is_file()]
    named = sum(file.st_size for file in files)
    on_disk = sum({file.st_ino: file.st_size for file in files}.values())
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "msprobe", "compare", target, bench, "-o", out, "--fail-on", "never"]
        before, start = bytes_read(), time.perf_counter()
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        read, seconds = bytes_read() - before, time.perf_counter() - start
    print(
        f"{target.name:<9} {named / 1e6:6,.0f} MB by name, {on_disk / 1e6:5,.0f} MB on disk, "
        f"{read / 1e6:6,.0f} MB read: {read / on_disk:.2f} times, in {seconds:.1f} s"
    )
    return read / on_disk


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="its name on Hugging Face")
    arguments = parser.parse_args()
    for name, dtype in DTYPES.items():
        if not (arguments.folder / name).exists():
            with ProcessPoolExecutor(1) as process:  # a process has only one debugger
                process.submit(record, arguments.model, dtype, arguments.folder / name).result()
    ratios = [measure(arguments.folder / name, arguments.folder / "bench") for name in DTYPES if name != "bench"]
    sys.exit(max(ratios) > MOST_TIMES)


if __name__ == "__main__":
    main()
