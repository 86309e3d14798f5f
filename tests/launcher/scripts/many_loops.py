"""Training loops whose steps are hard to count. Each batch is filled with its own number."""

import itertools
import sys

import torch

torch.manual_seed(0)
batches = (torch.full((1, 2), float(number)) for number in itertools.count(1))


def accumulate_and_skip():
    model, scaler = torch.nn.Sequential(torch.nn.Linear(2, 2)), torch.amp.GradScaler("cpu", init_scale=4)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for step in range(4):
        with torch.no_grad():
            model(next(batches))
        for _ in range(2):
            scaler.scale(model(next(batches)).sum() * (torch.inf if step == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return [model]


def critic_and_generator():
    """The generator has a turn only after every second one of the critic, and a third optimizer never has one."""
    generator, critic = models = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
    optimizers = [torch.optim.SGD(model.parameters(), lr=rate) for model, rate in zip(models, (0.25, 0.5), strict=True)]
    optimizers.append(torch.optim.SGD(critic.parameters(), lr=0.75))
    for turn in range(6):
        batch = next(batches)
        critic(generator(batch) if turn % 2 == 0 else batch).tanh().sum().backward()
        optimizers[1].step()
        if turn % 2 == 0:
            optimizers[0].step()
    return models


def train_all():
    models = [*accumulate_and_skip(), *critic_and_generator()]
    return f"RESULT {[weight.tolist() for model in models for weight in model.parameters()]}\n"


if __name__ == "__main__":
    sys.stdout.write(train_all())
