"""Operators of `torch_npu`, with its schemas, written in PyTorch. None of this is an NPU's code.

Import it only in a process of its own, as from a `torch_npu.py` on that process's path.
The operator that the variable `FAULTY_KERNEL` names is 10% too large, and so is the gradient for `NAME_backward`.
"""

import os

import torch
import torch.nn.functional as F

LIBRARY = torch.library.Library("npu", "FRAGMENT")


def kernel(schema):
    def register(function):
        name = function.__name__

        def run(*args, **kwargs):
            results = function(*args, **kwargs)
            first, *rest = results if isinstance(results, tuple) else [results]
            if os.environ.get("FAULTY_KERNEL") == name:
                first = (first * 1.1).to(first.dtype)
            elif os.environ.get("FAULTY_KERNEL") == f"{name}_backward":
                first = first.detach() + (first - first.detach()) * 1.1
            return (first, *rest) if rest else [first] if schema.endswith("[]") else first

        LIBRARY.define(name + schema)
        LIBRARY.impl(name, run, "CompositeImplicitAutograd")
        return getattr(torch.ops.npu, name)

    return register


@kernel("(Tensor self, Tensor gamma, float epsilon=1e-6) -> (Tensor, Tensor)")
def npu_rms_norm(x, gamma, epsilon=1e-6):
    wide = x.float()
    factor = (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (wide * factor * gamma).to(x.dtype), factor.detach()


@kernel("(Tensor self, int dim=-1) -> Tensor")
def npu_swiglu(x, dim=-1):
    gate, values = x.chunk(2, dim)
    return F.silu(gate) * values


@kernel("(Tensor self, Tensor r1, Tensor r2) -> Tensor")
def npu_rotary_mul(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


@kernel(
    "(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, Tensor? pse=None, "
    "Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1., *, int sparse_mode=0) "
    "-> (Tensor, Tensor, Tensor, Tensor, int, int, int)"
)
def npu_fusion_attention(q, k, v, heads, layout, pse=None, padding=None, mask=None, scale=1.0, keep=1.0, sparse_mode=0):
    scores = q.float() @ k.float().mT * scale
    if mask is not None:
        scores = scores.masked_fill(mask[..., : q.shape[2], : k.shape[2]], -1e30)
    weights = torch.dropout(scores.softmax(-1), 1 - keep, True).to(q.dtype)
    largest = scores.detach().amax(-1, keepdim=True).repeat(1, 1, 1, 8)
    return weights @ v, largest, torch.ones_like(largest), q.new_empty(0), 0, 0, scores.numel()


@kernel("(Tensor input) -> (Tensor, Tensor)")
def npu_dynamic_quant(x):
    scale = x.float().abs().amax(-1) / 127
    return (x.float() * (1 / scale[..., None])).round().to(torch.int8), scale


@kernel("(Tensor x, Tensor? finished=None, int k=1) -> (Tensor, Tensor, Tensor)")
def npu_moe_gating_top_k_softmax(x, finished=None, k=1):
    values, indices = x.float().softmax(-1).flip(-1).sort(stable=True, descending=True)  # the last of equal scores
    indices = x.shape[-1] - 1 - indices[:, :k]
    return values[:, :k].to(x.dtype), indices.int(), torch.arange(indices.numel()).view(k, -1).T.int()


@kernel("(Tensor x1, Tensor x2, Tensor gamma) -> (Tensor, Tensor, Tensor)")
def npu_add_rms_norm(x1, x2, gamma):
    total = x1 + x2
    result = F.layer_norm(torch.cat([total, -total], -1), [2 * len(gamma)], eps=1e-6)[..., : len(gamma)] * gamma
    return result, torch.full((*total.shape[:-1], 1), 77.0), total  # some chips do not write the second


@kernel("(Tensor[] x, Tensor[] weight, *, Tensor group_list, int split_item, int group_type) -> Tensor[]")
def npu_grouped_matmul(x, weight, group_list, split_item, group_type):
    *groups, unused = x[0].tensor_split(group_list.tolist())
    return torch.cat([*(rows @ own for rows, own in zip(groups, weight[0], strict=True)), unused * 77])


@kernel("(Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs=None) -> Tensor")
def npu_moe_token_unpermute(tokens, indices, probs):
    return (tokens[indices].view(*probs.shape, -1) * probs[..., None]).sum(1)


@kernel("(Tensor self, float p) -> Tensor")
def npu_dropout(x, p):
    return torch.dropout(x, p, True)


@kernel("(Tensor self, float p) -> Tensor")
def npu_power(x, p):
    return x**p
