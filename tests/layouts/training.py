"""A training step under any mix of tensor, context, pipeline, expert and data parallelism."""

import contextlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.nn.parallel import DistributedDataParallel

from layouts.batches import IGNORED, LENGTHS, collate, draw_sequences
from layouts.context_parallel import positions_by_rank, split_context
from layouts.expert_parallel import ExpertParallelMoeBlock
from layouts.model import WIDTH, DecoderLayer, load_model
from layouts.pipeline import Neighbours, cut_to_stage
from layouts.program import Program
from layouts.tensor_parallel import Region, parallelize, split_layers


class Training(Program):
    label_count = sum(LENGTHS) - len(LENGTHS)  # in the whole batch

    def __init__(self, job):
        super().__init__(job)
        self.models = [self.wrap(chunk) for chunk in self.chunks]
        self.neighbours = Neighbours(self.groups.pp, getattr(torch, job.dtype))
        self.optimizer = torch.optim.AdamW([p for model in self.models for p in model.parameters()], 1e-3, eps=1e-6)
        self.loss_scale = self.groups.replicas.size if job.wrapper else 1  # the wrappers average the gradients

    @property
    def stages(self):
        return range(self.groups.pp.rank, self.job.pp * self.job.chunks, self.job.pp)

    def build(self, checkpoint):
        return [self.build_stage(checkpoint, stage) for stage in self.stages]

    def build_stage(self, checkpoint, stage):
        job, groups = self.job, self.groups
        model = load_model(job, checkpoint)
        if job.tp > 1 and not job.dtensor:
            split_layers(model, Region(groups.tp, 1 if job.sequence else None))
        if job.cp > 1:
            split_context(model, groups.cp, job.zigzag)
        if job.ep > 1:
            layer = model.model.layers[str(job.layers - 1)]
            layer.mlp = ExpertParallelMoeBlock(layer.mlp, groups.ep)
        cut_to_stage(model, job, stage)
        return model

    def wrap(self, model):
        job, groups = self.job, self.groups
        if job.dtensor:
            parallelize(model, groups.mesh["tp"], job.sequence)
        if job.wrapper == "ddp":
            return DistributedDataParallel(model, process_group=groups.replicas.handle)
        if job.wrapper == "fsdp1":
            layers, cpu = ModuleWrapPolicy([DecoderLayer]), torch.device("cpu")
            return FullyShardedDataParallel(model, auto_wrap_policy=layers, device_id=cpu, use_orig_params=True)
        if job.wrapper:
            if job.wrapper == "hsdp":
                mesh = init_device_mesh("cpu", (2, job.dp // 2), mesh_dim_names=("dp_replicate", "dp_shard"))
            else:
                mesh = groups.mesh["dp"]
            policy = MixedPrecisionPolicy(reduce_dtype=torch.bfloat16 if job.fault == "narrow_reduction" else None)
            for module in (*model.model.layers.values(), model):
                fully_shard(module, mesh=mesh, mp_policy=policy)
        return model

    def load_data(self, step):
        return self.split_batch(draw_sequences(step))

    def split_batch(self, sequences):
        """Return this rank's micro-batches."""
        job, groups = self.job, self.groups
        count = job.dp * job.micro_batches
        if job.rows:
            size = len(sequences) // count
            batches = [collate(sequences[n * size :][:size], job.rows) for n in range(count)]
        else:
            own = positions_by_rank(job.cp, job.zigzag)[groups.cp.rank]
            whole = collate(sequences, job.rows)
            batches = [{name: x[:, own].chunk(count)[n] for name, x in whole.items()} for n in range(count)]
        return batches[groups.dp.rank * job.micro_batches :][: job.micro_batches]

    def forward(self, model, batch, received=None):
        x = batch["input_ids"] if received is None else received
        return model(x, position_ids=batch["position_ids"], attention_mask=batch.get("attention_mask"))

    def hidden_shape(self, batch):
        rows, length = batch["input_ids"].shape
        return rows, length // (self.job.tp if self.job.sequence else 1), WIDTH

    def loss(self, logits, labels):
        summed = F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), ignore_index=IGNORED, reduction="sum")
        return summed * self.loss_scale / self.label_count

    def run(self, batches):
        losses = self.run_pipeline(batches) if self.job.pp > 1 else self.accumulate(batches)
        for chunk in self.chunks:
            for name, parameter in chunk.named_parameters():
                for group in self.groups_to_sum_over(name):
                    dist.all_reduce(parameter.grad, group=group.handle)
        return losses

    def accumulate(self, batches):
        (model,), losses = self.models, []
        for batch in batches:
            waits = self.job.wrapper == "ddp" and batch is not batches[-1]
            with model.no_sync() if waits else contextlib.nullcontext():
                losses.append(self.loss(self.forward(model, batch), batch["labels"]))
                losses[-1].backward()
        return losses

    def run_pipeline(self, batches):
        last_stage, passes, losses = self.job.pp * self.job.chunks - 1, [], []
        for stage, model in zip(self.stages, self.models, strict=True):
            passes.append([])
            for batch in batches:
                received = self.neighbours.receive_forward(self.hidden_shape(batch)) if stage else None
                output = self.forward(model, batch, received)
                if stage == last_stage:
                    losses.append(output := self.loss(output, batch["labels"]))
                else:
                    self.neighbours.send_forward(output)
                passes[-1].append((received, output))
        for stage in reversed(self.stages):
            for received, output in passes.pop():
                output.backward(None if stage == last_stage else self.neighbours.receive_backward(output.shape))
                if stage:
                    self.neighbours.send_backward(received.grad)
        self.neighbours.wait()
        return losses

    def groups_to_sum_over(self, name):
        """Return the groups in which the job itself has to sum the gradient of this parameter."""
        job, groups = self.job, []
        if job.sequence and not job.dtensor and "norm" in name:
            groups.append(self.groups.tp)
        if not job.wrapper:
            groups.append(self.groups.expert_replicas if job.ep > 1 and ".experts." in name else self.groups.replicas)
        return [group for group in groups if group.size > 1]

    def results(self, losses):
        if self.job.wrapper == "fsdp1":
            with FullyShardedDataParallel.summon_full_params(self.models[0], with_grads=True):
                results = self.gradients()
        else:
            results = self.gradients()
        if losses:
            loss = self.groups.replicas.all_reduce(sum(losses).detach()) / self.loss_scale
            results.append(("loss", torch.arange(1), loss[None]))
        return results

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()


class Pipelining(Training):
    """The schedule is one of `torch.distributed.pipelining`."""

    def __init__(self, job):
        super().__init__(job)
        stages = [
            PipelineStage(model, stage, job.pp * job.chunks, torch.device("cpu"), group=self.groups.pp.handle)
            for stage, model in zip(self.stages, self.models, strict=True)
        ]
        kind, own = (ScheduleInterleaved1F1B, stages) if job.chunks > 1 else (Schedule1F1B, stages[0])
        self.schedule = kind(own, job.micro_batches, loss_fn=self.loss, scale_grads=False)

    def run_pipeline(self, batches):
        ids, labels = (torch.cat([batch[name] for batch in batches]) for name in ("input_ids", "labels"))
        pp, losses = self.groups.pp, []
        inputs = (ids,) if pp.rank == 0 else ()
        self.schedule.step(*inputs, **({"target": labels, "losses": losses} if pp.rank == pp.size - 1 else {}))
        return losses
