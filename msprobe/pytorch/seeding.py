"""`seed_all`: making two runs draw the same numbers. Unlike the recorder, it is there to change the run."""

import functools
import os
import random

import numpy as np
import torch

from msprobe.capture.replacements import Replacements, preceded_by
from msprobe.core.errors import UserError
from msprobe.pytorch.dropout_removal import DROPOUTS, DropoutRemoval
from msprobe.pytorch.optional_modules import import_if_installed

_TORCH_DRAWS = "bernoulli multinomial normal poisson rand rand_like randint randint_like randn randn_like randperm"
_TENSOR_DRAWS = "bernoulli bernoulli_ cauchy_ exponential_ geometric_ log_normal_ multinomial normal_ random_ uniform_"
_NOT_DRAWS = ("seed", "getstate", "setstate", "get_state", "set_state")
_NPU_VARIABLES = {"LCCL_DETERMINISTIC": "1", "CLOSE_MATMUL_K_SHIFT": "1", "ATB_LLM_LCOC_ENABLE": "0"}
_replaced, _dropout_removal = Replacements(), DropoutRemoval()


def fix_randomness(seed: int, mode: bool, rm_dropout: bool, is_enhanced: bool) -> None:
    if type(seed) is not int or not 0 <= seed < 2**32:
        raise UserError(f"seed_all: seed is {seed!r}", remedy="give a whole number from 0 to 4294967295")
    for name, flag in (("mode", mode), ("rm_dropout", rm_dropout), ("is_enhanced", is_enhanced)):
        if type(flag) is not bool:
            raise UserError(f"seed_all: {name} is {flag!r}", remedy="give True or False")

    os.environ["PYTHONHASHSEED"] = str(seed)  # for child processes
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    import_if_installed("torch_npu")  # `import torch` does that only from torch_npu 2.5.1
    if hasattr(torch, "npu"):
        os.environ.update(_NPU_VARIABLES, HCCL_DETERMINISTIC="True")
    torch.use_deterministic_algorithms(mode)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)

    _dropout_removal.turn_off()  # first, because its wrappers lie around the others
    _replaced.restore_all()
    if is_enhanced:
        for owner, names, reseed in (
            (torch, _TORCH_DRAWS.split(), torch.manual_seed),
            (torch.Tensor, _TENSOR_DRAWS.split(), torch.manual_seed),
            (torch.nn.functional, DROPOUTS, torch.manual_seed),
            (random, drawing_functions(random, random.Random), random.seed),
            (np.random, drawing_functions(np.random, np.random.RandomState), np.random.seed),
        ):
            for name in names:
                _replaced.wrap(owner, name, functools.partial(preceded_by, functools.partial(reseed, seed)))
    if rm_dropout:
        _dropout_removal.turn_on()


def drawing_functions(module: object, generator: type) -> list[str]:
    """Return the names of a module's functions that draw from its global random generator."""
    methods = [name for name, value in vars(module).items() if isinstance(getattr(value, "__self__", None), generator)]
    return [name for name in methods if name not in _NOT_DRAWS]
