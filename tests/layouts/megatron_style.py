"""The same model with Megatron's names and conventions: activations are (sequence, batch, hidden)."""

import torch
import torch.nn.functional as F
from torch import nn

from layouts import tensor_parallel
from layouts.model import HEAD, HEADS, KEY_HEADS, attend, rms_norm, rotary_angles, rotate
from layouts.pipeline import layers_of_stage
from layouts.tensor_parallel import Region, VocabParallelEmbedding
from layouts.training import Training

QUERIES = HEADS // KEY_HEADS  # for each key head


def mark_as_split(parameter, axis, stride=1):
    if parameter is not None:
        parameter.tensor_model_parallel, parameter.partition_dim, parameter.partition_stride = True, axis, stride


def interleave_qkv(q, k, v):
    """For each key head: its queries, its key, its value."""
    return torch.cat([x.unflatten(0, (KEY_HEADS, -1)) for x in (q, k, v)], 1).flatten(0, 1)


def interleave_by_rank(gate, up, ranks):
    return torch.cat([x.unflatten(0, (ranks, -1)) for x in (gate, up)], 1).flatten(0, 1)


class RMSNorm(nn.Module):
    def __init__(self, weight, region):
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.weight.sequence_parallel = region.sequence_axis is not None

    def forward(self, x):
        return rms_norm(x, self.weight)


class ColumnParallelLinear(tensor_parallel.ColumnParallelLinear):
    def __init__(self, region, weight, bias=None, gather_output=False, stride=1):
        super().__init__(region, weight, bias, gather_output)
        mark_as_split(self.weight, 0, stride)
        mark_as_split(self.bias, 0, stride)

    def forward(self, input_):
        return super().forward(input_), None


class RowParallelLinear(tensor_parallel.RowParallelLinear):
    def __init__(self, region, weight):
        super().__init__(region, weight)
        mark_as_split(self.weight, 1)

    def forward(self, input_):
        return super().forward(input_), None


class LanguageModelEmbedding(nn.Module):
    def __init__(self, region, weight):
        super().__init__()
        self.word_embeddings, self.region = VocabParallelEmbedding(region, weight), region
        mark_as_split(self.word_embeddings.weight, 0)
        if region.sequence_axis is not None:
            self.word_embeddings.leave = lambda x: region.leave(x.transpose(0, 1))

    def forward(self, input_ids, position_ids):
        x = self.word_embeddings(input_ids)
        return x.transpose(0, 1).contiguous() if self.region.sequence_axis is None else x


class RotaryEmbedding(nn.Module):
    def forward(self, max_seq_len):
        return rotary_angles(torch.arange(max_seq_len))[:, None, None]


class DotProductAttention(nn.Module):
    def forward(self, query, key, value, attention_mask):
        context = attend(*(x.permute(1, 2, 0, 3) for x in (query, key, value)), ~attention_mask)
        return context.permute(2, 0, 1, 3).flatten(2)


class SelfAttention(nn.Module):
    def __init__(self, weights, region):
        super().__init__()
        self.core_attention = DotProductAttention()
        self.linear_proj = RowParallelLinear(region, weights["self_attn.o_proj.weight"])
        parts = ([weights[f"self_attn.{part}_proj.{kind}"] for part in "qkv"] for kind in ("weight", "bias"))
        self.linear_qkv = ColumnParallelLinear(region, *(interleave_qkv(*qkv) for qkv in parts))

    def forward(self, hidden_states, attention_mask, rotary_pos_emb):
        mixed, _ = self.linear_qkv(hidden_states)
        query, key, value = mixed.unflatten(-1, (-1, QUERIES + 2, HEAD)).split([QUERIES, 1, 1], 3)
        cos, sin = rotary_pos_emb.cos().to(mixed.dtype), rotary_pos_emb.sin().to(mixed.dtype)
        query, key = rotate(query.flatten(2, 3), cos, sin), rotate(key.flatten(2, 3), cos, sin)
        return self.linear_proj(self.core_attention(query, key, value.flatten(2, 3), attention_mask))


