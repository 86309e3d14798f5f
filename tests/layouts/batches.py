"""Sequences of unequal lengths, and the ways to put them into a batch."""

import torch
import torch.nn.functional as F

from layouts.model import VOCABULARY

LENGTHS = (16, 9, 14, 6, 15, 16, 7, 11)
LENGTH, PAD, IGNORED = max(LENGTHS), 0, -100


def draw_sequences(step):
    """All begin with the same two tokens, as those of a chat template do."""
    generator = torch.Generator().manual_seed(100 + step)
    drawn = (torch.randint(3, VOCABULARY, (length - 2,), generator=generator) for length in LENGTHS)
    return [torch.cat((torch.tensor([1, 2]), tokens)) for tokens in drawn]


def next_tokens(sequence):
    return F.pad(sequence[1:], (0, 1), value=IGNORED)


def pad(rows, value, side):
    longest = max(map(len, rows))
    gaps = ((longest - len(row), 0) if side == "left" else (0, longest - len(row)) for row in rows)
    return torch.stack([F.pad(row, gap, value=value) for row, gap in zip(rows, gaps, strict=True)])


def collate(sequences, rows):
    """Return the model's arguments and `labels`. Without `rows`, only the labels show the padding, on the right."""
    labels = [next_tokens(sequence) for sequence in sequences]
    if rows == "packed":
        positions = [torch.arange(len(sequence)) for sequence in sequences]
        columns = {"input_ids": sequences, "position_ids": positions, "labels": labels}
        return {name: torch.cat(column)[None] for name, column in columns.items()}
    ids = pad(sequences, PAD, rows)
    batch = {"input_ids": ids, "labels": pad(labels, IGNORED, rows)}
    if not rows:
        return batch | {"position_ids": torch.arange(ids.shape[1]).repeat(len(ids), 1)}
    mask = (ids != PAD).long()
    return batch | {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)}
