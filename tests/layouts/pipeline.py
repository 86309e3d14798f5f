"""Pipeline parallelism by hand: all forward passes, and then all backward passes."""

import torch
import torch.distributed as dist
from torch import nn


def layers_of_stage(job, stage):
    count = job.layers // (job.pp * job.chunks)
    return range(stage * count, (stage + 1) * count)


def cut_to_stage(model, job, stage):
    decoder, kept = model.model, layers_of_stage(job, stage)
    first = kept[0] if job.renumbered else 0
    decoder.layers = nn.ModuleDict({str(number - first): decoder.layers[str(number)] for number in kept})
    if kept[0] > 0:
        decoder.embed_tokens = None
    if kept[-1] < job.layers - 1:
        decoder.norm = model.lm_head = None


class Neighbours:
    """Exchanges activations and their gradients with the stages before and after this one."""

    def __init__(self, group, dtype):
        self.before, self.after = (group.ranks[(group.rank + way) % group.size] for way in (-1, 1))
        self.dtype = self.activation_dtype = self.gradient_dtype = dtype
        self.sending = []

    def send_forward(self, x):
        self._send(x.detach().to(self.activation_dtype), self.after)

    def send_backward(self, gradient):
        self._send(gradient.to(self.gradient_dtype), self.before)

    def receive_forward(self, shape):
        return self._receive(shape, self.activation_dtype, self.before).requires_grad_()

    def receive_backward(self, shape):
        return self._receive(shape, self.gradient_dtype, self.after)

    def wait(self):
        while self.sending:
            self.sending.pop(0)[0].wait()

    def _send(self, x, rank):
        x = x.contiguous()
        self.sending.append((dist.isend(x, rank), x))

    def _receive(self, shape, dtype, rank):
        dist.recv(x := torch.empty(shape, dtype=dtype), rank)
        return x.to(self.dtype)
