"""What every job has in common."""

import torch
from torch.distributed.tensor import DTensor

from layouts.groups import Groups
from layouts.model import make_checkpoint


class Program:
    """One rank of a job. Of each step, only `run` is recorded, and `update` where the job says so."""

    make_checkpoint = staticmethod(make_checkpoint)
    make_groups = Groups

    def __init__(self, job):
        self.job, self.groups = job, self.make_groups(job)
        self.chunks = self.build(self.make_checkpoint(job))
        self.models = self.chunks  # as they are called, which may be through a wrapper

    def build(self, checkpoint):
        """Return this rank's parts of the model, with their shares of the weights."""
        raise NotImplementedError

    def load_data(self, step):
        raise NotImplementedError

    def run(self, data):
        raise NotImplementedError

    def results(self, outputs):
        """Return what `run` computed, as (name, places in the flattened whole of that name, values)."""
        raise NotImplementedError

    def update(self):
        pass

    def gradients(self):
        """Return the gradients as results, under the names that their weights have in the checkpoint.

        To learn which elements this rank has, `build` is given a checkpoint whose elements count up.
        """
        checkpoint = self.make_checkpoint(self.job)
        sizes = [weight.numel() for weight in checkpoint.values()]
        counted = dict(zip(checkpoint, torch.arange(sum(sizes), dtype=torch.float64).split(sizes), strict=True))
        twins = self.build({name: counted[name].view_as(weight).clone() for name, weight in checkpoint.items()})
        places, values = [], []
        for twin, chunk in zip(twins, self.chunks, strict=True):
            for name, parameter in twin.named_parameters():
                gradient = chunk.get_parameter(name).grad
                places.append(parameter.detach().flatten().long())
                values.append((gradient.full_tensor() if isinstance(gradient, DTensor) else gradient).flatten())
        places, values = torch.cat(places), torch.cat(values)
        owned = {name: (places >= whole[0]) & (places <= whole[-1]) for name, whole in counted.items()}
        return [(f"gradient of {name}", places[own], values[own]) for name, own in owned.items() if own.any()]
