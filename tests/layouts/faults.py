"""Plants one fault in a job that is ready to run. Each function has the name by which a `Job` asks for it."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook, fp16_compress_hook
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from layouts.batches import LENGTH
from layouts.context_parallel import split_context
from layouts.groups import Gather
from layouts.inference import NEW_TOKENS, Cache
from layouts.model import causal_mask, make_checkpoint

FAULTS = {"narrow_reduction": lambda _: None}  # `Training.wrap` plants this one, as an argument of `fully_shard`


def fault(plant):
    FAULTS[plant.__name__] = plant
    return plant


def find(program, path):
    return program.chunks[0].get_submodule(path)


def overwrite(parameter, values):
    with torch.no_grad():
        (parameter.to_local() if isinstance(parameter, DTensor) else parameter).copy_(values)


def change_data(program, change):
    load = program.load_data
    program.load_data = lambda step: change(load(step))


def columns(batch):
    rows, length = batch["input_ids"].shape
    return torch.arange(length).repeat(rows, 1)


def skip_sums(program, part_of_name):
    usual = program.groups_to_sum_over
    program.groups_to_sum_over = lambda name: [] if part_of_name in name else usual(name)


# Tensor and sequence parallelism


@fault
def output_not_reduced(program):
    find(program, "model.layers.1.self_attn.o_proj").leave = lambda x: x


@fault
def output_reduced_twice(program):
    layer = find(program, "model.layers.0.mlp.down_proj")
    leave = layer.leave
    layer.leave = lambda x: leave(leave(x))


@fault
def output_reduced_in_bfloat16(program):
    layer = find(program, "model.layers.1.mlp.down_proj")
    leave = layer.leave
    layer.leave = lambda x: leave(x.bfloat16()).float()


@fault
def input_gradient_not_reduced(program):
    find(program, "model.layers.0.mlp.gate_proj").enter = lambda x: x


@fault
def last_rank_loads_first_shard(program):
    if program.groups.tp.rank == program.job.tp - 1:
        whole = make_checkpoint(program.job)["model.layers.1.self_attn.v_proj.weight"]
        overwrite(find(program, "model.layers.1.self_attn.v_proj").weight, whole.chunk(program.job.tp)[0])


@fault
def shards_in_reverse(program):
    shards = make_checkpoint(program.job)["model.layers.0.mlp.up_proj.weight"].chunk(program.job.tp)
    overwrite(find(program, "model.layers.0.mlp.up_proj").weight, shards[-1 - program.groups.tp.rank])


@fault
def norm_drifts_on_rank_2(program):
    if dist.get_rank() == 2:
        weight = find(program, "model.layers.1.post_attention_layernorm").weight
        overwrite(weight, weight + 0.01 * torch.randn_like(weight))


@fault
def norm_gradient_not_reduced(program):
    skip_sums(program, "layers.1.input_layernorm")


class LastTermsLost(TorchDispatchMode):
    """Matrix products miss the last 4 terms of their sums. This lies below the calls that a recorder sees."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.mm.default:
            args = args[0][:, :-4], args[1][:-4]
        return func(*args, **(kwargs or {}))


@fault
def kernel_on_rank_1(program):
    layer = find(program, "model.layers.1.mlp.gate_proj")
    forward = layer.forward

    def forward_on_faulty_device(x):
        with LastTermsLost():
            return forward(x)

    if dist.get_rank() == 1:
        layer.forward = forward_on_faulty_device


# Context parallelism


@fault
def positions_count_from_0(program):
    change_data(program, lambda batches: [batch | {"position_ids": columns(batch)} for batch in batches])


@fault
def mask_ignores_zigzag(program):
    split_context(program.chunks[0], program.groups.cp, zigzag=False)


@fault
def key_gradient_not_reduced(program):
    find(program, "model.layers.1.self_attn").gather_context = lambda x: Gather.apply(x, program.groups.cp, 2, False)


# Pipelines


@fault
def activations_sent_in_bfloat16(program):
    program.neighbours.activation_dtype = torch.bfloat16


@fault
def gradients_sent_in_bfloat16(program):
    program.neighbours.gradient_dtype = torch.bfloat16


@fault
def stage_loads_by_local_number(program):
    if program.groups.pp.rank == 1:
        checkpoint = make_checkpoint(program.job)
        for name, parameter in find(program, "model.layers").named_parameters("model.layers"):
            overwrite(parameter, checkpoint[name])


# Experts


