"""Compare an accelerator with the CPU on real architectures: no false alarm, and a planted fault named first.

    python tests/benchmarks/device_against_cpu.py DEVICE [MODEL ...]      # cuda, npu or stand-in

Each model is built from a small config with random weights, so nothing is downloaded. It makes one forward and one
backward pass on each side, from a batch that starts on the host. Exits with 1 unless every pair is judged rightly.
"""

import argparse
import copy
import itertools
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
os.environ.setdefault("MSPROBE_LOG_LEVEL", "3")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

import torch
import transformers as hf

import msprobe
from msprobe.pytorch import PrecisionDebugger

SIZES = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {"vocab_size": 1000, **SIZES}
DECODER = {"num_key_value_heads": 2, "use_cache": False, **TEXT}
MODELS = {
    "llama": (hf.AutoModelForCausalLM, hf.LlamaConfig(**DECODER)),
    "gpt2": (hf.AutoModelForCausalLM, hf.GPT2Config(vocab_size=1000, n_embd=256, n_layer=2, n_head=4, use_cache=False)),
    "bert": (hf.AutoModelForMaskedLM, hf.BertConfig(**TEXT)),
    "vit": (hf.AutoModelForImageClassification, hf.ViTConfig(image_size=96, patch_size=8, num_labels=10, **SIZES)),
    "resnet": (
        hf.AutoModelForImageClassification,
        hf.ResNetConfig(depths=[1, 1], hidden_sizes=[64, 128], num_labels=10),
    ),
}
# By name: the dtype, the attention of transformers, and whether TF32 or HF32 is on. PyTorch picks its flash attention
# for bfloat16 wherever the device and the mask allow it.
MODES = {
    "float32": (torch.float32, "eager", False),
    "tf32": (torch.float32, "sdpa", True),
    "bfloat16": (torch.bfloat16, "eager", False),
    "flash": (torch.bfloat16, "sdpa", False),
}


def batch_for(config, dtype):
    generator = torch.Generator().manual_seed(1)
    if not hasattr(config, "vocab_size"):
        return {"pixel_values": torch.randn(4, 3, 96, 96, generator=generator).to(dtype), "labels": torch.arange(4)}
    tokens = torch.randint(1000, (2, 128), generator=generator)
    return {"input_ids": tokens, "labels": tokens.clone()}


def allow_reduced_precision(is_on):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = is_on
    if hasattr(getattr(torch, "npu", None), "matmul"):
        torch.npu.matmul.allow_hf32 = torch.npu.conv.allow_hf32 = is_on


def build(name, mode, device):
    (kind, config), (dtype, attention, _) = MODELS[name], MODES[mode]
    torch.manual_seed(0)
    options = {} if name == "resnet" else {"attn_implementation": attention}
    model = kind.from_config(copy.deepcopy(config), **options).to(device, dtype).eval()  # devices drop out differently
    model.tie_weights()
    return model


def plant_fault(model):
    """Make the last weighted layer but two read half of its weight as zeros. Return the module's path."""
    layers = [item for item in model.named_modules() if getattr(getattr(item[1], "weight", None), "ndim", 0) > 1]
    path, layer = layers[-3]
    with torch.no_grad():
        layer.weight[::2] = 0
    return path


def record(model, batch, task, folder):
    device = next(model.parameters()).device
    with PrecisionDebugger(task=task, level="mix", dump_path=folder).start(model):
        model(**{key: value.to(device) for key, value in batch.items()}).loss.backward()
    PrecisionDebugger.close()
    model.zero_grad()
    return folder


def judge(name, mode, task, device, folder):
    """Return whether the clean pair is no error, whether the fault is named, and a line that says so."""
    batch = batch_for(MODELS[name][1], MODES[mode][0])
    allow_reduced_precision(False)
    bench = record(build(name, mode, "cpu"), batch, task, folder / "bench")
    allow_reduced_precision(MODES[mode][2])
    model = build(name, mode, device)
    clean = msprobe.compare(record(model, batch, task, folder / "clean"), bench)
    path = plant_fault(model)
    faulty = msprobe.compare(record(model, batch, task, folder / "faulty"), bench)
    first = faulty.findings[0] if faulty.findings else None
    is_named = first is not None and any(f".{path}." in each for each in (first.call, *first.modules))
    line = f"clean: {clean.verdict.value:8} fault: {'named' if is_named else f'NOT NAMED, but {first and first.call}'}"
    alarms = [f"\n    {finding.call}: {finding.reason}" for finding in clean.findings[:3]]
    return clean.verdict != "error", is_named, line + "".join(alarms)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    arguments = parser.parse_args()
    if arguments.device == "stand-in":
        import stand_in_device

        stand_in_device.install()
    elif arguments.device.startswith("npu"):
        import torch_npu  # noqa: F401
    device = torch.device("npu" if arguments.device == "stand-in" else arguments.device)
    print(getattr(torch, device.type).get_device_name(), f"against the CPU, with transformers {hf.__version__}")
    outcomes = []
    for name, mode, task in itertools.product(arguments.models or MODELS, MODES, ("statistics", "tensor")):
        with tempfile.TemporaryDirectory() as folder:
            *outcome, line = judge(name, mode, task, device, Path(folder))
        print(f"{name:8}{mode:10}{task:12}{line}", flush=True)
        outcomes.append(outcome)
    quiet, named = map(sum, zip(*outcomes, strict=True))
    print(f"false alarms {len(outcomes) - quiet} of {len(outcomes)}; named first {named} of {len(outcomes)}")
    return not quiet == named == len(outcomes)


if __name__ == "__main__":
    sys.exit(main())
