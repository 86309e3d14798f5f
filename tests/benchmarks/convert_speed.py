"""Converting 1 GB of packed float16 tensors, against `cp`. Run: python convert_speed.py FOLDER"""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))
from ascend_builder import Stored, dump_name, placement, write_dump

# By name: the number of files, and the logical shape in each. The channels leave some padding to cut.
WORKLOADS = {
    "FRACTAL_NZ, 32 files": (32, {"FRACTAL_NZ": (4090, 4090)}),
    "NC1HWC0, 32 files": (32, {"NC1HWC0": (32, 120, 64, 64)}),
    "both, 512 files": (512, {"FRACTAL_NZ": (1020, 1020), "NC1HWC0": (2, 120, 64, 64)}),
    "FRACTAL_NZ, one file": (1, {"FRACTAL_NZ": (32760, 16380)}),
    "NC1HWC0, one file": (1, {"NC1HWC0": (64, 120, 256, 256)}),
}
ROUNDS = 7  # the fastest counts, since the page cache makes both commands slow at random


def seconds(command, output):
    shutil.rmtree(output, ignore_errors=True)
    subprocess.run(["sync"], check=True)
    start = time.perf_counter()
    subprocess.run([*command, output], check=True, capture_output=True)
    return time.perf_counter() - start


def main(home):
    source, output = home / "dumps", home / "out"
    for name, (count, shapes) in WORKLOADS.items():
        shutil.rmtree(source, ignore_errors=True)
        tensors = []
        for layout, shape in shapes.items():
            bits = np.random.default_rng(0).integers(0, 1 << 14, placement(layout, shape, 16)[0], np.uint16)
            tensors.append(Stored(bits.view(np.float16), layout, shape))
        for turn in range(count):
            write_dump(source / dump_name("Op", f"op{turn}", turn), [tensors[turn % len(tensors)]])
        del tensors, bits
        copy = ["cp", "-r", "--reflink=never", source]
        convert = [sys.executable, "-m", "msprobe", "convert", "-d", source, "-f", "NCHW", "-out"]
        rounds = [(seconds(copy, output), seconds(convert, output)) for _ in range(ROUNDS)]
        copying, converting = map(min, zip(*rounds, strict=True))
        print(f"{name:<22} cp {copying:.2f} s   convert {converting:.2f} s   {converting / copying:.1f}x", flush=True)
    shutil.rmtree(source)
    shutil.rmtree(output)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
