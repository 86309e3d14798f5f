"""What all of Megatron's formats share: the names of the weights, and the `args` that a training saves with them."""

import re
from collections.abc import Mapping

from msprobe.formats.checkpoints.contents import Checkpoint, Heads

STATE_NOTE = "of a Megatron checkpoint only the model's weights are compared, and not the optimizer's state"

# Transformer Engine fuses each norm into the projection after it, and all experts into one module.
_TRANSFORMER_ENGINE = (
    (r"self_attention\.linear_qkv\.layer_norm_", "input_layernorm."),
    (r"mlp\.linear_fc1\.layer_norm_", "pre_mlp_layernorm."),
    (r"linear_(q|kv)_up_proj\.layer_norm_", r"\1_layernorm."),
    (r"experts\.(linear_fc[12]\.(?:weight|bias))([0-9]+)$", r"experts.local_experts.\2.\1"),
)
_OLDER = (
    (r"^language_model\.encoder\.", "decoder."),
    (r"^language_model\.", ""),
    (r"^word_embeddings_for_head\.", "output_layer."),
    (r"\.query_key_value\.", ".linear_qkv."),
    (r"attention\.dense\.", "attention.linear_proj."),
    (r"\.dense_h_to_4h\.", ".linear_fc1."),
    (r"\.dense_4h_to_h\.", ".linear_fc2."),
    (r"\.input_norm\.", ".input_layernorm."),
    (r"\.post_attention_(layer)?norm\.", ".pre_mlp_layernorm."),
    (r"\.final_norm\.", ".final_layernorm."),
    (r"\.mlp\.local_experts\.", ".mlp.experts.local_experts."),
)


def core_name(name: str) -> str:
    """Return the name that a weight of any Megatron model has in Megatron Core's own layers."""
    for pattern, replacement in _OLDER:
        name = re.sub(pattern, replacement, name)
    return without_transformer_engine(name)


def without_transformer_engine(name: str) -> str:
    for pattern, replacement in _TRANSFORMER_ENGINE:
        name = re.sub(pattern, replacement, name)
    return name


def add_arguments(checkpoint: Checkpoint, arguments: Mapping[str, object]) -> None:
    """Keep what the training's `args` say about the forms of the weights."""
    queries, vocabulary = arguments.get("num_attention_heads"), arguments.get("vocab_size")
    # Without `--group-query-attention`, `num_query_groups` keeps its default of 1 and means nothing.
    is_grouped = arguments.get("group_query_attention", True) and arguments.get("num_query_groups")
    checkpoint.heads = Heads.if_valid(queries, arguments["num_query_groups"] if is_grouped else queries)
    checkpoint.vocabulary = vocabulary if type(vocabulary) is int else None
    checkpoint.pads_vocabulary = True
    checkpoint.notes.append(STATE_NOTE)
