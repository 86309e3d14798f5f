"""A script for `torchrun`, with accumulation and DataLoader workers, which knows nothing of msprobe."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", f"file://{os.getcwd()}/store{os.getppid()}", rank=rank, world_size=world_size)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 4))
data = TensorDataset(torch.randn(48, 8), torch.randint(4, (48,)))
if "fsdp" in sys.argv:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    for part in (model[0], model):
        fully_shard(part, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
else:
    model = nn.parallel.DistributedDataParallel(model)
if "faulty" in sys.argv and dist.get_rank() == 1:
    from faulty_kernels import Faulty

    Faulty("gelu").__enter__()

optimizer, criterion, losses = torch.optim.AdamW(model.parameters(), 1e-2), nn.CrossEntropyLoss(), []
for index, (x, y) in enumerate(DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=1)):
    loss = criterion(model(x), y)
    loss.backward()
    losses.append(loss.item().hex())
    if index % 2:
        optimizer.step()
        optimizer.zero_grad()
sys.stdout.write(f"RESULT {dist.get_rank()} {losses}\n")
dist.barrier()
dist.destroy_process_group()
