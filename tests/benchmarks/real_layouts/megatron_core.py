"""A training step of Megatron Core's `GPTModel`, under its own schedules and `DistributedDataParallel`."""

import functools
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from layouts.batches import IGNORED, LENGTH, LENGTHS
from layouts.faults import find
from layouts.groups import Group
from layouts.megatron_style import MegatronTraining
from layouts.model import HEAD, HEADS, HIDDEN, KEY_HEADS, VOCABULARY, WIDTH
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models import backends
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.pipeline_parallel import get_forward_backward_func, schedules
from megatron.core.tensor_parallel.random import initialize_rng_tracker
from megatron.core.transformer import TransformerConfig, transformer_block


class TorchOnHost:
    """Stands for `torch` in a module that says `torch.zeros(..., device="cuda")`."""

    def __getattr__(self, name):
        return getattr(torch, name)

    def zeros(self, *size, device=None, **options):
        return torch.zeros(*size, **options)


class RMSNorm(torch.nn.RMSNorm):
    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps)
        self.weight.sequence_parallel = config.sequence_parallel


def adapt_to_host(job):
    """All that is changed in Megatron for it to run on a CPU. Its `torch.compile` is turned off by the script."""
    torch.cuda.current_device = lambda: "cpu"
    schedules.torch = TorchOnHost()
    initialize_rng_tracker(inference_rng_tracker=True)  # Megatron's own tracker without CUDA state; there is no dropout
    if job.sequence:  # Megatron's norm without Apex or Transformer Engine refuses it
        backends.WrappedTorchNorm = gpt_layer_specs.LNImpl = transformer_block.LayerNormImpl = RMSNorm


class MegatronCoreTraining(MegatronTraining):
    """The weights are those that `build` puts into the imitation of Megatron, whose names are the same."""

    calculates_per_token_loss = False

    def __init__(self, job):
        adapt_to_host(job)
        self.job, self.groups = job, self.make_groups(job)
        self.config = self.make_config()
        self.chunks = [self.make_chunk(number) for number in range(job.chunks)]
        for chunk, imitation in zip(self.chunks, self.build(self.make_checkpoint(job)), strict=True):
            for name, parameter in chunk.named_parameters():
                parameter.data.copy_(imitation.get_parameter(name))
        reduction = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
        self.models = [DistributedDataParallel(self.config, reduction, chunk) for chunk in self.chunks]

    def make_groups(self, job):
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        if not parallel_state.is_initialized():
            parallel_state.initialize_model_parallel(job.tp, job.pp, job.chunks if job.chunks > 1 else None)
        return SimpleNamespace(
            tp=Group(parallel_state.get_tensor_model_parallel_group()),
            pp=Group(parallel_state.get_pipeline_model_parallel_group()),
            dp=Group(parallel_state.get_data_parallel_group()),
            cp=Group(),
        )

    def make_config(self):
        job, dtype = self.job, getattr(torch, self.job.dtype)
        return TransformerConfig(
            num_layers=job.layers,
            hidden_size=WIDTH,
            ffn_hidden_size=HIDDEN,
            num_attention_heads=HEADS,
            num_query_groups=KEY_HEADS,
            kv_channels=HEAD,
            normalization="RMSNorm",
            gated_linear_unit=True,
            activation_func=F.silu,
            add_bias_linear=False,
            add_qkv_bias=True,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            use_cpu_initialization=True,
            params_dtype=dtype,
            pipeline_dtype=dtype,
            bf16=dtype == torch.bfloat16,
            tensor_model_parallel_size=job.tp,
            sequence_parallel=job.sequence,
            pipeline_model_parallel_size=job.pp,
            virtual_pipeline_model_parallel_size=job.chunks if job.chunks > 1 else None,
            batch_p2p_comm=False,
            calculate_per_token_loss=self.calculates_per_token_loss,
            finalize_model_grads_func=finalize_model_grads,
        )

    def make_chunk(self, number):
        job, stage = self.job, self.stages[number]
        model = GPTModel(
            self.config,
            gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm"),
            VOCABULARY,
            LENGTH,
            pre_process=stage == 0,
            post_process=stage == job.pp * job.chunks - 1,
            position_embedding_type="rope",
            vp_stage=number if job.chunks > 1 else None,
        )
        return model.to(self.config.params_dtype)

    def forward_step(self, batches, model):
        batch, mask = next(batches), torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
        loss_mask = batch["labels"] != IGNORED
        losses = model(batch["input_ids"], batch["position_ids"], mask, labels=batch["labels"].clamp(min=0))
        return losses, functools.partial(self.masked_loss, loss_mask)

    def masked_loss(self, loss_mask, losses):
        summed = (losses.float() * loss_mask).sum()
        report = {"loss": summed.detach() / self.label_count}
        if self.calculates_per_token_loss:
            return summed, loss_mask.sum().int(), report
        return summed * self.job.micro_batches * self.job.dp / self.label_count, report

    def run(self, batches):
        job = self.job
        return get_forward_backward_func()(
            forward_step_func=self.forward_step,
            data_iterator=[iter(batches) for _ in self.models],
            model=self.models,
            num_microbatches=job.micro_batches,
            seq_length=LENGTH,
            micro_batch_size=len(LENGTHS) // (job.dp * job.micro_batches),
            forward_only=False,
        )

    def results(self, reports):
        for parameter in (parameter for chunk in self.chunks for parameter in chunk.parameters()):
            parameter.grad_dtype, parameter.grad = None, parameter.main_grad
        results = self.gradients()
        if reports:
            loss = self.groups.dp.all_reduce(sum(report["loss"] for report in reports))
            results.append(("loss", torch.arange(1), loss[None]))
        return results

    def update(self):
        pass


class PerTokenLossTraining(MegatronCoreTraining):
    """The losses are summed, and the gradients are divided by the count of tokens only at the end."""

    calculates_per_token_loss = True


def fc1_gradient_not_reduced(program):
    find(program, "decoder.layers.1.mlp.linear_fc1").disable_grad_reduce = True
    find(program, "decoder.layers.1.mlp.linear_fc1").allreduce_dgrad = False


def norm_not_marked_as_sequence_parallel(program):
    find(program, "decoder.layers.0.pre_mlp_layernorm").weight.sequence_parallel = False
