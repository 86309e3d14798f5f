"""The set `held_out`: wav2vec 2.0, RoBERTa, MPNet, Flan-T5 and BART.

Stop reading here if you work on the diagnosis. These cases were written without running `msprobe compare` on them,
and they show what to expect on other models only for as long as no rule is made to fit them.
"""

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
from benchmarks.verdicts.pretrained.changes import checkpoint_layers, modules_of, replace_forward, unfuse_layer_norms
from benchmarks.verdicts.pretrained.recording import list_pairs_of
from benchmarks.verdicts.pretrained.workloads import backpropagate, generate, infer, train

list_pairs = partial(list_pairs_of, __name__)

WAV2VEC2 = Architecture(
    "Wav2Vec2ForCTC",
    "facebook/wav2vec2-base-960h",
    inputs.labelled_waveform,
    {"num_hidden_layers": 3, "apply_spec_augment": False, "layerdrop": 0.0},
)
WAV2VEC2_ENCODER = Architecture("Wav2Vec2Model", WAV2VEC2.source, inputs.waveform, WAV2VEC2.config)
ROBERTA = Architecture("RobertaForMaskedLM", "FacebookAI/roberta-base", inputs.sentences, {"num_hidden_layers": 6})
SHORT_ROBERTA = Architecture("RobertaModel", ROBERTA.source, inputs.sentences, {"num_hidden_layers": 3})
MPNET = Architecture("MPNetModel", "sentence-transformers/all-mpnet-base-v2", inputs.sentences)
SHORT_MPNET = Architecture(MPNET.class_name, MPNET.source, inputs.sentences, {"num_hidden_layers": 2})
FLAN = Architecture("T5ForConditionalGeneration", "google/flan-t5-small", inputs.sentences_to_rewrite)
SHORT_FLAN = Architecture(FLAN.class_name, FLAN.source, FLAN.make_batch, {"num_layers": 3, "num_decoder_layers": 2})
BART = Architecture(
    "BartForConditionalGeneration",
    "facebook/bart-large-cnn",
    inputs.sentences_to_rewrite,
    {"encoder_layers": 2, "decoder_layers": 2},
)


def emphasize_treble(batch):
    sound = batch["input_values"]
    return {"input_values": sound - 0.97 * F.pad(sound, (1, -1))}


def trim_first_frame(layer, x):
    return x[:, :, layer.num_pad_remove :]


def group_norm_from_first_tile(correct, x, weight, bias, *rest):
    """For one channel to a group, as in wav2vec 2.0."""
    _, mean, inverse_std = correct(x, weight, bias, *rest)
    variance, tile_mean = torch.var_mean(x[..., :1024].float(), -1, correction=0, keepdim=True)
    result = (x - tile_mean) * torch.rsqrt(variance + rest[-1]) * weight[:, None] + bias[:, None]
    return result.to(x.dtype), mean, inverse_std


def count_positions_from_zero(model) -> None:
    def number_positions(input_ids, padding_idx, cache_length=0):
        mask = input_ids.ne(padding_idx).int()
        return ((torch.cumsum(mask, dim=1).type_as(mask) + cache_length) * mask).long() + 0

    modules_of(model, "RobertaEmbeddings")[0].create_position_ids_from_input_ids = number_positions


def transpose_a_square_weight(model) -> None:
    weight = model.roberta.encoder.layer[4].attention.output.dense.weight
    weight.copy_(weight.T.clone())


def attention_gradient_with_unscaled_keys(correct, gradient, query, *rest, **options):
    for_query, for_key, for_value = correct(gradient, query, *rest, **options)
    return for_query, for_key * query.shape[-1] ** 0.5, for_value


def split_product_with_two_biases(correct, bias, x, weight):
    return correct(2 * bias if x.shape[1] > 2048 else bias, x, weight)


def use_adamw_without_norms(model):
    return torch.optim.AdamW([weight for name, weight in model.named_parameters() if "LayerNorm" not in name], 5e-5)


def swap_gate_and_value(model) -> None:
    for block in modules_of(model.decoder, "T5DenseGatedActDense"):
        block.wi_0.weight, block.wi_1.weight = block.wi_1.weight, block.wi_0.weight


def rsqrt_without_refinement(correct, x):
    """The well-known first guess from the bits of a float32, which is up to 3.4% off."""
    return (0x5F3759DF - (x.float().view(torch.int32) >> 1)).view(torch.float32).to(x.dtype)


def make_cross_attention_causal(model) -> None:
    def hide_later_keys(attention, args, kwargs):
        return args, kwargs | {"attention_mask": None, "is_causal": True}

    for layer in modules_of(model, "BartDecoderLayer"):
        layer.encoder_attn.register_forward_pre_hook(hide_later_keys, with_kwargs=True)


NARROW = "bfloat16 against float32"
HALF = "float16 against float32"
MIXED = "autocast against float32"
SDPA = "sdpa against eager attention"

