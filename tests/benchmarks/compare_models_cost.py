"""What `compare_models` costs on a pretrained model, and what it finds on several.

python tests/benchmarks/compare_models_cost.py [time] [memory] [verdicts] [--models NAME ...]

It needs Transformers, and downloads the models. It exits with 1 if a check fails.
"""

import argparse
import copy
import sys
import time

import torch
import transformers
from torch.utils._pytree import tree_leaves

from msprobe.pytorch import compare_models

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The class, the checkpoint, and the modules that are scaled: an early one, one in the middle and a late one.
MODELS = {
    "distilgpt2": (
        "AutoModelForCausalLM",
        "distilbert/distilgpt2",
        ["transformer.h.0.ln_1", "transformer.h.3.attn", "transformer.h.5.mlp.c_proj"],
    ),
    "smollm2": (
        "AutoModelForCausalLM",
        SMOL,
        ["model.layers.0.self_attn.q_proj", "model.layers.15.mlp", "model.layers.29.mlp.down_proj"],
    ),
    "dinov2": (
        "AutoModel",
        "facebook/dinov2-small",
        ["encoder.layer.0.norm1", "encoder.layer.6.mlp", "encoder.layer.11.mlp.fc2"],
    ),
    "resnet": (
        "AutoModelForImageClassification",
        "microsoft/resnet-18",
        ["resnet.embedder.embedder.convolution", "resnet.encoder.stages.2.layers.0", "classifier.1"],
    ),
}
MOST_TIMES = 10


def load(name, dtype, **options):
    class_name, source, _ = MODELS[name]
    return getattr(transformers, class_name).from_pretrained(source, dtype=dtype, **options).eval()


def batch(name, length):
    if MODELS[name][0] != "AutoModelForCausalLM":
        coarse = torch.randn(1, 3, 14, 14, generator=torch.Generator().manual_seed(0))
        return {"pixel_values": torch.nn.functional.interpolate(coarse, size=112, mode="bicubic")}
    text = argparse.__doc__ * 2
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name][1])
    return {"input_ids": torch.tensor([tokenizer(" ".join(text.split()[:400])).input_ids[:length]])}


def best_seconds(function, repeats):
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        function()
        seconds.append(time.process_time() - start)
    return min(seconds)


def measure_time():
    target, bench = load("smollm2", torch.bfloat16), load("smollm2", torch.float32)
    ratios = {}
    for length in (16, 256):
        inputs, verdicts = batch("smollm2", length), []
        with torch.no_grad():
            bare = best_seconds(lambda: (target(**inputs), bench(**inputs)), 3)  # noqa: B023
        compared = best_seconds(lambda: verdicts.append(compare_models(target, bench, **inputs).verdict), 2)  # noqa: B023
        ratios[length] = compared / bare
        print(f"{length:4} tokens: {compared:5.2f} s against {bare:.2f} s, {ratios[length]:4.1f} times; {verdicts[0]}")
    return ratios[256] <= MOST_TIMES


def peak_bytes(function):
    """Return the most memory that PyTorch's allocator has handed out at one time, beyond what it had before."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak


def bytes_of_module_inputs(model, inputs):
    """Return the size of all distinct tensors that the model's modules are given."""
    given = {}

    def keep(module, args, kwargs):
        given.update({id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)})

    hooks = [module.register_forward_pre_hook(keep, with_kwargs=True) for module in model.modules()]
    with torch.no_grad():
        model(**inputs)
    for hook in hooks:
        hook.remove()
    return sum(tensor.nbytes for tensor in given.values())


def measure_memory():
    inputs, growth = batch("smollm2", 128) | {"use_cache": False}, {}
    for dtype in (torch.bfloat16, torch.float32):
        sizes = []
        for layers in (4, 12):
            bench = load("smollm2", torch.float32, num_hidden_layers=layers)
            target = load("smollm2", dtype, num_hidden_layers=layers)
            peak = peak_bytes(lambda: compare_models(target, bench, **inputs))  # noqa: B023
            sizes.append((peak, bytes_of_module_inputs(bench, inputs)))
        own, needed = ((more - fewer) / 8e6 for fewer, more in zip(*sizes, strict=True))
        growth[dtype] = own / needed
        print(f"{dtype}: {own:.2f} MB more for each layer, whose modules' inputs take {needed:.2f} MB")
    return growth[torch.bfloat16] <= 1


def scale_output(module, args, output):
    return (output[0] * 1.01, *output[1:]) if isinstance(output, tuple) else output * 1.01


def scale_gradient(module, args, kwargs):
    if not args or not args[0].requires_grad:
        return None
    own = args[0].clone()
    own.register_hook(lambda gradient: gradient * 1.01)
    return (own, *args[1:]), kwargs


def check_verdicts(name):
    bench, clean, inputs = load(name, torch.float32), load(name, torch.bfloat16), batch(name, 48)
    if "input_ids" in inputs:
        inputs["labels"] = inputs["input_ids"]
    paths, are_right = MODELS[name][2], []

    def check(label, target, expected, phase):
        comparison = compare_models(target, bench, **inputs, msprobe_backward=phase == "backward")
        calls = {f"Module.{path}.{type(target.get_submodule(path)).__name__}.{phase}.0" for path in expected}
        found = {finding.call for finding in comparison.findings}
        are_right.append(found == calls and (bool(calls) or comparison.verdict == "pass"))
        print(
            f"{name}, {label}: {comparison.verdict}, {len(found & calls)} of {len(calls)} named, "
            f"{len(found - calls)} others"
        )
        if not are_right[-1]:
            print(comparison)

    check("clean, forward and backward", clean, [], "backward")
    target = copy.deepcopy(clean)
    for path in paths:
        target.get_submodule(path).register_forward_hook(scale_output)
    check("three outputs scaled by 1.01", target, paths, "forward")
    clean.get_submodule(paths[-1]).register_forward_pre_hook(scale_gradient, with_kwargs=True)
    check("a gradient scaled by 1.01", clean, paths[-1:], "backward")
    return all(are_right)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["time", "memory", "verdicts"])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # as msprobe measures tensors on one core, CPU time then is the time that passes
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    parts = {
        "time": measure_time,
        "memory": measure_memory,
        "verdicts": lambda: all(list(map(check_verdicts, arguments.models))),
    }
    return 0 if all([parts[part]() for part in arguments.parts]) else 1  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
