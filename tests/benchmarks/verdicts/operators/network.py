"""A small network around the operator under test: layers that add noise ahead of it, and more that follow it."""

import math

import torch
import torch.nn.functional as F
from benchmarks.verdicts.operators.table import BATCH, TOKENS, WIDTH, Operator
from torch import nn

OUTLIER_CHANNELS = [5, 61]
OUTLIER_GAIN = 12.0


class Site(nn.Module):
    """Makes the call under test, and keeps its arguments and result."""

    def __init__(self, operator: Operator) -> None:
        super().__init__()
        self.call = operator.call

    def forward(self, *arguments: torch.Tensor) -> torch.Tensor:
        self.arguments, self.result = arguments, self.call(*arguments)
        return self.result


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128), nn.Linear(128, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Network(nn.Module):
    def __init__(self, operator: Operator) -> None:
        super().__init__()
        self.make_arguments = operator.arguments
        self.blocks = nn.Sequential(Block(), Block())
        self.left, self.right = _projection_with_outliers(), _projection_with_outliers()
        self.weights = nn.ParameterDict()
        self.site = Site(operator)
        self.input = torch.randn(BATCH, TOKENS, WIDTH)
        with torch.no_grad():  # also makes the operator's weights
            shape = torch.atleast_1d(self._run_to_site(self.input)).shape
        self.head = nn.Sequential(nn.Linear(shape[-1], 16), nn.SiLU())
        self.output_gradient = torch.randn(*shape[:-1], 16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result = self._run_to_site(x)
        return self.head(result if result.ndim else result[None])

    def _run_to_site(self, x: torch.Tensor) -> torch.Tensor:
        x = self.blocks(x)
        return self.site(*self.make_arguments(self.left(x), self.right(x), self._weight))

    def _weight(self, *shape: int) -> torch.Tensor:
        if (key := str(shape)) not in self.weights:
            self.weights[key] = torch.randn(shape) / math.sqrt(math.prod(shape[1:]))
        return self.weights[key]


def _projection_with_outliers() -> nn.Linear:
    projection = nn.Linear(WIDTH, WIDTH)
    with torch.no_grad():
        projection.weight *= 1.5
        projection.weight[OUTLIER_CHANNELS] *= OUTLIER_GAIN
    return projection


def build_network(operator: Operator, dtype: torch.dtype, seed: int) -> Network:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = Network(operator).to(dtype)
    network.input, network.output_gradient = network.input.to(dtype), network.output_gradient.to(dtype)
    return network
