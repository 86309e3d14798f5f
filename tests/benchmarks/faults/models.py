"""Small models that return their loss. Each makes its own batches."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

WIDTH, HEADS, VOCABULARY, CLASSES = 48, 4, 96, 10

Batch = dict[str, torch.Tensor]


def text_batch(sequences: int, length: int) -> Batch:
    zipf = 1 / torch.arange(1.0, VOCABULARY + 1)
    text = torch.multinomial(zipf.expand(sequences, -1), length + 1, replacement=True)
    return {"tokens": text[:, :-1].clone(), "labels": text[:, 1:].clone()}


def feed_forward(hidden: int) -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, hidden), nn.GELU(), nn.Linear(hidden, WIDTH))


class Attention(nn.Module):
    def __init__(self, *, causal: bool = False, fused: bool = False, sharpness: float = 2.0) -> None:
        super().__init__()
        self.causal, self.fused = causal, fused
        self.scales_twice, self.head_order = False, (0, 2, 1, 3)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        # Attention is nearly uniform as initialised, and peaked once trained.
        self.qkv.weight.data[: 2 * WIDTH] *= sharpness

    def forward(self, x):
        batch, length, _ = x.shape
        query, key, value = self.qkv(x).reshape(batch, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        scale = (WIDTH // HEADS) ** -0.5
        if self.scales_twice:
            query = query * scale
        if self.fused:
            mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        else:
            scores = query @ key.transpose(-1, -2) * scale
            if self.causal:
                scores = scores.masked_fill(torch.ones(length, length, dtype=torch.bool).triu(1), -torch.inf)
            mixed = scores.softmax(-1) @ value
        return self.out(mixed.permute(self.head_order).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, attention: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), attention
        self.norm2, self.mlp = nn.LayerNorm(WIDTH), mlp

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class NextTokenLoss(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.logits = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, x, labels):
        log_probabilities = functional.log_softmax(self.logits(x).float(), -1)
        return functional.nll_loss(log_probabilities.flatten(0, 1), labels.flatten())


class RoutedExperts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.top_k = 2
        self.router = nn.Linear(WIDTH, 4, bias=False)
        self.experts = nn.ModuleList(feed_forward(64) for _ in range(4))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        shares, chosen = torch.topk(functional.softmax(self.router(tokens).float(), -1), self.top_k)
        shares = shares / shares.sum(-1, keepdim=True)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            mixed = mixed.index_add(0, rows, (expert(tokens[rows]) * shares[rows, slots, None]).to(x.dtype))
        return mixed.view_as(x)


class MixtureOfExperts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(
            Block(Attention(causal=True, sharpness=4.0), RoutedExperts()),
            Block(Attention(causal=True), RoutedExperts()),
        )
        self.head = NextTokenLoss()

    def batch(self) -> Batch:
        return text_batch(3, 20)

    def forward(self, tokens, labels):
        return self.head(self.blocks(self.embedding(tokens)), labels)


class VisionTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, WIDTH, 6, stride=6)
        self.class_token = nn.Parameter(0.2 * torch.randn(1, 1, WIDTH))
        self.positions = nn.Parameter(0.2 * torch.randn(1, 17, WIDTH))
        self.blocks = nn.Sequential(*(Block(Attention(fused=n == 2), feed_forward(96)) for n in range(3)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)
        self.loss = nn.CrossEntropyLoss()

    def batch(self) -> Batch:
        return {"images": torch.randn(4, 3, 24, 24), "labels": torch.randint(CLASSES, (4,))}

    def forward(self, images, labels):
        patches = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(len(images), -1, -1), patches], 1) + self.positions
        return self.loss(self.head(self.norm(self.blocks(x))[:, 0]).float(), labels)


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context, partial_sum):
        total = partial_sum.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context, gradient):
        return gradient


class SumGradientOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        total = gradient.contiguous().clone()
        dist.all_reduce(total)
        return total


class ShardedFeedForward(nn.Module):
    """This rank's share of the hidden units, as in Megatron."""

    def __init__(self) -> None:
        super().__init__()
        self.shard = [feed_forward(64) for _ in range(dist.get_world_size())][dist.get_rank()]

    def forward(self, x):
        return SumOverRanks.apply(self.shard(SumGradientOverRanks.apply(x)))


