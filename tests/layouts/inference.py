"""Runs without gradients: one pass over whole sequences, and decoding with a KV cache."""

import torch
import torch.nn.functional as F

from layouts.batches import PAD, collate, draw_sequences
from layouts.model import VOCABULARY, load_model
from layouts.program import Program
from layouts.tensor_parallel import Region, split_layers

SEQUENCES, NEW_TOKENS = 4, 3


def logits_after(tokens, logits):
    """Name a result by its context, so that it pairs with that of any other layout."""
    return f"logits after {[token for token in tokens.tolist() if token != PAD]}", torch.arange(VOCABULARY), logits


class Cache:
    def __init__(self):
        self.layers, self.length = {}, 0

    def update(self, k, v, layer):
        if layer in self.layers:
            k, v = (torch.cat(pair, 2) for pair in zip(self.layers[layer], (k, v), strict=True))
        self.layers[layer], self.length = (k, v), k.shape[2]
        return k, v


class OnePass(Program):
    def build(self, checkpoint):
        model = load_model(self.job, checkpoint).eval()
        if self.job.tp > 1:
            split_layers(model, Region(self.groups.tp))
        return [model]

    def load_data(self, step):
        sequences = draw_sequences(step)[:SEQUENCES]
        batch = collate(sequences[1:2] if self.job.rows == "alone" else sequences, self.job.rows)
        del batch["labels"]
        return batch

    @torch.no_grad()
    def run(self, batch):
        return batch["input_ids"], self.models[0](**batch)

    def results(self, outputs):
        """The logits are those of the last tokens of each row."""
        ids, logits = outputs
        first = ids.shape[1] - logits.shape[1]
        places = (ids[:, first:] != PAD).nonzero().tolist()
        return [logits_after(ids[row, : first + column + 1], logits[row, column]) for row, column in places]


class Decoding(OnePass):
    """Runs the prompts, and then feeds the sequences' last tokens one by one."""

    new_cache = Cache

    @torch.no_grad()
    def run(self, batch):
        ids, mask, positions = batch["input_ids"], batch["attention_mask"], batch["position_ids"]
        cache, logits = self.new_cache(), []
        for end in range(ids.shape[1] - NEW_TOKENS, ids.shape[1] + 1):
            new = slice(cache.length, end)
            arguments = {"position_ids": positions[:, new], "attention_mask": mask[:, :end], "past_key_values": cache}
            logits.append(self.models[0](ids[:, new], **arguments))
        return ids, torch.cat(logits, 1)


class Generation(Decoding):
    """Chooses its own tokens. Two seeds stand for two devices, which draw different numbers from one seed."""

    @torch.no_grad()
    def run(self, batch):
        ids, mask, positions = batch["input_ids"], batch["attention_mask"], batch["position_ids"]
        cache, logits, generator = self.new_cache(), [], torch.Generator().manual_seed(self.job.seed)
        for _ in range(NEW_TOKENS + 1):
            new = ids[:, cache.length :]
            output = self.models[0](new, position_ids=positions, attention_mask=mask, past_key_values=cache)
            logits.append(output[:, -1].float())
            if self.job.seed:
                chosen = torch.multinomial((logits[-1] / 0.05).softmax(-1), 1, generator=generator)
            else:
                chosen = logits[-1].argmax(-1, keepdim=True)
            ids, mask, positions = torch.cat((ids, chosen), 1), F.pad(mask, (0, 1), value=1), positions[:, -1:] + 1
        return ids[:, :-1], torch.stack(logits, 1)
