"""Short batches: our own sentences, and synthetic sounds and pictures."""

import math

import torch
import torch.nn.functional as F
import transformers
from benchmarks.verdicts.pretrained.case import Batch

SENTENCES = [
    "The ferry left an hour late because fog had settled over the harbour, and nobody on board seemed to mind at all.",
    "My neighbour repairs old clocks in his kitchen.",
    "This soup is cold and far too salty.",
    "We planted three apple trees behind the school last spring, and two of them are already in bloom.",
    "A small dog slept under the market stall.",
]
SAMPLE_RATE = 16_000


def _tokenize(model, seed: int, prefix: str = "") -> Batch:
    """Two sentences of different lengths, so that one is padded."""
    texts = [prefix + SENTENCES[(seed + offset) % len(SENTENCES)] for offset in (0, 1)]
    encoded = transformers.AutoTokenizer.from_pretrained(model.name_or_path)(texts, padding=True, return_tensors="pt")
    return {name: encoded[name] for name in ("input_ids", "attention_mask")}


def _as_labels(batch: Batch, length: int) -> torch.Tensor:
    return batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)[:, :length].contiguous()


def sentences(model, seed: int) -> Batch:
    return _tokenize(model, seed)


def rated_sentences(model, seed: int) -> Batch:
    return _tokenize(model, seed) | {"labels": torch.tensor([0, 1])}


def sentences_to_rewrite(model, seed: int) -> Batch:
    return _tokenize(model, seed, "summarize: ") | {"labels": _as_labels(_tokenize(model, seed), 8)}


def _voice(seconds: float, seed: int) -> torch.Tensor:
    """A gliding tone with overtones, in syllables, over faint noise. In float64, so that all kernels agree on it."""
    time = torch.arange(int(seconds * SAMPLE_RATE), dtype=torch.float64) / SAMPLE_RATE
    angle = 2 * math.pi * (130 * time + 6 * torch.sin(5 * time + seed))
    tone = sum(torch.sin(n * angle) * (1.2 + torch.sin(n * 0.7 + 9 * time)) / n for n in range(1, 25))
    noise = torch.randn(len(time), dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return 0.1 * tone * torch.sin(11 * time).square() + 0.003 * noise


def waveform(model, seed: int) -> Batch:
    sound = _voice(0.6, seed)
    return {"input_values": ((sound - sound.mean()) / sound.std()).float()[None]}


def labelled_waveform(model, seed: int) -> Batch:
    return waveform(model, seed) | {"labels": torch.tensor([[11, 5, 15, 8]])}


def spectrogram(model, seed: int) -> Batch:
    """As many frames as Whisper's encoder has positions for."""
    extractor = transformers.WhisperFeatureExtractor(chunk_length=model.config.max_source_positions // 50)
    sound = _voice(1.6, seed).numpy()
    features = extractor(sound, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    return {"input_features": features, "labels": torch.tensor([[50259, 50359, 50363, 2425, 13]])}


def pictures(model, seed: int) -> Batch:
    """Two of 98 by 98 pixels, with blotches of several sizes."""
    dice = torch.Generator().manual_seed(seed)
    layers = [torch.randn(2, 3, size, size, dtype=torch.float64, generator=dice) / size**0.5 for size in (3, 9, 27, 98)]
    picture = sum(F.interpolate(layer, size=98, mode="bilinear") for layer in layers)
    return {"pixel_values": (picture / picture.std()).float()}
