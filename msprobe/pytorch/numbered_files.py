"""`acl_save`: one tensor into a numbered `.pt` file. PyTorch is imported at the first call."""

import logging
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msprobe.core.errors import UserError
from msprobe.core.files.output import writing_into
from msprobe.core.files.reading import PathLike, user_path

if TYPE_CHECKING:
    import torch

log = logging.getLogger("msprobe")

_next_numbers: Counter[Path] = Counter()


def acl_save(x: "torch.Tensor", path: PathLike) -> "torch.Tensor":
    """Save a tensor and return it. The path `dump/act.pt` gives `dump/act_0.pt`, then `dump/act_1.pt` and so on.

    It waits for the tensor's values, and raises `UserError` while a graph is captured.
    """
    import torch

    from msprobe.pytorch.host_copies import copy_to_host

    if not isinstance(x, torch.Tensor):
        raise UserError(f"acl_save was given a {type(x).__name__}", remedy="give a tensor, and then a path")
    base, host = Path(os.path.abspath(user_path(path))), copy_to_host(x)
    with writing_into(base.parent), torch._C.DisableTorchFunction():
        while True:
            target = base.with_name(f"{base.stem}_{_next_numbers[base]}.pt")
            _next_numbers[base] += 1
            with suppress(FileExistsError), target.open("xb") as file:
                torch.save(host, file)
                return x
            if _next_numbers[base] == 1:
                log.warning("%s is from an earlier run, and is kept. This run's files take the next numbers", target)
