"""One small Llama, saved in each format of checkpoint. The Megatron forms are cut here, apart from msprobe's code."""

import argparse
import json
import re
import warnings
from itertools import product

import torch
from safetensors.torch import save_file

WIDTH, HIDDEN, HEADS, KEY_HEADS, HEAD, VOCABULARY, LAYERS, EXPERTS = 16, 24, 8, 4, 4, 50, 4, 4
EMBEDDING, HEAD_WEIGHT = "model.embed_tokens.weight", "lm_head.weight"
_MLP = {"gate_proj": (HIDDEN, WIDTH), "up_proj": (HIDDEN, WIDTH), "down_proj": (WIDTH, HIDDEN)}


def llama(has_experts=False):
    shapes = {EMBEDDING: (VOCABULARY, WIDTH), "model.norm.weight": (WIDTH,), HEAD_WEIGHT: (VOCABULARY, WIDTH)}
    mlp = {f"mlp.{name}": shape for name, shape in _MLP.items()}
    if has_experts:
        mlp = {f"mlp.experts.{number}.{name}": shape for number in range(EXPERTS) for name, shape in _MLP.items()}
        mlp["mlp.gate"] = EXPERTS, WIDTH
    layer = mlp | {
        "self_attn.q_proj": (HEADS * HEAD, WIDTH),
        "self_attn.k_proj": (KEY_HEADS * HEAD, WIDTH),
        "self_attn.v_proj": (KEY_HEADS * HEAD, WIDTH),
        "self_attn.o_proj": (WIDTH, HEADS * HEAD),
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
    }
    shapes |= {f"model.layers.{n}.{name}.weight": shape for n in range(LAYERS) for name, shape in layer.items()}
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) / 10 for name, shape in shapes.items()}


def fused(weights, attention=("q_proj", "k_proj", "v_proj"), mlp=("gate_proj", "up_proj"), groups=1):
    """As Phi-3 has them, or with `groups` in Megatron's order."""
    weights = dict(weights)
    for parts, whole, count in ((attention, "qkv_proj", groups), (mlp, "gate_up_proj", 1)):
        for name in [name for name in weights if f".{parts[0]}." in name]:
            own = [weights.pop(name.replace(parts[0], part)).reshape(count, -1, WIDTH) for part in parts]
            weights[name.replace(parts[0], whole)] = torch.cat(own, 1).reshape(-1, WIDTH)
    return weights


def as_megatron(weights, groups=KEY_HEADS):
    """The whole model under Megatron Core's names, with its vocabulary padded to 64."""
    names = {
        "model.embed_tokens": "embedding.word_embeddings",
        "model.layers": "decoder.layers",
        "model.norm": "decoder.final_layernorm",
        "lm_head": "output_layer",
        "self_attn.qkv_proj": "self_attention.linear_qkv",
        "self_attn.o_proj": "self_attention.linear_proj",
        "post_attention_layernorm": "pre_mlp_layernorm",
        "gate_up_proj": "linear_fc1",
        "down_proj": "linear_fc2",
        "mlp.experts": "mlp.experts.local_experts",
        "mlp.gate.": "mlp.router.",
    }
    renamed = {}
    for name, tensor in fused(weights, groups=groups).items():
        if name in (EMBEDDING, HEAD_WEIGHT):
            tensor = torch.cat([tensor, torch.arange((64 - VOCABULARY) * WIDTH).reshape(-1, WIDTH).to(tensor)])
        for old, new in names.items():
            name = name.replace(old, new)
        renamed[name] = tensor
    return renamed


def save_safetensors(path, weights):
    save_file({name: tensor.clone().contiguous() for name, tensor in weights.items()}, path.with_suffix(".safetensors"))
    return path.with_suffix(".safetensors")


def save_pt(path, content):
    torch.save(content, path.with_suffix(".pt"))
    return path.with_suffix(".pt")


def save_shards(path, weights, stem="model", suffix=".safetensors", has_index=True):
    path.mkdir()
    files = {name: f"{stem}-{number % 3 + 1:05}-of-00003{suffix}" for number, name in enumerate(weights)}
    for file in set(files.values()):
        own = {name: weights[name].clone() for name in weights if files[name] == file}
        (save_file if suffix == ".safetensors" else torch.save)(own, path / file)
    if has_index:
        (path / f"{stem}{suffix}.index.json").write_text(json.dumps({"weight_map": files}))
    return path


def save_distributed(path, content):
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is only one process
        dcp.save_state_dict(content, dcp.FileSystemWriter(path), no_dist=True)
    return path


def save_torch_dist(path, weights):
    """Layers and experts are stacked, and the norms have Transformer Engine's names."""
    stacks = {}
    for name, tensor in as_megatron(weights).items():
        name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
        stacks.setdefault(re.sub(r"\.\d+\.", ".", name).replace("local_experts", "experts"), []).append(tensor)
    content = {name: torch.stack(own) if "layers" in name else own[0] for name, own in stacks.items()}
    content |= {name: own.unflatten(0, (LAYERS, EXPERTS)) for name, own in content.items() if "experts" in name}
    save_distributed(path, content | {"optimizer.state.exp_avg.embedding.word_embeddings.weight": torch.ones(3)})
    torch.save({"args": _arguments()}, path / "common.pt")
    return path


def save_ranks(path, whole, tp=1, pp=1, vpp=1, ep=1, change=lambda folder, model: None):
    """Save what `as_megatron` gave. `change` may alter each rank's state dict."""
    per_chunk, per_rank = LAYERS // (pp * vpp), EXPERTS // ep
    sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp, "expert_model_parallel_size": ep}
    for t, p, e in product(range(tp), range(pp), range(ep)):
        folder = path / "iter_0000010" / (f"mp_rank_{t:02}" + f"_{p:03}" * (pp > 1) + f"_{e:03}" * (ep > 1))
        content = {"args": _arguments(**sizes), "iteration": 10, "optimizer": {"state": torch.rand(3)}}
        for chunk in range(vpp):
            stage, model = chunk * pp + p, {"decoder.linear._extra_state": None}
            for name, tensor in whole.items():
                layer, expert = (re.search(rf"{word}\.(\d+)", name) for word in ("layers", "local_experts"))
                home = int(layer[1]) // per_chunk if layer else 0 if "embedding" in name else pp * vpp - 1
                if home == stage and not (expert and int(expert[1]) // per_rank != e):
                    name = name.replace(layer[0], f"layers.{int(layer[1]) % per_chunk}") if layer else name
                    name = name.replace(expert[0], f"local_experts.{int(expert[1]) % per_rank}") if expert else name
                    model[name] = _shard(name, tensor, t, tp).clone()
            change(folder.name, model)
            content[f"model{chunk}" if vpp > 1 else "model"] = model
        folder.mkdir(parents=True)
        torch.save(content, folder / "model_optim_rng.pt")
    (path / "latest_checkpointed_iteration.txt").write_text("10\n")
    return path


def _shard(name, tensor, rank, size):
    if "linear_fc1" in name:
        return torch.cat([half.chunk(size)[rank] for half in tensor.chunk(2)])
    if "linear_proj" in name or "linear_fc2" in name:
        return tensor.chunk(size, 1)[rank]
    return tensor if "norm" in name or "router" in name else tensor.chunk(size)[rank]


def _arguments(**sizes):
    heads = {"num_attention_heads": HEADS, "num_query_groups": KEY_HEADS, "group_query_attention": True}
    return argparse.Namespace(**heads, **sizes, swiglu=True, params_dtype=torch.float32)
