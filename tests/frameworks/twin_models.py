"""One small model in both frameworks. As a script it records one side: FRAMEWORK CONFIG [fault]."""

import sys

import numpy as np

RANDOM = np.random.default_rng(0)
BATCH = RANDOM.normal(size=(6, 8)).astype("f4")
SHAPES = {"up.weight": (16, 8), "up.bias": (16,), "norm.weight": (16,), "norm.bias": (16,), "down.weight": (8, 16)}
WEIGHTS = {name: RANDOM.normal(0, 0.5, shape).astype("f4") for name, shape in SHAPES.items()}


def in_pytorch(epsilon):
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.norm, self.down = nn.Linear(8, 16), nn.LayerNorm(16, epsilon), nn.Linear(16, 8, bias=False)

        def forward(self, x):
            x = x + self.down(torch.tanh(self.norm(self.up(x))))
            return (torch.softmax(x, -1) * (x * x)).sum()

    model = Net()
    model.load_state_dict({name: torch.tensor(weight) for name, weight in WEIGHTS.items()})
    return model, lambda: model(torch.tensor(BATCH)).backward()


def in_mindspore(epsilon):
    import mindspore
    from mindspore import nn, ops

    class Net(nn.Cell):
        def __init__(self):
            super().__init__()
            self.up, self.norm = nn.Dense(8, 16), nn.LayerNorm((16,), epsilon=epsilon)
            self.down = nn.Dense(16, 8, has_bias=False)

        def construct(self, x):
            x = x + self.down(ops.tanh(self.norm(self.up(x))))
            return (ops.softmax(x, -1) * (x * x)).sum()

    model = Net()
    for parameter, weight in zip(model.trainable_params(), WEIGHTS.values(), strict=True):
        parameter.set_data(mindspore.Tensor(weight))
    return model, lambda: mindspore.value_and_grad(model, None, model.trainable_params())(mindspore.Tensor(BATCH))


if __name__ == "__main__":
    framework, *configs = sys.argv[1:]
    debugger_class = __import__(f"msprobe.{framework}", fromlist=["PrecisionDebugger"]).PrecisionDebugger
    for config in configs:
        model, train = globals()[f"in_{framework}"](1e-2 if "faulty" in config else 1e-5)
        with debugger_class(config).start(model):
            train()
        debugger_class.close()
