"""A small decoder with grouped-query attention, written and named as Hugging Face's models are."""

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, HEADS, KEY_HEADS, HEAD, HIDDEN, EXPERT_HIDDEN, CHOSEN_EXPERTS = 120, 48, 8, 4, 8, 112, 40, 2


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def rotary_angles(positions, base=10000.0):
    angles = positions[..., None].float() * base ** (-torch.arange(0, HEAD, 2) / HEAD)
    return torch.cat((angles, angles), -1)


def rotate(x, cos, sin):
    return x * cos + torch.cat((-x[..., HEAD // 2 :], x[..., : HEAD // 2]), -1) * sin


def attend(q, k, v, mask):
    """Takes and returns (..., heads, tokens, HEAD)."""
    k, v = (x.repeat_interleave(HEADS // KEY_HEADS, -3) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask)


def causal_mask(position_ids, attention_mask, earlier_tokens):
    """Without an attention mask or a cache, a position of 0 starts the next of the sequences packed into a row."""
    keys = torch.arange(earlier_tokens + position_ids.shape[1])
    queries = keys[earlier_tokens:, None]
    mask = (keys <= queries).expand(len(position_ids), 1, -1, -1)
    if attention_mask is not None:
        return mask & (attention_mask[:, None, None].bool() | (keys == queries))
    if earlier_tokens:
        return mask
    sequences = (position_ids == 0).cumsum(1)
    return mask & (sequences[:, None, :, None] == sequences[:, None, None])


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(WIDTH).uniform_(0.7, 1.3))

    def forward(self, hidden_states):
        return rms_norm(hidden_states, self.weight)


class RotaryEmbedding(nn.Module):
    def forward(self, x, position_ids):
        angles = rotary_angles(position_ids)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


class Attention(nn.Module):
    def __init__(self, layer_idx):
        super().__init__()
        self.layer_idx = layer_idx
        self.q_proj = nn.Linear(WIDTH, HEADS * HEAD)
        self.k_proj = nn.Linear(WIDTH, KEY_HEADS * HEAD)
        self.v_proj = nn.Linear(WIDTH, KEY_HEADS * HEAD)
        self.o_proj = nn.Linear(HEADS * HEAD, WIDTH, bias=False)
        self.gather_context = None

    def forward(self, hidden_states, position_embeddings, attention_mask, past_key_values=None):
        projections = (self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (project(hidden_states).unflatten(-1, (-1, HEAD)).transpose(1, 2) for project in projections)
        cos, sin = (x.unsqueeze(1) for x in position_embeddings)
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        if past_key_values is not None:
            k, v = past_key_values.update(k, v, self.layer_idx)
        if self.gather_context:
            k, v = self.gather_context(k), self.gather_context(v)
        return self.o_proj(attend(q, k, v, attention_mask).transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, hidden=HIDDEN):
        super().__init__()
        self.gate_proj = nn.Linear(WIDTH, hidden, bias=False)
        self.up_proj = nn.Linear(WIDTH, hidden, bias=False)
        self.down_proj = nn.Linear(hidden, WIDTH, bias=False)
        self.act_fn = nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class SparseMoeBlock(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.gate = nn.Linear(WIDTH, experts, bias=False)
        self.experts = nn.ModuleList(MLP(EXPERT_HIDDEN) for _ in range(experts))

    def route(self, tokens):
        weights, chosen = self.gate(tokens).float().softmax(-1).topk(CHOSEN_EXPERTS)
        return (weights / weights.sum(-1, keepdim=True)).to(tokens.dtype), chosen

    def forward(self, hidden_states):
        tokens = hidden_states.flatten(0, 1)
        weights, chosen = self.route(tokens)
        result = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, choice = torch.where(chosen == number)
            result.index_add_(0, rows, expert(tokens[rows]) * weights[rows, choice, None])
        return result.view_as(hidden_states)


class DecoderLayer(nn.Module):
    def __init__(self, layer_idx, experts):
        super().__init__()
        self.self_attn = Attention(layer_idx)
        self.mlp = SparseMoeBlock(experts) if experts else MLP()
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(), RMSNorm()

    def forward(self, hidden_states, position_embeddings, attention_mask, past_key_values=None):
        normed = self.input_layernorm(hidden_states)
        hidden_states = hidden_states + self.self_attn(normed, position_embeddings, attention_mask, past_key_values)
        return hidden_states + self.mlp(self.post_attention_layernorm(hidden_states))


class Decoder(nn.Module):
    def __init__(self, layers, experts):
        super().__init__()
        self.embed_tokens, self.rotary_emb = nn.Embedding(VOCABULARY, WIDTH), RotaryEmbedding()
        self.layers = nn.ModuleDict({str(n): DecoderLayer(n, experts * (n == layers - 1)) for n in range(layers)})
        self.norm = RMSNorm()
        self.make_mask = causal_mask

    def forward(self, input_ids, position_ids, attention_mask, past_key_values):
        x = self.embed_tokens(input_ids) if self.embed_tokens else input_ids
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1])[None]
        mask = self.make_mask(position_ids, attention_mask, past_key_values.length if past_key_values else 0)
        position_embeddings = self.rotary_emb(x, position_ids)
        for layer in self.layers.values():
            x = layer(x, position_embeddings, mask, past_key_values)
        return self.norm(x) if self.norm else x


class CausalLM(nn.Module):
    """A later stage of a pipeline has no embedding, and takes hidden states in place of the ids."""

    def __init__(self, layers, experts=0):
        super().__init__()
        self.model = Decoder(layers, experts)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, input_ids, position_ids=None, attention_mask=None, past_key_values=None):
        x = self.model(input_ids, position_ids, attention_mask, past_key_values)
        return self.lm_head(x) if self.lm_head else x


def make_checkpoint(job):
    torch.manual_seed(7)
    return CausalLM(job.layers, job.experts).to(getattr(torch, job.dtype)).state_dict()


def load_model(job, checkpoint):
    model = CausalLM(job.layers, job.experts)
    model.load_state_dict(checkpoint, assign=True)
    return model
