"""Kernels that are wrong on purpose, put under PyTorch's own as a device's would be."""

from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def zero_tail(result):
    result[..., -1] = 0


class Faulty(TorchDispatchMode):
    """Corrupts the result of one aten operator, except in float64."""

    def __init__(self, operator, corrupt=zero_tail):
        super().__init__()
        self.operator, self.corrupt = operator, corrupt

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) else result
        if func.__name__.split(".")[0] == self.operator and first.dtype is not torch.float64:
            self.corrupt(first)
        return result


def planted_in_every_process(folder, statement):
    """A value for PYTHONPATH under which each new Python process runs `statement`, with this module's names."""
    folder.mkdir()
    (folder / "faulty_kernels.py").write_text(Path(__file__).read_text())
    (folder / "sitecustomize.py").write_text(f"from faulty_kernels import *\n{statement}\n")
    return str(folder)
