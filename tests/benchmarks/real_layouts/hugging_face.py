"""Training steps of Transformers' models."""

import torch
from layouts.batches import IGNORED, PAD, collate, draw_sequences
from layouts.faults import overwrite
from layouts.model import HEAD, HEADS, HIDDEN, KEY_HEADS, VOCABULARY, WIDTH
from layouts.program import Program
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config, Qwen2ForCausalLM
from transformers.distributed import DistributedConfig

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"  # 9 heads and 3 key heads, so it splits over 3 ranks
TEXTS = ["The river rose in the night, and by morning the lower fields were under water.", "Seven is a prime number."]
SAMPLE_STRIDE = 101  # the truth is checked on these elements of each gradient


class Qwen2Training(Program):
    """The architecture of tests/layouts/model.py, with its weights."""

    def build(self, checkpoint):
        config = Qwen2Config(
            vocab_size=VOCABULARY,
            hidden_size=WIDTH,
            intermediate_size=HIDDEN,
            num_hidden_layers=self.job.layers,
            num_attention_heads=HEADS,
            num_key_value_heads=KEY_HEADS,
            head_dim=HEAD,
            rms_norm_eps=1e-5,
        )
        model = Qwen2ForCausalLM(config)
        model.load_state_dict(checkpoint, assign=True)
        return [model]

    def load_data(self, step):
        ids = collate(draw_sequences(step), "right")["input_ids"]
        return {"input_ids": ids, "attention_mask": (ids != PAD).long()}

    def run(self, batch):
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)
        loss = self.models[0](**batch, labels=labels, use_cache=False).loss
        loss.backward()
        return loss.detach()

    def results(self, loss):
        return [*self.gradients(), ("loss", torch.arange(1), loss[None])]


class PretrainedTraining(Qwen2Training):
    def __init__(self, job):
        split = {"distributed_config": DistributedConfig(tp_size=job.tp, tp_plan="auto")} if job.tp > 1 else {}
        model = AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=getattr(torch, job.dtype), **split)
        self.job, self.models = job, [model.train()]

    def load_data(self, step):
        return dict(AutoTokenizer.from_pretrained(PRETRAINED)(TEXTS, padding=True, return_tensors="pt"))

    def gradients(self):
        for name, parameter in self.models[0].named_parameters():
            whole = parameter.grad.full_tensor() if isinstance(parameter.grad, DTensor) else parameter.grad
            places = torch.arange(0, whole.numel(), SAMPLE_STRIDE if whole.ndim > 1 else 1)
            yield f"gradient of {name}", places, whole.flatten()[places]


class PretrainedInference(PretrainedTraining):
    """Without gradients, Transformers computes on the local tensors and calls the collectives itself."""

    @torch.no_grad()
    def run(self, batch):
        return self.models[0].eval()(**batch).logits[batch["attention_mask"].bool()].flatten()

    def results(self, logits):
        places = torch.arange(0, len(logits), SAMPLE_STRIDE)
        return [("logits", places, logits[places])]


def rank_2_loads_first_shard(program):
    weight = program.models[0].get_parameter("model.layers.17.mlp.up_proj.weight")
    first = weight.full_tensor().chunk(program.job.tp)[0]
    if torch.distributed.get_rank() == 2:
        overwrite(weight, first)


def plan_leaves_a_partial_sum(program):
    layer = program.models[0].get_submodule("model.layers.11.self_attn.o_proj")
    layer.forward = lambda x: torch.nn.functional.linear(x, layer.weight.to_local())
