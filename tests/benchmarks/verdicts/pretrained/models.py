"""The set `models`: T5, Whisper, DistilBERT and DINOv2. These are the cases to tune on."""

from functools import partial

import torch
import torch.nn.functional as F
from benchmarks.verdicts.pretrained import inputs
from benchmarks.verdicts.pretrained.case import (
    AUTOCAST,
    BF16,
    BF16_NO_ONEDNN,
    EAGER,
    FP16,
    FP32,
    PLAIN_KERNELS,
    Architecture,
    Case,
    Culprit,
    Kernel,
    bug,
)
from benchmarks.verdicts.pretrained.changes import checkpoint_layers, fuse_t5_norms, modules_of, replace_forward
from benchmarks.verdicts.pretrained.recording import list_pairs_of
from benchmarks.verdicts.pretrained.workloads import backpropagate, generate, infer, train

list_pairs = partial(list_pairs_of, __name__)


def listen_for_two_seconds(model) -> None:
    encoder = model.model.encoder
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[:100].clone())
    encoder.max_source_positions = model.config.max_source_positions = 100


T5 = Architecture("T5ForConditionalGeneration", "google-t5/t5-small", inputs.sentences_to_rewrite)
SHORT_T5 = Architecture(T5.class_name, T5.source, T5.make_batch, {"num_layers": 2, "num_decoder_layers": 2})
WHISPER = Architecture(
    "WhisperForConditionalGeneration", "openai/whisper-tiny", inputs.spectrogram, shorten=listen_for_two_seconds
)
DISTILBERT = Architecture(
    "DistilBertForSequenceClassification",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    inputs.rated_sentences,
)
SHORT_DISTILBERT = Architecture(DISTILBERT.class_name, DISTILBERT.source, DISTILBERT.make_batch, {"n_layers": 2})
DINOV2 = Architecture("Dinov2Model", "facebook/dinov2-small", inputs.pictures)
SHORT_DINOV2 = Architecture(DINOV2.class_name, DINOV2.source, DINOV2.make_batch, {"num_hidden_layers": 3})


def use_sgd(model):
    return torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)


def scale_t5_scores(model) -> None:
    for attention in modules_of(model, "T5Attention"):
        attention.scaling = attention.key_value_proj_dim**-0.5


def norm_that_subtracts_the_mean(norm, x):
    return F.layer_norm(x, norm.weight.shape, norm.weight, None, norm.variance_epsilon)


def reverse_second_filter(model) -> None:
    weight = model.model.encoder.conv2.weight
    weight.copy_(weight.flip(-1))


def lose_a_layer_scale(model) -> None:
    model.encoder.layer[2].layer_scale2.lambda1.fill_(1.0)


def use_natural_logarithm(batch):
    return {"input_features": (batch["input_features"] - 1) * 2.302585 + 1}


def softmax_without_last_tile(correct, scores, dim, *rest):
    whole = scores.shape[-1] // 32 * 32 or scores.shape[-1]
    return F.pad(correct(scores[..., :whole].contiguous(), dim, *rest), (0, scores.shape[-1] - whole))


def bicubic_with_aligned_corners(correct, picture, size, aligns_corners, *rest):
    return correct(picture, size, True, *rest)


def norm_gradient_without_variance_term(correct, gradient, x, shape, mean, inverse_std, weight, *rest):
    for_input, *for_weights = correct(gradient, x, shape, mean, inverse_std, weight, *rest)
    scaled = gradient * weight
    return ((scaled - scaled.mean(-1, keepdim=True)) * inverse_std).to(for_input.dtype), *for_weights


def use_adam_with_coupled_decay(model):
    return torch.optim.Adam(model.parameters(), 5e-5, weight_decay=0.01)


FIRST_T5_LAYER = "encoder.block.0.layer.0"
NARROW = "bfloat16 against float32"

