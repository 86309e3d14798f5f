"""Measure the time and the memory of comparing a sharded safetensors checkpoint with Megatron's two TP ranks.

    python tests/benchmarks/checkpoint_scale.py [LAYERS ...]

Each layer has 90 MB in bfloat16, and the embedding 262 MB. One weight has its rows reversed, so the time includes
that of explaining a fault. The memory is the peak of the largest process.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WIDTH, HIDDEN, VOCABULARY = 2048, 7296, 64000


def write_checkpoints(folder, layers):
    import torch
    from safetensors.torch import save_file

    (folder / "hf").mkdir()
    ranks = [{}, {}]
    for number in range(layers):
        gate, up, down = (torch.randn(HIDDEN, WIDTH).bfloat16() for _ in range(3))
        down = down.reshape(WIDTH, HIDDEN)
        for rank, model in enumerate(ranks):
            fused = torch.cat([gate.chunk(2)[rank], up.chunk(2)[rank]])
            model[f"decoder.layers.{number}.mlp.linear_fc1.weight"] = fused
            model[f"decoder.layers.{number}.mlp.linear_fc2.weight"] = down.chunk(2, 1)[rank].contiguous()
        parts = {"gate_proj": gate, "up_proj": up if number else up.flip(0), "down_proj": down}
        weights = {f"model.layers.{number}.mlp.{name}.weight": weight for name, weight in parts.items()}
        save_file(weights, folder / f"hf/layer{number}.safetensors")
    embedding = torch.randn(VOCABULARY, WIDTH).bfloat16()
    save_file({"model.embed_tokens.weight": embedding}, folder / "hf/embedding.safetensors")
    for rank, model in enumerate(ranks):
        model["embedding.word_embeddings.weight"] = embedding.chunk(2)[rank].clone()
        (folder / f"megatron/mp_rank_0{rank}").mkdir(parents=True)
        content = {"model": model, "args": argparse.Namespace(tensor_model_parallel_size=2)}
        torch.save(content, folder / f"megatron/mp_rank_0{rank}/model_optim_rng.pt")


def measure(layers):
    with tempfile.TemporaryDirectory() as scratch:
        # In a process of its own, since a child would start with this one's peak of memory.
        subprocess.run([sys.executable, __file__, "--write", scratch, str(layers)], check=True)
        size = sum(file.stat().st_size for file in Path(scratch).rglob("*.*"))
        command = ["/usr/bin/time", "-f", "%M", sys.executable, "-m", "msprobe", "compare", "hf", "megatron"]
        start = time.perf_counter()
        done = subprocess.run([*command, "-o", "out"], cwd=scratch, capture_output=True, text=True)
        seconds, peak = time.perf_counter() - start, int(done.stderr.split()[-1])
    assert "1 weight differs" in done.stdout and "reverse order" in done.stdout, done.stdout
    print(f"{layers} layers: {size / 1e6:,.0f} MB in {seconds:.1f} s, with {peak / 1e3:.0f} MB of memory")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--write"]:
        write_checkpoints(Path(sys.argv[2]), int(sys.argv[3]))
    else:
        for count in sys.argv[1:] or (2, 24):
            measure(int(count))
