"""The names that Hugging Face, vLLM and Megatron have for the same modules, and the file that extends them."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from msprobe.config.spelling import require_known_keys
from msprobe.core.errors import UserError
from msprobe.core.files.reading import PathLike, user_path

_VERSION = 1
_EXAMPLE = "write `version: 1`, and lines such as `names: {wo: o_proj}` or `fused: {wqkv: [q_proj, k_proj, v_proj]}`"


class ModuleNames(NamedTuple):
    """`names` maps one name of a path to its usual spelling, or to nothing. `fused` lists a module's parts in order."""

    names: Mapping[str, str]
    fused: Mapping[str, tuple[str, ...]]

    def usual_path(self, path: str) -> str:
        return ".".join(filter(None, (self.names.get(name, name) for name in path.split("."))))


BUILT_IN = ModuleNames(
    {
        # These only hold other modules.
        **dict.fromkeys(("model", "base_model", "language_model", "transformer", "decoder", "embedding"), ""),
        # Megatron
        "word_embeddings": "embed_tokens",
        "self_attention": "self_attn",
        "linear_qkv": "qkv_proj",
        "query_key_value": "qkv_proj",
        "q_layernorm": "q_norm",
        "k_layernorm": "k_norm",
        "linear_proj": "o_proj",
        "pre_mlp_layernorm": "post_attention_layernorm",
        "router": "gate",
        "local_experts": "",
        "linear_fc1": "gate_up_proj",
        "linear_fc2": "down_proj",
        "final_layernorm": "norm",
        "output_layer": "lm_head",
        # vLLM applies the weight of `lm_head` in this module, and never calls that one.
        "logits_processor": "lm_head",
    },
    {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")},
)


def load_module_names(given: PathLike | Mapping[str, Any] | None) -> ModuleNames:
    """Return the built-in table, extended by a YAML file or by what such a file would hold."""
    if given is None:
        return BUILT_IN
    source = "module_names"
    content: object = given
    if isinstance(given, str | os.PathLike):
        from msprobe.config.yaml_file import load_yaml

        source, content = os.fspath(given), load_yaml(user_path(given), as_text=True)
    if not isinstance(content, Mapping):
        raise UserError(f"{source} holds no mapping", _EXAMPLE)
    require_known_keys(content, ("version", "names", "fused"), source)
    if str(content.get("version", _VERSION)).strip() != str(_VERSION):
        raise UserError(f"{source} has version {content['version']!s:.40}, and this msprobe reads version 1", _EXAMPLE)
    names, fused = (content.get(key) or {} for key in ("names", "fused"))
    if not (isinstance(names, Mapping) and all(isinstance(usual, str | None) for usual in names.values())):
        raise UserError(f'{source}: "names" must give one name, or nothing, for each name', _EXAMPLE)
    if not (isinstance(fused, Mapping) and all(map(_lists_parts, fused.values()))):
        raise UserError(f'{source}: "fused" must list two or more names for each fused module', _EXAMPLE)
    if dotted := next((name for name in (*names, *fused) if "." in str(name)), None):
        raise UserError(f'{source}: "{dotted!s:.100}" is a path, and a key must be one name of a path', _EXAMPLE)
    return ModuleNames(
        {**BUILT_IN.names, **{str(name).strip(): (usual or "").strip() for name, usual in names.items()}},
        {
            **BUILT_IN.fused,
            **{str(name).strip(): tuple(part.strip() for part in parts) for name, parts in fused.items()},
        },
    )


def _lists_parts(parts: object) -> bool:
    return isinstance(parts, list | tuple) and len(parts) > 1 and all(isinstance(part, str) for part in parts)