@fault
def rank_1_sends_to_wrong_experts(program):
    if dist.get_rank() == 1:
        block = find(program, "model.layers.1.mlp")
        block.slot_of_expert = block.slot_of_expert.roll(1)


@fault
def experts_load_by_local_number(program):
    checkpoint = make_checkpoint(program.job)
    for name, parameter in find(program, "model.layers.1.mlp.experts").named_parameters("model.layers.1.mlp.experts"):
        overwrite(parameter, checkpoint[name])


@fault
def expert_gradients_summed_with_others(program):
    program.groups.expert_replicas = program.groups.replicas


# Data parallelism and micro-batches


@fault
def gradients_summed(program):
    def sum_bucket(group, bucket):
        bucket.buffer().mul_(group.size())
        return allreduce_hook(group, bucket)

    program.models[0].register_comm_hook(program.groups.replicas.handle, sum_bucket)


@fault
def gradients_sent_in_float16(program):
    program.models[0].register_comm_hook(program.groups.replicas.handle, fp16_compress_hook)


@fault
def gradients_never_synchronised(program):
    program.models[0].require_backward_grad_sync = False


@fault
def one_gradient_not_reduced(program):
    skip_sums(program, "layers.0.self_attn.o_proj")


@fault
def mean_of_means(program):
    def mean_loss(logits, labels):
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten()) / program.job.micro_batches

    program.loss = mean_loss


@fault
def last_micro_batch_dropped(program):
    change_data(program, lambda batches: batches[:-1])


@fault
def rank_3_skips_the_update(program):
    if dist.get_rank() == 3:
        program.optimizer.param_groups[0]["lr"] = 0.0


# Padding, packing and caches


@fault
def packed_sequences_see_each_other(program):
    find(program, "model").make_mask = lambda positions, *others: causal_mask(torch.ones_like(positions), *others)


@fault
def positions_restart_at_fixed_length(program):
    """As if the packed sequences were still padded. The mask stays right."""
    true_positions = []
    find(program, "model").make_mask = lambda _, *others: causal_mask(true_positions.pop(0), *others)

    def change(batches):
        true_positions.extend(batch["position_ids"] for batch in batches)
        return [batch | {"position_ids": columns(batch) % LENGTH} for batch in batches]

    change_data(program, change)


@fault
def padding_not_masked(program):
    find(program, "model").make_mask = lambda positions, mask, n: causal_mask(positions, torch.ones_like(mask), n)


@fault
def new_positions_count_padding(program):
    def change(batch):
        batch["position_ids"][:, -NEW_TOKENS:] = columns(batch)[:, -NEW_TOKENS:]
        return batch

    change_data(program, change)


@fault
def cache_swaps_rows(program):
    class SwappingCache(Cache):
        def update(self, k, v, layer):
            if layer == 1 and layer in self.layers:
                self.layers[layer] = tuple(x.roll(1, 0) for x in self.layers[layer])
            return super().update(k, v, layer)

    program.new_cache = SwappingCache


# Other implementations


@fault
def gate_and_up_swapped(program):
    weight = find(program, "model.layers.1.mlp.gate_up_proj").weight
    overwrite(weight, weight.roll(len(weight) // 2, 0))


@fault
def stale_weight(program):
    """The last update of one weight did not reach the server."""
    weight = find(program, "model.layers.0.self_attn.o_proj").weight
    overwrite(weight, weight + 1e-3 * torch.randn_like(weight).sign())


@fault
def other_rotary_base(program):
    find(program, "model.layers.0.self_attn.rotary_emb").fill_cache(500000.0)


@fault
def cache_in_bfloat16(program):
    attention = find(program, "model.layers.1.self_attn.attn")
    attention.kv_cache = attention.kv_cache.bfloat16()


@fault
def qkv_not_interleaved(program):
    checkpoint = make_checkpoint(program.job)
    whole = torch.cat([checkpoint[f"model.layers.1.self_attn.{part}_proj.weight"] for part in "qkv"])
    overwrite(find(program, "decoder.layers.1.self_attention.linear_qkv").weight, program.groups.tp.own_part(whole, 0))


@fault
def fc1_split_without_stride(program):
    checkpoint = make_checkpoint(program.job)
    whole = torch.cat([checkpoint[f"model.layers.0.mlp.{part}_proj.weight"] for part in ("gate", "up")])
    overwrite(find(program, "decoder.layers.0.mlp.linear_fc1").weight, program.groups.tp.own_part(whole, 0))
