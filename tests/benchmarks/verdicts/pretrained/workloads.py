"""What is done with a model while it is recorded. Each workload returns the result that its user cares about.

`step()` is a context that records one step.
"""

import torch
import torch.nn.functional as F
from benchmarks.verdicts.pretrained.case import Batch, Side


def _autocast(side: Side) -> torch.autocast:
    return torch.autocast("cpu", side.autocast, enabled=side.autocast is not None)


def infer(model, batch: Batch, side: Side, step) -> torch.Tensor:
    with torch.no_grad(), step(), _autocast(side):
        output = model(**batch)
    return output.logits if "logits" in output else output.last_hidden_state


def generate(model, batch: Batch, side: Side, step, **settings) -> torch.Tensor:
    prompt = {name: tensor for name, tensor in batch.items() if name != "labels"}
    with torch.no_grad(), step(), _autocast(side):
        tokens = model.generate(**prompt, min_new_tokens=4, max_new_tokens=4, do_sample=False, num_beams=1, **settings)
    return tokens.flatten()


def backpropagate(model, batch: Batch, side: Side, step) -> torch.Tensor:
    _run_forward_and_backward(model.train(), batch, side, step)
    return torch.cat([weight.grad.flatten()[:4096] for weight in model.parameters() if weight.grad is not None])


def train(model, batch: Batch, side: Side, step, steps: int = 2) -> torch.Tensor:
    """Returns how far the weights moved. The optimizer runs between the recorded steps."""

    def sample_weights() -> torch.Tensor:
        return torch.cat([weight.detach().flatten()[:4096] for weight in model.parameters()])

    optimizer, before = side.make_optimizer(model.train()), sample_weights()
    _run_forward_and_backward(model, batch, side, step)
    for _ in range(steps - 1):
        optimizer.step()
        optimizer.zero_grad()
        _run_forward_and_backward(model, batch, side, step)
    return sample_weights() - before


def _run_forward_and_backward(model, batch: Batch, side: Side, step) -> None:
    with step():
        with _autocast(side):
            output = model(**batch)
            loss = output.loss if "loss" in output else _pull_together(output.last_hidden_state)
        loss.backward()


def _pull_together(states: torch.Tensor) -> torch.Tensor:
    """A loss for models without a head: the two samples should get the same embedding."""
    return 1 - F.cosine_similarity(*states[:, :8].float().mean(1), dim=0)
