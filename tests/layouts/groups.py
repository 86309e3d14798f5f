"""The process groups of a job, and collectives that autograd can differentiate."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


class Group:
    """The ranks that share one kind of work. A group of one rank communicates nothing."""

    def __init__(self, handle=None):
        self.handle = handle
        self.ranks = dist.get_process_group_ranks(handle) if handle else [0]
        self.size, self.rank = len(self.ranks), dist.get_rank(handle) if handle else 0

    def own_part(self, x, axis):
        return x.chunk(self.size, axis)[self.rank].contiguous()

    def all_reduce(self, x):
        if self.handle:
            x = x.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(x, group=self.handle)
        return x

    def all_gather(self, x, axis):
        if not self.handle:
            return x
        parts = [torch.empty(x.shape, dtype=x.dtype) for _ in self.ranks]
        dist.all_gather(parts, x.contiguous(), group=self.handle)
        return torch.cat(parts, axis)

    def reduce_scatter(self, x, axis):
        parts = [part.contiguous() for part in x.chunk(self.size, axis)]
        dist.reduce_scatter(result := torch.empty_like(parts[0]), parts, group=self.handle)
        return result


def new_groups(ranks):
    """Make a group of each row of `ranks`, and return the one that this rank is in."""
    if ranks.shape[1] == 1:
        return Group()
    return Group(dist.new_subgroups_by_enumeration(ranks.tolist())[0])


class Groups:
    """Jobs that use PyTorch's own parallelism have a device mesh. The others make groups that have no names."""

    def __init__(self, job):
        sizes = {"pp": job.pp, "dp": job.dp, "cp": job.cp, "tp": job.tp}
        grid = torch.arange(job.ranks).view(*sizes.values())
        if job.dtensor or job.wrapper == "fsdp" or job.program == "pipelining":
            used = {name: size for name, size in sizes.items() if size > 1}
            self.mesh = init_device_mesh("cpu", tuple(used.values()), mesh_dim_names=tuple(used))
            groups = [Group(self.mesh.get_group(name) if name in used else None) for name in sizes]
        else:
            groups = [new_groups(grid.movedim(axis, -1).flatten(0, -2)) for axis in range(grid.ndim)]
        self.pp, self.dp, self.cp, self.tp = groups
        if job.dp > 1 and job.cp > 1:
            self.replicas = new_groups(grid.permute(0, 3, 1, 2).reshape(-1, job.dp * job.cp))
        else:
            self.replicas = self.cp if job.cp > 1 else self.dp
        if job.ep > 1:
            self.ep, self.expert_replicas = new_groups(grid.view(-1, job.ep)), new_groups(grid.view(-1, job.ep).T)


class CopyToRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x

    @staticmethod
    def backward(ctx, gradient):
        return ctx.group.all_reduce(gradient), None


class ReduceFromRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        return group.all_reduce(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class Gather(torch.autograd.Function):
    """`sums_gradient` is for a result of which each rank makes another use."""

    @staticmethod
    def forward(ctx, x, group, axis, sums_gradient):
        ctx.split, ctx.axis = group.reduce_scatter if sums_gradient else group.own_part, axis
        return group.all_gather(x, axis)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.split(gradient, ctx.axis), None, None, None


class ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group, axis):
        ctx.group, ctx.axis = group, axis
        return group.reduce_scatter(x, axis)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.group.all_gather(gradient, ctx.axis), None, None


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group, received, sent):
        ctx.way_back = group, sent, received
        result = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), received, sent, group=group.handle)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return AllToAll.apply(gradient, *ctx.way_back), None, None, None
