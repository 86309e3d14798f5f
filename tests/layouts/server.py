"""The same model as a serving engine runs it, with vLLM's names and conventions.

A batch is one flat list of tokens from several requests, which join and leave while others are being decoded.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn

from layouts import tensor_parallel
from layouts.batches import draw_sequences
from layouts.inference import NEW_TOKENS, SEQUENCES, logits_after
from layouts.model import HEAD, HEADS, KEY_HEADS, attend, rms_norm, rotary_angles, rotate
from layouts.program import Program
from layouts.tensor_parallel import Region, VocabParallelEmbedding

TOKEN_BUDGET, MOST_REQUESTS, LONGEST = 20, 3, 32


@dataclass
class ForwardContext:
    """What attention needs to know of the batch. It is no argument of the model."""

    requests: list = field(default_factory=list)  # of each: its first slot in the cache, its tokens there, its new ones
    slot_mapping: torch.Tensor | None = None


class RMSNorm(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, x, residual=None):
        if residual is None:
            return rms_norm(x, self.weight)
        residual = x + residual
        return rms_norm(residual, self.weight), residual


class MergedColumnParallelLinear(nn.Module):
    def __init__(self, region, weights, biases=()):
        super().__init__()
        self.weight = nn.Parameter(torch.cat([region.shard(weight, 0) for weight in weights]))
        self.bias = nn.Parameter(torch.cat([region.shard(bias, 0) for bias in biases])) if biases else None

    def forward(self, input_):
        return F.linear(input_, self.weight, self.bias), None


class QKVParallelLinear(MergedColumnParallelLinear):
    pass


class RowParallelLinear(tensor_parallel.RowParallelLinear):
    def forward(self, input_):
        return super().forward(input_), None


class SiluAndMul(nn.Module):
    def forward(self, x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up


class RotaryEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.fill_cache(10000.0)

    def fill_cache(self, base):
        angles = rotary_angles(torch.arange(LONGEST), base)
        self.register_buffer("cos_sin_cache", torch.cat((angles.cos(), angles.sin()), -1), persistent=False)

    def forward(self, positions, query, key):
        cos, sin = self.cos_sin_cache[positions, None].to(query.dtype).chunk(2, -1)
        return tuple(rotate(x.unflatten(-1, (-1, HEAD)), cos, sin).flatten(1) for x in (query, key))


class Attention(nn.Module):
    def __init__(self, context, key_heads, dtype):
        super().__init__()
        self.context, self.kv_cache = context, torch.zeros(2, SEQUENCES * LONGEST, key_heads, HEAD, dtype=dtype)

    def forward(self, query, key, value):
        query, key, value = (x.unflatten(-1, (-1, HEAD)) for x in (query, key, value))
        self.kv_cache[:, self.context.slot_mapping] = torch.stack((key, value)).to(self.kv_cache.dtype)
        outputs, queries = [], query.split([new for *_, new in self.context.requests])
        for q, (first, cached, new) in zip(queries, self.context.requests, strict=True):
            k, v = self.kv_cache[:, first : first + cached + new].to(q.dtype).transpose(1, 2)
            mask = torch.ones(new, cached + new, dtype=torch.bool).tril(cached)
            outputs.append(attend(q.transpose(0, 1), k, v, mask).transpose(0, 1).flatten(1))
        return torch.cat(outputs)


class Qwen2Attention(nn.Module):
    def __init__(self, weights, region, context, rotary_emb):
        super().__init__()
        parts = ([weights[f"self_attn.{part}_proj.{kind}"] for part in "qkv"] for kind in ("weight", "bias"))
        self.qkv_proj = QKVParallelLinear(region, *parts)
        self.o_proj = RowParallelLinear(region, weights["self_attn.o_proj.weight"])
        self.rotary_emb = rotary_emb  # one module, which all layers share
        self.attn = Attention(context, KEY_HEADS // region.group.size, self.o_proj.weight.dtype)
        self.sizes = [heads * HEAD // region.group.size for heads in (HEADS, KEY_HEADS, KEY_HEADS)]

    def forward(self, positions, hidden_states):
        qkv, _ = self.qkv_proj(hidden_states)
        q, k, v = qkv.split(self.sizes, -1)
        q, k = self.rotary_emb(positions, q, k)
        output, _ = self.o_proj(self.attn(q, k, v))
        return output


class Qwen2MLP(nn.Module):
    def __init__(self, weights, region):
        super().__init__()
        parts = [weights["mlp.gate_proj.weight"], weights["mlp.up_proj.weight"]]
        self.gate_up_proj = MergedColumnParallelLinear(region, parts)
        self.down_proj = RowParallelLinear(region, weights["mlp.down_proj.weight"])
        self.act_fn = SiluAndMul()

    def forward(self, x):
        gate_up, _ = self.gate_up_proj(x)
        x, _ = self.down_proj(self.act_fn(gate_up))
        return x


class Qwen2DecoderLayer(nn.Module):
    def __init__(self, weights, region, context, rotary_emb):
        super().__init__()
        self.self_attn, self.mlp = Qwen2Attention(weights, region, context, rotary_emb), Qwen2MLP(weights, region)
        self.input_layernorm = RMSNorm(weights["input_layernorm.weight"])
        self.post_attention_layernorm = RMSNorm(weights["post_attention_layernorm.weight"])

    def forward(self, positions, hidden_states, residual):
        if residual is None:
            hidden_states, residual = self.input_layernorm(hidden_states), hidden_states
        else:
            hidden_states, residual = self.input_layernorm(hidden_states, residual)
        hidden_states = self.self_attn(positions=positions, hidden_states=hidden_states)
        hidden_states, residual = self.post_attention_layernorm(hidden_states, residual)
        return self.mlp(hidden_states), residual


class Qwen2Model(nn.Module):
    def __init__(self, checkpoint, layers, region, context):
        super().__init__()
        self.embed_tokens = VocabParallelEmbedding(region, checkpoint["model.embed_tokens.weight"])
        self.layers, rotary_emb = nn.ModuleList(), RotaryEmbedding()
        for number in range(layers):
            weights = {name.removeprefix(f"model.layers.{number}."): x for name, x in checkpoint.items()}
            self.layers.append(Qwen2DecoderLayer(weights, region, context, rotary_emb))
        self.norm = RMSNorm(checkpoint["model.norm.weight"])

    def forward(self, input_ids, positions):
        hidden_states, residual = self.embed_tokens(input_ids), None
        for layer in self.layers:
            hidden_states, residual = layer(positions, hidden_states, residual)
        hidden_states, _ = self.norm(hidden_states, residual)
        return hidden_states


class ParallelLMHead(nn.Module):
    """Only holds the weight, and is never called."""

    def __init__(self, region, weight):
        super().__init__()
        self.weight = region.shard(weight, 0)


class LogitsProcessor(nn.Module):
    def __init__(self, region):
        super().__init__()
        self.region = region

    def forward(self, lm_head, hidden_states):
        return self.region.gather_features(F.linear(hidden_states, lm_head.weight))


class Qwen2ForCausalLM(nn.Module):
    def __init__(self, checkpoint, layers, region, context):
        super().__init__()
        self.model = Qwen2Model(checkpoint, layers, region, context)
        self.lm_head = ParallelLMHead(region, checkpoint["lm_head.weight"])
        self.logits_processor = LogitsProcessor(region)

    def forward(self, input_ids, positions):
        return self.model(input_ids, positions)

    def compute_logits(self, hidden_states):
        return self.logits_processor(self.lm_head, hidden_states)


def schedule(lengths):
    """Yield each batch as (request, tokens in the cache, new tokens). A long prompt is spread over several batches."""
    done = [0] * len(lengths)
    while running := [number for number, length in enumerate(lengths) if done[number] < length][:MOST_REQUESTS]:
        batch, budget = [], TOKEN_BUDGET
        for number in running:
            if new := min(budget, max(1, lengths[number] - NEW_TOKENS - done[number])):
                batch.append((number, done[number], new))
                done[number] += new
                budget -= new
        yield batch


class Serving(Program):
    """The sequences' last tokens stand for those that were sampled, which a trainer then scores."""

    def build(self, checkpoint):
        self.context = ForwardContext()
        return [Qwen2ForCausalLM(checkpoint, self.job.layers, Region(self.groups.tp), self.context).eval()]

    def load_data(self, step):
        return draw_sequences(step)[:SEQUENCES]

    @torch.inference_mode()
    def run(self, sequences):
        (model,), outputs = self.models, []
        for batch in schedule([len(sequence) for sequence in sequences]):
            tokens = [(number, cached + n) for number, cached, new in batch for n in range(new)]
            self.context.requests = [(number * LONGEST, cached, new) for number, cached, new in batch]
            self.context.slot_mapping = torch.tensor([number * LONGEST + position for number, position in tokens])
            hidden_states = model(
                input_ids=torch.cat([sequences[number][cached : cached + new] for number, cached, new in batch]),
                positions=torch.tensor([position for _, position in tokens]),
            )
            last_tokens = torch.tensor([new for *_, new in batch]).cumsum(0) - 1
            contexts = [sequences[number][: cached + new] for number, cached, new in batch]
            outputs += zip(contexts, model.compute_logits(hidden_states[last_tokens]), strict=True)
        return outputs

    def results(self, outputs):
        return [logits_after(tokens, logits) for tokens, logits in outputs]
