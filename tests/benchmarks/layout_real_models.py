"""Score msprobe's verdicts on Transformers and Megatron Core themselves, split over gloo processes.

    python tests/benchmarks/layout_real_models.py [CASE ...]

The cases `pretrained_*` load SmolLM2-135M-Instruct from Hugging Face, and with tensors take about 2 GB of disk for each
job. The cases `megatron_*` need `megatron-core`, which `pip install --no-deps` installs well enough. They were written
for Transformers 5.27 and Megatron Core 0.16. Exits with 1 unless every pair is judged rightly.
"""

import importlib
import os
import sys
import warnings
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ.setdefault("MSPROBE_LOG_LEVEL", "3")
os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # Megatron compiles its small functions, which hides their calls
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

from benchmarks.layout_scores import score_from_command_line
from layouts.case import Case, jobs_of
from layouts.cases import faulty, narrow
from layouts.job import Job

PROGRAMS = {
    "pretrained": ("hugging_face", "PretrainedTraining"),
    "pretrained_inference": ("hugging_face", "PretrainedInference"),
    "qwen2": ("hugging_face", "Qwen2Training"),
    "megatron_core": ("megatron_core", "MegatronCoreTraining"),
    "megatron_core_per_token": ("megatron_core", "PerTokenLossTraining"),
}

WHOLE, TP3, INFERENCE = Job("pretrained"), Job("pretrained", tp=3), Job("pretrained_inference")
QWEN2, TP1, TP2 = Job("qwen2"), Job("megatron_core"), Job("megatron_core", tp=2)
SP2, PP2 = replace(TP2, sequence=True), Job("megatron_core", pp=2, micro_batches=2)

# fmt: off
CASES = {
    "pretrained_tp3": Case(TP3, WHOLE),
    "pretrained_tp3_inference": Case(replace(INFERENCE, tp=3), INFERENCE),
    "pretrained_tp3_inference_bf16": Case(narrow(replace(INFERENCE, tp=3)), narrow(INFERENCE)),
    "pretrained_tp3_wrong_shard": faulty(TP3, "rank_2_loads_first_shard", WHOLE, r"layers\.17\.mlp\.up_proj\.", 2),
    "pretrained_tp3_inference_missing_reduction": faulty(
        replace(INFERENCE, tp=3), "plan_leaves_a_partial_sum", INFERENCE,
        r"layers\.11\.self_attn\.(o_proj|LlamaAttention)\."),
    "megatron_tp2": Case(TP2, TP1),
    "megatron_tp2_bf16": Case(narrow(TP2), narrow(TP1)),
    "megatron_sp2": Case(SP2, TP1),
    "megatron_pp2": Case(PP2, TP1),
    "megatron_pp2_virtual": Case(replace(PP2, layers=4, chunks=2), replace(TP1, layers=4)),
    "megatron_tp2_dp2": Case(replace(TP2, dp=2), TP1),
    "megatron_sp2_pp2": Case(replace(PP2, tp=2, sequence=True), TP1),
    "megatron_against_transformers": Case(TP1, QWEN2),
    "megatron_tp2_against_transformers": Case(TP2, QWEN2),
    "megatron_per_token_loss_against_transformers": Case(Job("megatron_core_per_token", dp=2, micro_batches=2), QWEN2),
    "megatron_tp2_fc1_without_stride": faulty(
        TP2, "fc1_split_without_stride", TP1, r"layers\.0\.mlp\.(linear_fc1|gate_proj|up_proj)\."),
    "megatron_tp2_missing_backward_reduction": faulty(
        TP2, "fc1_gradient_not_reduced", TP1, r"layers\.1\.mlp\.(linear_fc1\.\w+|MLP)\.backward"),
    "megatron_sp2_norm_gradient": faulty(
        SP2, "norm_not_marked_as_sequence_parallel", TP1,
        r"layers\.0\.pre_mlp_layernorm\..*(parameters_grad|backward)"),
    "megatron_qkv_not_interleaved": faulty(
        TP2, "qkv_not_interleaved", QWEN2, r"layers\.1\.self_att\w+\.(linear_qkv|[qkv]_proj)\."),
}
# fmt: on


def import_program(job):
    return importlib.import_module(f"benchmarks.real_layouts.{PROGRAMS[job.program][0]}")


def make_program(job):
    from layouts.faults import FAULTS

    module = import_program(job)
    program = getattr(module, PROGRAMS[job.program][1])(job)
    if job.fault:
        (FAULTS | vars(module))[job.fault](program)
    return program


def record(names, root, tasks, level):
    jobs = [job for job in jobs_of(CASES, names) if not all((root / job.name / f"{t}-{level}").exists() for t in tasks)]
    if jobs:
        from layouts.recording import record_jobs

        warnings.filterwarnings("ignore", module="megatron")  # that Apex and Transformer Engine are absent
        warnings.filterwarnings("ignore", category=FutureWarning)  # of the collectives that Megatron calls
        for job in jobs:
            import_program(job)
        record_jobs(jobs, make_program, root, tasks, level)


if __name__ == "__main__":
    score_from_command_line(__doc__, CASES, record)
