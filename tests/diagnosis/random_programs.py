"""Small programs with branches, drawn from a seed, in which any call can be given a wrong kernel or a tie."""

import random
from contextlib import nullcontext
from typing import NamedTuple

from recorded_runs import Kernel, normal, torch

F = torch.nn.functional
ROWS, WIDTH, LENGTH = 16, 32, 8


class Operator(NamedTuple):
    name: str  # as it is recorded
    kernel: str
    compute: object  # of two earlier tensors and a weight


OPERATORS = (
    Operator("Functional.linear", "mm", lambda x, y, weight: F.linear(x, weight)),
    Operator("Torch.matmul", "mm", lambda x, y, weight: torch.matmul(x, weight)),
    Operator("Functional.layer_norm", "native_layer_norm", lambda x, y, weight: F.layer_norm(x, [WIDTH])),
    Operator("Functional.softmax", "_softmax", lambda x, y, weight: F.softmax(x, -1)),
    Operator("Functional.gelu", "gelu", lambda x, y, weight: F.gelu(x)),
    Operator("Torch.tanh", "tanh", lambda x, y, weight: torch.tanh(x)),
    Operator("Torch.i0", "i0", lambda x, y, weight: torch.i0(x.clamp(-2, 2))),  # it has no reference
    Operator("Torch.add", "add", lambda x, y, weight: torch.add(x, y)),
    Operator("Torch.mul", "mul", lambda x, y, weight: torch.mul(x, y)),
)
GROSS_FAULTS = {
    "scaled": lambda result: result * 1.4,
    "columns lost": lambda result: result * (torch.arange(WIDTH) % 2),
    "rows swapped": lambda result: result.roll(1, 0) - result.mean(),
    "noisy": lambda result: result + 0.4 * result.square().mean().sqrt() * normal(ROWS, WIDTH, seed=99),
}
# Each has a score and its twin, which are equal until rounding tips them, and gives integers below 2 * WIDTH.
TIES = {
    "argmax": lambda x, twin: torch.cat([x, twin], -1).argmax(-1),
    "topk": lambda x, twin: torch.cat([x, twin], -1).topk(1).indices[:, 0],
    "comparison": lambda x, twin: (twin[:, 0] > x[:, 0]).long(),
}


def _tipped(result):
    """Two rows are rounded up, and two down."""
    towards = result.clone()
    towards[:2], towards[2:4] = torch.inf, -torch.inf
    return torch.nextafter(result, towards)


class Program:
    """Each call reads one of the two latest tensors, so that some lie before a call, some after and some beside it."""

    def __init__(self, seed):
        draw = random.Random(seed)
        self.operators = draw.choices(OPERATORS, k=LENGTH)
        self.reads = [(draw.randint(max(place - 1, 0), place), draw.randint(0, place)) for place in range(LENGTH)]
        self.input, self.table = normal(ROWS, WIDTH, seed=seed), normal(2 * WIDTH, WIDTH, seed=seed + 1)
        self.weights = normal(LENGTH, WIDTH, WIDTH, seed=seed + 2) / WIDTH**0.5

    def call(self, place):
        operator = self.operators[place]
        return f"{operator.name}.{self.operators[:place].count(operator)}.forward"

    def work(self, dtype, faults=None, ties=None, tips=False, reach=1.0):
        """Return the program as a function. `faults` and `ties` go by place, and a tie comes after its place's call.

        A tie picks rows of a table, whose size is `reach`. With `tips`, rounding changes some of its picks.
        """
        start, table = self.input.to(dtype), (reach * self.table).to(dtype)
        weights = [weight.to(dtype, copy=True) for weight in self.weights]
        faults, ties = faults or {}, ties or {}

        def work():
            tensors = [start]
            for place, (operator, (first, second)) in enumerate(zip(self.operators, self.reads, strict=True)):
                with Kernel(faults[place], operator.kernel) if place in faults else nullcontext():
                    x = operator.compute(tensors[first], tensors[second], weights[place])
                if place in ties:
                    with Kernel(_tipped, "div") if tips else nullcontext():
                        twin = torch.div(x, 1.0)
                    x = torch.sub(x, F.embedding(ties[place](x, twin), table))
                tensors.append(x)

        return work