# fmt: off
CASES = {
    "wav2vec2_1": Case(WAV2VEC2_ENCODER, infer, BF16, FP32, NARROW),
    "wav2vec2_2": Case(WAV2VEC2, backpropagate, PLAIN_KERNELS, FP32, "a CTC loss, plain against vector kernels"),
    "wav2vec2_3": Case(WAV2VEC2, infer, AUTOCAST, EAGER, f"{MIXED}, and {SDPA}"),
    "roberta_1": Case(ROBERTA, infer, FP16, FP32, HALF),
    "roberta_2": Case(SHORT_ROBERTA, backpropagate, FP32, EAGER, f"{SDPA}, with padding"),
    "roberta_3": Case(ROBERTA, infer, FP32.but(change=unfuse_layer_norms), FP32, "unfused against fused layer norms"),
    "mpnet_1": Case(MPNET, infer, BF16_NO_ONEDNN, BF16, "bfloat16 on both sides, without oneDNN against with it"),
    "mpnet_2": Case(SHORT_MPNET, partial(train, steps=3), AUTOCAST, FP32, f"three steps of AdamW, {MIXED}"),
    "flan_1": Case(FLAN, generate, BF16, FP32, f"greedy tokens, {NARROW}"),
    "flan_2": Case(SHORT_FLAN, backpropagate, BF16, FP32, NARROW),
    "bart_1": Case(BART, infer, BF16, EAGER, f"{NARROW}, and {SDPA}"),
    "bart_2": Case(BART, backpropagate, AUTOCAST.but(change=checkpoint_layers, config={"use_cache": False}),
        FP32.but(config={"use_cache": False}), f"{MIXED}, and gradient checkpointing against none"),

    "wav2vec2_4": Case(WAV2VEC2_ENCODER, infer, BF16, FP32, NARROW, bug(
        "the sound went through a pre-emphasis filter",
        Culprit("feature_extractor.conv_layers.0.conv"), Culprit("feature_extractor", "getitem", or_module=False),
        change_batch=emphasize_treble)),
    "wav2vec2_5": Case(WAV2VEC2, infer, AUTOCAST, FP32, MIXED, bug(
        "the positional convolution's spare frame is cut from the start, not the end",
        Culprit("wav2vec2.encoder.pos_conv_embed.padding"),
        change=partial(replace_forward, "Wav2Vec2SamePadLayer", trim_first_frame))),
    "wav2vec2_6": Case(WAV2VEC2_ENCODER, infer, BF16, FP32, NARROW, bug(
        "group norm takes its statistics from the first 1024 frames",
        Culprit("feature_extractor.conv_layers.0.layer_norm"),
        kernel=Kernel("native_group_norm", group_norm_from_first_tile))),
    "roberta_4": Case(ROBERTA, infer, BF16, FP32, NARROW, bug(
        "positions lack their offset past the padding index",
        Culprit("roberta.embeddings", "add"), change=count_positions_from_zero)),
    "roberta_5": Case(ROBERTA, infer, FP16, EAGER, f"{HALF}, and {SDPA}", bug(
        "one square weight was not transposed on conversion",
        Culprit("roberta.encoder.layer.4.attention.output.dense"), change=transpose_a_square_weight)),
    "roberta_6": Case(SHORT_ROBERTA, backpropagate, AUTOCAST, FP32, MIXED, bug(
        "attention's backward leaves the scale out of the keys' gradient",
        Culprit("encoder.layer.2.attention.self", "scaled_dot_product", "backward"),
        kernel=Kernel("_scaled_dot_product_flash_attention_for_cpu_backward", attention_gradient_with_unscaled_keys))),
    "mpnet_3": Case(MPNET, infer, BF16, FP32, NARROW, bug(
        "a long product is split in two, and each half adds the bias",
        Culprit("encoder.layer.0.output.dense"), kernel=Kernel("addmm", split_product_with_two_biases))),
    "mpnet_4": Case(SHORT_MPNET, train, PLAIN_KERNELS, FP32, "plain against vector kernels", bug(
        "the optimizer was not given the layer norms' parameters", make_optimizer=use_adamw_without_norms)),
    "flan_3": Case(FLAN, generate, BF16, FP32, f"greedy tokens, {NARROW}", bug(
        "the two halves of the decoder's gated blocks are swapped",
        Culprit("decoder.block.0.layer.2.DenseReluDense.wi_0"), change=swap_gate_and_value)),
    "flan_4": Case(SHORT_FLAN, infer, FP32, EAGER, SDPA, bug(
        "rsqrt is not refined after its first guess",
        Culprit("encoder.block.0.layer.0.layer_norm", "rsqrt"), kernel=Kernel("rsqrt", rsqrt_without_refinement))),
    "bart_3": Case(BART, infer, BF16, FP32, NARROW, bug(
        "the config scales the embeddings, which this model does not",
        Culprit("model.encoder.embed_tokens", "mul"), config={"scale_embedding": True})),
    "bart_4": Case(BART, infer, FP16, FP32, HALF, bug(
        "cross-attention is causal",
        Culprit("model.decoder.layers.0.encoder_attn", "scaled_dot_product"), change=make_cross_attention_causal)),
}
# fmt: on
