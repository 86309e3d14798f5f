"""Reading back what the recorder wrote."""

import json
import math
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch


class Recording:
    def __init__(self, root, step=0, rank="*", result=None):
        (self.folder,) = root.glob(f"step{step}/{rank}")
        self.root, self.result = root, result
        self.header = self.read("debug.json" if (self.folder / "debug.json").exists() else "dump.json")
        self.data = self.header["data"]
        self.names = list(self.data)

    def read(self, name):
        return json.loads((self.folder / name).read_text())

    def tensor(self, row):
        return torch.load(self.folder / "dump_tensor_data" / f"{row}.pt")

    def row_sums(self, leaf):
        """The numbers that a leaf points at, read as the page on the dump format says."""
        (offset, kept), shape, dtype = leaf["row_sums"], leaf["shape"], leaf["dtype"]
        shape = shape if kept == len(shape) else [*shape[:kept], 4]
        stored = "<f8" if dtype == "torch.float64" or "int" in dtype else "<f4"
        return np.fromfile(self.folder / "row_sums.bin", stored, math.prod(shape), offset=offset).reshape(shape)


def run_script(folder, text, *arguments, wait=True):
    """In a process of its own, in `folder`, with this folder's modules at hand."""
    script = folder / "script.py"
    script.write_text(f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n{textwrap.dedent(text)}")
    command = [sys.executable, script, *map(str, arguments)]
    if wait:
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=240)
    return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def since(version):
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs PyTorch {version}")