class TensorParallelTransformer(VisionTransformer):
    def __init__(self) -> None:
        super().__init__()
        for block in self.blocks:
            block.mlp = ShardedFeedForward()


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(nn.LSTM(WIDTH, WIDTH, batch_first=True) for _ in range(2))
        self.head = NextTokenLoss()

    def batch(self) -> Batch:
        return text_batch(4, 24)

    def forward(self, tokens, labels):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = x + layer(x)[0]
        return self.head(x, labels)


class GruCell(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.from_input, self.from_state = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x, state):
        input_reset, input_keep, input_new = self.from_input(x).chunk(3, -1)
        state_reset, state_keep, state_new = self.from_state(state).chunk(3, -1)
        reset, keep = torch.sigmoid(input_reset + state_reset), torch.sigmoid(input_keep + state_keep)
        return keep * state + (1 - keep) * torch.tanh(input_new + reset * state_new)


class Gru(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.cells = nn.ModuleList(GruCell() for _ in range(2))
        self.head = NextTokenLoss()

    def batch(self) -> Batch:
        return text_batch(6, 6)

    def forward(self, tokens, labels):
        sequence = self.embedding(tokens).unbind(1)
        for cell in self.cells:
            states = [torch.zeros_like(sequence[0])]
            for x in sequence:
                states.append(cell(x, states[-1]))
            sequence = states[1:]
        return self.head(torch.stack(sequence, 1), labels)


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(4, inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.time = nn.Linear(WIDTH, outputs)
        self.norm2, self.conv2 = nn.GroupNorm(4, outputs), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.shortcut = nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, time):
        hidden = self.conv1(functional.silu(self.norm1(x))) + self.time(time)[:, :, None, None]
        return self.shortcut(x) + self.conv2(functional.silu(self.norm2(hidden)))


class DiffusionUnet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.time = feed_forward(WIDTH)
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        self.down = nn.ModuleList([ResidualBlock(16, 16), ResidualBlock(16, 24)])
        self.pools = nn.ModuleList(nn.AvgPool2d(2) for _ in range(2))
        self.middle, self.attention = ResidualBlock(24, WIDTH), Attention(fused=True)
        self.upsamples = nn.ModuleList(nn.Upsample(scale_factor=2) for _ in range(2))
        self.up = nn.ModuleList([ResidualBlock(WIDTH + 24, 24), ResidualBlock(24 + 16, 16)])
        self.out = nn.Conv2d(16, 3, 3, padding=1)

    def batch(self) -> Batch:
        return {"images": 2 * torch.rand(3, 3, 16, 16) - 1, "timesteps": torch.randint(20, 980, (3,))}

    def forward(self, images, timesteps):
        noise = torch.randn(images.shape)
        angle = timesteps[:, None, None, None] * (torch.pi / 2000)
        x = self.stem((angle.cos() * images + angle.sin() * noise).to(images.dtype))
        phases = timesteps[:, None] * torch.exp(torch.linspace(0, -9, WIDTH // 2))
        time = self.time(torch.cat([phases.sin(), phases.cos()], -1).to(images.dtype))
        skips = []
        for block, pool in zip(self.down, self.pools, strict=True):
            skips.append(block(x, time))
            x = pool(skips[-1])
        x = self.middle(x, time)
        x = x + self.attention(x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)
        for block, upsample in zip(self.up, self.upsamples, strict=True):
            x = block(torch.cat([upsample(x), skips.pop()], 1), time)
        return functional.mse_loss(self.out(x).float(), noise)