class MLP(nn.Module):
    def __init__(self, weights, region):
        super().__init__()
        fused = interleave_by_rank(weights["mlp.gate_proj.weight"], weights["mlp.up_proj.weight"], region.group.size)
        self.linear_fc1 = ColumnParallelLinear(region, fused, stride=2)
        self.linear_fc2 = RowParallelLinear(region, weights["mlp.down_proj.weight"])

    def forward(self, hidden_states):
        gate, up = self.linear_fc1(hidden_states)[0].chunk(2, -1)
        return self.linear_fc2(F.silu(gate) * up)


class TransformerLayer(nn.Module):
    def __init__(self, checkpoint, layer_number, region):
        super().__init__()
        weights = {name.removeprefix(f"model.layers.{layer_number - 1}."): x for name, x in checkpoint.items()}
        self.layer_number = layer_number
        self.input_layernorm = RMSNorm(weights["input_layernorm.weight"], region)
        self.self_attention = SelfAttention(weights, region)
        self.pre_mlp_layernorm = RMSNorm(weights["post_attention_layernorm.weight"], region)
        self.mlp = MLP(weights, region)

    def forward(self, hidden_states, attention_mask, rotary_pos_emb):
        normed = self.input_layernorm(hidden_states)
        attended, _ = self.self_attention(normed, attention_mask=attention_mask, rotary_pos_emb=rotary_pos_emb)
        hidden_states = hidden_states + attended
        return hidden_states + self.mlp(self.pre_mlp_layernorm(hidden_states))[0], None


class TransformerBlock(nn.Module):
    def __init__(self, checkpoint, numbers, region, post_process):
        super().__init__()
        self.layers = nn.ModuleList(TransformerLayer(checkpoint, number + 1, region) for number in numbers)
        self.final_layernorm = RMSNorm(checkpoint["model.norm.weight"], region) if post_process else None
        self.input_tensor = None

    def forward(self, hidden_states, **arguments):
        hidden_states = self.input_tensor if hidden_states is None else hidden_states
        for layer in self.layers:
            hidden_states, _ = layer(hidden_states=hidden_states, **arguments)
        return self.final_layernorm(hidden_states) if self.final_layernorm else hidden_states


class GPTModel(nn.Module):
    def __init__(self, checkpoint, numbers, layers, region):
        super().__init__()
        self.pre_process, self.post_process = numbers[0] == 0, numbers[-1] == layers - 1
        if self.pre_process:
            self.embedding = LanguageModelEmbedding(region, checkpoint["model.embed_tokens.weight"])
        self.rotary_pos_emb = RotaryEmbedding()
        self.decoder = TransformerBlock(checkpoint, numbers, region, self.post_process)
        if self.post_process:
            self.output_layer = ColumnParallelLinear(region, checkpoint["lm_head.weight"], gather_output=True)

    def set_input_tensor(self, input_tensor):
        self.decoder.input_tensor = input_tensor

    def forward(self, input_ids, position_ids, attention_mask):
        """The mask is true where a token must not look."""
        x = self.embedding(input_ids=input_ids, position_ids=position_ids) if self.pre_process else None
        angles = self.rotary_pos_emb(attention_mask.shape[-1])
        x = self.decoder(hidden_states=x, attention_mask=attention_mask, rotary_pos_emb=angles)
        return self.output_layer(x)[0].transpose(0, 1).contiguous() if self.post_process else x


class MegatronTraining(Training):
    def build_stage(self, checkpoint, stage):
        job, region = self.job, Region(self.groups.tp, 0 if self.job.sequence else None)
        return GPTModel(checkpoint, layers_of_stage(job, stage), job.layers, region)

    def hidden_shape(self, batch):
        rows, length, width = super().hidden_shape(batch)
        return length, rows, width

    def forward(self, model, batch, received=None):
        length = batch["input_ids"].shape[1]
        mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
        model.set_input_tensor(received)
        if received is not None:  # only the first stage loads the tokens
            return model(None, None, mask)
        return model(batch["input_ids"], batch["position_ids"], mask)
