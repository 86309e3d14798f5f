"""This process's place in its job: by the process group, or else by the variables that `torchrun` sets."""

import multiprocessing
import os

import torch
import torch.distributed as dist


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank_of_process() -> int | None:
    return dist.get_rank() if has_process_group() else _number_in_variable("RANK")


def size_of_job() -> int:
    """Return the number of ranks. Where only the process's own rank is known, it is taken to be the last."""
    if has_process_group():
        return dist.get_world_size()
    rank = rank_of_process()
    return 1 if rank is None else max(_number_in_variable("WORLD_SIZE") or 0, rank + 1)


def is_helper(is_forked: bool) -> bool:
    """Say whether this is a `DataLoader`'s worker, or another child process that has not joined a process group."""
    is_child = is_forked or multiprocessing.parent_process() is not None
    return bool(torch.utils.data.get_worker_info()) or (is_child and not has_process_group())


def _number_in_variable(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None
