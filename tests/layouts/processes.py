"""Runs a function on the ranks of a new gloo process group."""

import multiprocessing
import multiprocessing.connection
import os
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist


def run_on_ranks(count, function, *arguments):
    """Call `function(rank, *arguments)` in `count` forks of this process, which spares each of them the imports.

    This process must not have used PyTorch's threads, which do not survive a fork.
    """
    with tempfile.TemporaryDirectory() as scratch:
        store = f"file://{scratch}/store" if count > 1 else None
        fork = multiprocessing.get_context("fork").Process
        processes = [fork(target=_run_rank, args=(rank, count, store, function, arguments)) for rank in range(count)]
        running = {}
        try:
            for process in processes:
                process.start()
                running[process.sentinel] = process
            while running:
                process = running.pop(multiprocessing.connection.wait(running)[0])
                process.join()
                if process.exitcode:
                    raise RuntimeError(f"rank {processes.index(process)} of {arguments} exited with {process.exitcode}")
        finally:
            for process in running.values():
                process.kill()
                process.join()


def _run_rank(rank, count, store, function, arguments):
    torch.set_num_threads(1)
    if store:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store, rank=rank, world_size=count, timeout=timedelta(minutes=5))
    function(rank, *arguments)
    if store:
        dist.barrier()
        dist.destroy_process_group()