# fmt: off
CASES = {
    "t5_bf16": Case(T5, infer, BF16, FP32, NARROW),
    "t5_sdpa_padded": Case(T5, infer, FP32.but(attention="sdpa"), EAGER, "sdpa against eager attention, with padding"),
    "t5_fused_norm": Case(SHORT_T5, infer, BF16.but(change=fuse_t5_norms), BF16, "a fused norm against an unfused one"),
    "t5_generate_kernels": Case(T5, generate, PLAIN_KERNELS, FP32, "greedy tokens, plain against vector kernels"),
    "whisper_fp16": Case(WHISPER, infer, FP16, FP32, "float16 against float32"),
    "whisper_generate_bf16": Case(WHISPER, partial(generate, language="en"), BF16, FP32, f"greedy tokens, {NARROW}"),
    "distilbert_autocast_backward": Case(DISTILBERT, backpropagate, AUTOCAST, FP32, "autocast against float32"),
    "distilbert_adamw_kernels": Case(SHORT_DISTILBERT, partial(train, steps=3), PLAIN_KERNELS, FP32,
        "three steps of AdamW, plain against vector kernels"),
    "dinov2_bf16_kernels": Case(DINOV2, infer, BF16_NO_ONEDNN.but(attention="eager"), BF16,
        "bfloat16 on both sides, eager attention without oneDNN against sdpa with it"),
    "dinov2_checkpointing": Case(SHORT_DINOV2, backpropagate, FP32.but(change=checkpoint_layers, uses_onednn=False),
        FP32, "gradient checkpointing and native convolutions, against neither"),
    "dinov2_sgd_autocast": Case(SHORT_DINOV2, partial(train, steps=3), AUTOCAST.but(make_optimizer=use_sgd),
        FP32.but(make_optimizer=use_sgd), "three steps of SGD, autocast against float32"),

    "t5_bucket_distance": Case(SHORT_T5, infer, BF16, FP32, NARROW, bug(
        "relative positions are bucketed up to a distance of 32, not 128",
        Culprit(f"{FIRST_T5_LAYER}.SelfAttention", "div"), config={"relative_attention_max_distance": 32})),
    "t5_scaled_scores": Case(SHORT_T5, infer, BF16, FP32, NARROW, bug(
        "attention scales its scores, which T5 does not",
        Culprit(f"{FIRST_T5_LAYER}.SelfAttention", "scaled_dot_product"), change=scale_t5_scores)),
    "t5_norm_with_mean": Case(SHORT_T5, infer, BF16, FP32, NARROW, bug(
        "the RMS norm was ported as a layer norm",
        Culprit(f"{FIRST_T5_LAYER}.layer_norm"),
        change=partial(replace_forward, "T5LayerNorm", norm_that_subtracts_the_mean))),
    "whisper_reversed_filter": Case(WHISPER, infer, FP16, FP32, "float16 against float32", bug(
        "a convolution's weights were converted in reverse order",
        Culprit("model.encoder.conv2"), change=reverse_second_filter)),
    "whisper_natural_log": Case(WHISPER, infer, BF16, FP32, NARROW, bug(
        "the spectrogram has natural logarithms for those to base 10",
        Culprit("model.encoder.conv1"), change_batch=use_natural_logarithm)),
    "whisper_softmax_tail": Case(WHISPER, infer, BF16.but(attention="eager"), EAGER, NARROW, bug(
        "softmax leaves out the last 4 of 100 keys, which fill no tile of 32",
        Culprit("model.encoder.layers.0.self_attn", "softmax"), kernel=Kernel("_softmax", softmax_without_last_tile))),
    "distilbert_tanh_gelu": Case(DISTILBERT, infer, FP32, EAGER, "sdpa against eager attention", bug(
        "GELU is approximated with tanh",
        Culprit("distilbert.transformer.layer.0.ffn.activation"), config={"activation": "gelu_pytorch_tanh"})),
    "distilbert_norm_gradient": Case(SHORT_DISTILBERT, backpropagate, AUTOCAST, FP32, "autocast against float32", bug(
        "layer norm's backward treats the variance as a constant",
        Culprit("distilbert.transformer.layer.1.output_layer_norm", phase="backward"),
        kernel=Kernel("native_layer_norm_backward", norm_gradient_without_variance_term))),
    "distilbert_coupled_decay": Case(SHORT_DISTILBERT, train, FP32, EAGER, "sdpa against eager attention", bug(
        "Adam with weight decay stands in for AdamW", make_optimizer=use_adam_with_coupled_decay)),
    "dinov2_aligned_corners": Case(SHORT_DINOV2, infer, BF16, FP32, NARROW, bug(
        "the bicubic kernel always aligns corners",
        Culprit("embeddings", "interpolate"), kernel=Kernel("upsample_bicubic2d", bicubic_with_aligned_corners))),
    "dinov2_lost_layer_scale": Case(DINOV2, infer, AUTOCAST, FP32, "autocast against float32", bug(
        "one layer scale is missing from the checkpoint",
        Culprit("encoder.layer.2.layer_scale2"), change=lose_a_layer_scale)),
}
# fmt: on
