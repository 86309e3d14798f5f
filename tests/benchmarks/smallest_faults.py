"""Measures how small a fault msprobe finds in pretrained models: with two dumps, with a control, and in isolation.

python tests/benchmarks/smallest_faults.py isolation [MODEL ...]     # faults of 1% in bfloat16, forward and backward
python tests/benchmarks/smallest_faults.py table                     # the table in docs/causes.md

A fault scales a module's result, or only the gradient that it passes back. The bench runs in float32. The
models come from Hugging Face.
"""

import argparse
import copy
import logging
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

import msprobe
from msprobe.pytorch import PrecisionDebugger

TEXT = "The lighthouse keeper climbed the stairs at dusk, lit the lamp, and wrote the weather into his book."


class Subject(NamedTuple):
    checkpoint: str
    places: tuple[str, str, str]  # an early, a middle and a late module


SUBJECTS = {
    "distilgpt2": Subject(
        "distilbert/distilgpt2", ("transformer.h.0.attn.c_attn", "transformer.h.2.mlp.act", "transformer.h.5.ln_2")
    ),
    "smollm2": Subject(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        ("model.layers.0.self_attn.q_proj", "model.layers.11.mlp.down_proj", "model.layers.29.input_layernorm"),
    ),
    "resnet": Subject(
        "microsoft/resnet-50",
        (
            "resnet.encoder.stages.0.layers.0.layer.0.convolution",
            "resnet.encoder.stages.2.layers.1.layer.1.normalization",
            "resnet.encoder.stages.3.layers.2.layer.2.convolution",
        ),
    ),
}
SIZES = (1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 5e-3, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.5)


class Runs:
    """One model, its bench, and recordings of it with faults."""

    def __init__(self, subject: Subject, folder: Path, task: str, level: str, has_backward: bool) -> None:
        self.subject, self.folder, self.task, self.level, self.has_backward = subject, folder, task, level, has_backward
        if "resnet" in subject.checkpoint:
            self.model = transformers.AutoModelForImageClassification.from_pretrained(subject.checkpoint)
            waves = torch.randn(1, 3, 12, 12, generator=torch.Generator().manual_seed(0))
            self.inputs = {"pixel_values": torch.nn.functional.interpolate(waves, 96, mode="bicubic")}
            self.inputs["labels"] = torch.tensor([437])
        else:
            self.model = transformers.AutoModelForCausalLM.from_pretrained(subject.checkpoint, dtype=torch.float32)
            tokens = transformers.AutoTokenizer.from_pretrained(subject.checkpoint)(TEXT, return_tensors="pt").input_ids
            self.inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
        self.bench = folder / "bench"
        if not self.bench.exists():
            self.record("bench", torch.float32, {}, task="tensor")

    def record(self, name, dtype, faults, is_in_backward=False, task=None, **options) -> Path:
        model = copy.deepcopy(self.model).eval()
        for parameter in model.parameters():  # as `from_pretrained` does, which leaves the rotary angles in float32
            parameter.data = parameter.data.to(dtype)
        if "resnet" in self.subject.checkpoint:
            model.to(dtype)
        for path, factor in faults.items():
            plant_fault(model.get_submodule(path), factor, is_in_backward)
        inputs = {key: x.to(dtype) if key == "pixel_values" else x for key, x in self.inputs.items()}
        shutil.rmtree(path := self.folder / name, ignore_errors=True)
        debugger = PrecisionDebugger(task=task or self.task, dump_path=path, level=self.level, **options)
        with torch.set_grad_enabled(self.has_backward), debugger.start(model):
            loss = model(**inputs).loss
            if self.has_backward:
                loss.backward()
        debugger.close()
        return path

    def compare(self, dtype, faults, is_in_backward=False, is_isolated=False, **options):
        isolation = {"isolate": self.bench} if is_isolated else {}
        target = self.record("target", dtype, faults, is_in_backward, **isolation)
        return msprobe.compare(target, self.bench, jobs=1, **options)


def plant_fault(module: torch.nn.Module, factor: float, is_in_backward: bool) -> None:
    forward = module.forward

    def faulty(x):
        if not is_in_backward:
            return forward(x) * factor
        x = x.view_as(x)
        x.register_hook(lambda gradient: gradient * factor)
        return forward(x)

    module.forward = faulty


def is_named(finding, path: str, is_in_backward: bool = False) -> bool:
    names = (finding.call, *finding.modules[-1:])
    return (".backward" in finding.call) == is_in_backward and any(name.startswith(f"Module.{path}.") for name in names)


def measure_isolation(runs: Runs, is_brief: bool) -> None:
    places = runs.subject.places
    cases = [((), False)]
    for is_in_backward in (False, True):
        cases += [*([] if is_brief else [((path,), is_in_backward) for path in places]), (places, is_in_backward)]
    for paths, is_in_backward in cases:
        result = runs.compare(torch.bfloat16, dict.fromkeys(paths, 1.01), is_in_backward, is_isolated=True)
        named = sum(any(is_named(each, path, is_in_backward) for each in result.findings) for path in paths)
        false = [each for each in result.findings if not any(is_named(each, path, is_in_backward) for path in paths)]
        what = f"{'backward' if is_in_backward else 'forward'} {', '.join(paths)}" if paths else "clean"
        print(f"  {result.verdict:8}named {named} of {len(paths)}, {len(false)} other findings: {what}", flush=True)
        for finding in false[:5]:
            print(f"      {finding.call}: {finding.message}")


def measure_table(runs: Runs) -> None:
    """Print the smallest of `SIZES` from which a fault in the middle module is the first finding."""
    path = runs.subject.places[1]
    print(f"  the fault scales the result of {path}")
    for dtype in (torch.float32, torch.bfloat16):
        control = runs.record("control", torch.float32, {}, jitter=str(dtype).removeprefix("torch."))
        ways = {"two dumps": {}, "with a control": {"control": control}, "in isolation": {"is_isolated": True}}
        for way, options in ways.items():
            low, high = 0, len(SIZES)
            while low < high:
                middle = (low + high) // 2
                findings = runs.compare(dtype, {path: 1 + SIZES[middle]}, **options).findings
                low, high = (low, middle) if findings and is_named(findings[0], path) else (middle + 1, high)
            smallest = f"{SIZES[low]:g}" if low < len(SIZES) else "none"
            clean = runs.compare(dtype, {}, **options)
            print(
                f"  {dtype!s:16}{way:16}smallest fault {smallest:8}clean pair: {clean.verdict}",
                *clean.controls,
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("isolation", "table"))
    parser.add_argument("models", nargs="*", help=f"of {', '.join(SUBJECTS)}")
    parser.add_argument("--task", choices=("tensor", "statistics"), default="tensor", help="of the target")
    parser.add_argument("--level", choices=("L0", "mix"), default="L0")
    parser.add_argument("--brief", action="store_true", help="leave out the runs with a single fault")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep and reuse the recordings of the benches")
    arguments = parser.parse_args()
    logging.getLogger("msprobe").setLevel(logging.WARNING)
    is_table = arguments.what == "table"
    for name in arguments.models or (["distilgpt2"] if is_table else SUBJECTS):
        print(f"{name}, task {arguments.task}, level {arguments.level}", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(arguments.keep or scratch, f"{arguments.what}-{name}-{arguments.level}")
            runs = Runs(SUBJECTS[name], folder, arguments.task, arguments.level, has_backward=not is_table)
            if is_table:
                measure_table(runs)
            else:
                measure_isolation(runs, arguments.brief)


if __name__ == "__main__":
    main()
