"""Expert parallelism: each rank has some of the experts, numbered from 0, and tokens travel to them."""

import torch
import torch.distributed as dist
from torch import nn

from layouts.groups import AllToAll
from layouts.model import CHOSEN_EXPERTS, SparseMoeBlock


class ExpertParallelMoeBlock(SparseMoeBlock):
    def __init__(self, whole, group):
        super().__init__(len(whole.experts))
        local = len(whole.experts) // group.size
        self.gate, self.group = whole.gate, group
        self.experts = nn.ModuleList(list(whole.experts)[group.rank * local :][:local])
        self.slot_of_expert = torch.arange(len(whole.experts))  # counted over the ranks' experts, in their order

    def forward(self, hidden_states):
        tokens = hidden_states.flatten(0, 1)
        weights, chosen = self.route(tokens)
        slots = self.slot_of_expert[chosen.flatten()]
        order = slots.argsort(stable=True)
        rows = order // CHOSEN_EXPERTS

        leaving = slots.bincount(minlength=len(self.slot_of_expert))
        dist.all_to_all_single(arriving := torch.empty_like(leaving), leaving, group=self.group.handle)
        sent, received = (counts.view(self.group.size, -1).sum(1).tolist() for counts in (leaving, arriving))
        arrived = AllToAll.apply(tokens[rows], self.group, received, sent)

        local_experts = torch.arange(len(self.experts)).repeat(self.group.size).repeat_interleave(arriving)
        by_expert = local_experts.argsort(stable=True)
        shares = arrived[by_expert].split(arriving.view(self.group.size, -1).sum(0).tolist())
        computed = torch.cat([expert(share) for expert, share in zip(self.experts, shares, strict=True)])

        returned = AllToAll.apply(computed[by_expert.argsort()], self.group, sent, received)
        result = torch.zeros_like(tokens).index_add(0, rows, returned * weights.flatten()[order, None])
        return result.view_as(hidden_states)
