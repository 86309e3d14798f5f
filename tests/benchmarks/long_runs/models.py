"""Small models of several kinds, each with a task that it can learn, and the module in which faults are planted."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, LENGTH, ROWS, CLASSES = 96, 16, 8, 10


class Task(NamedTuple):
    build: Callable[[], nn.Module]
    batch: Callable[[torch.Generator], tuple[torch.Tensor, torch.Tensor]]
    faulty_module: str
    rate: float = 3e-3


def tokens(generator):
    start, stride = (torch.randint(1, high, (ROWS, 1), generator=generator) for high in (VOCABULARY, 6))
    ids = (start + stride * torch.arange(LENGTH + 1)) % VOCABULARY
    is_noise = torch.rand(ids.shape, generator=generator) < 0.1
    ids = torch.where(is_noise, torch.randint(VOCABULARY, ids.shape, generator=generator), ids)
    return ids[:, :-1], ids[:, 1:]


def noisy_prototypes(*shape, rows, noise):
    prototypes = torch.randn(CLASSES, *shape, generator=torch.Generator().manual_seed(1))

    def batch(generator):
        labels = torch.randint(CLASSES, (rows,), generator=generator)
        return prototypes[labels] + noise * torch.randn(rows, *shape, generator=generator), labels

    return batch


def loss_of(output, labels):
    logits = getattr(output, "logits", output)
    return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


def language_model(kind, **sizes):
    def build():
        import transformers

        config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, use_cache=False, **sizes)
        return transformers.AutoModelForCausalLM.from_config(config)

    return build


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 32), nn.Linear(32, VOCABULARY)
        self.positions = nn.Parameter(torch.zeros(LENGTH, 32))
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(32, 4, 64, 0.1, batch_first=True) for _ in range(3))

    def forward(self, ids):
        x = self.embed(ids) + self.positions
        for block in self.blocks:
            x = block(x, nn.Transformer.generate_square_subsequent_mask(LENGTH).isinf(), is_causal=True)
        return self.head(x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell = nn.Embedding(VOCABULARY, 32), nn.GRU(32, 48, batch_first=True)
        self.mix, self.head = nn.Linear(48, 48), nn.Linear(48, VOCABULARY)
        self.temperature = nn.Parameter(torch.ones(()))

    def forward(self, ids):
        return self.head(torch.tanh(self.mix(self.cell(self.embed(ids))[0]))) * self.temperature


class Experts(nn.Module):
    """Each token goes to one of six experts, which are modules of their own."""

    def __init__(self):
        super().__init__()
        self.embed, self.first, self.router = nn.Embedding(VOCABULARY, 32), nn.Linear(32, 32), nn.Linear(32, 6)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32)) for _ in range(6))
        self.norm, self.head = nn.LayerNorm(32), nn.Linear(32, VOCABULARY)

    def forward(self, ids):
        x = self.embed(ids)
        x = self.first(x + 0.5 * x.roll(1, 1)).flatten(0, 1)
        weight, choice = self.router(x).softmax(-1).topk(1)
        for number, expert in enumerate(self.experts):
            if len(rows := (choice[:, 0] == number).nonzero()[:, 0]):
                x = x.index_add(0, rows, (expert(x[rows]) * weight[rows]).to(x.dtype))
        return self.head(self.norm(x))


def perceptron():
    return nn.Sequential(*(nn.Linear(24, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, CLASSES)))


def convolutional():
    def stage(given, made):
        return nn.Conv2d(given, made, 3, padding=1), nn.BatchNorm2d(made), nn.ReLU(inplace=True), nn.MaxPool2d(2)

    return nn.Sequential(*stage(3, 8), *stage(8, 16), nn.Flatten(), nn.Linear(64, CLASSES))


_LLAMA = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
_GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": LENGTH, "bos_token_id": 0, "eos_token_id": 0}
TASKS = {
    "llama": Task(language_model("llama", num_hidden_layers=3, **_LLAMA), tokens, "model.layers.1.mlp.up_proj"),
    "gpt2": Task(language_model("gpt2", **_GPT2), tokens, "transformer.h.1.mlp.c_fc"),
    "mixtral": Task(
        language_model("mixtral", num_hidden_layers=2, num_local_experts=4, **_LLAMA),
        tokens,
        "model.layers.0.self_attn.o_proj",
    ),
    "encoder": Task(Encoder, tokens, "blocks.1.linear2"),
    "recurrent": Task(Recurrent, tokens, "mix", 1e-2),
    "experts": Task(Experts, tokens, "first", 1e-2),
    "perceptron": Task(perceptron, noisy_prototypes(24, rows=32, noise=1.0), "2"),
    "convolutional": Task(convolutional, noisy_prototypes(3, 8, 8, rows=16, noise=2.0), "4"),
}
