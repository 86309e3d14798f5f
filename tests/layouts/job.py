"""Describes one side of a pair."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Job:
    program: str = "training"  # a key of `PROGRAMS` in record_cases.py
    layers: int = 2
    experts: int = 0  # of the last layer; without any it has a plain MLP
    dtype: str = "float32"
    steps: int = 1
    records_update: bool = False  # the optimizer steps before `stop()`
    micro_batches: int = 1
    tp: int = 1
    sequence: bool = False  # sequence parallelism within the tensor-parallel group
    dtensor: bool = False  # `parallelize_module` splits the layers, and not classes of the job's own
    cp: int = 1
    zigzag: bool = False
    pp: int = 1
    chunks: int = 1  # virtual stages on each rank
    renumbered: bool = False  # each stage numbers its layers from 0
    dp: int = 1
    ep: int = 1  # divides dp
    wrapper: str = ""  # ddp, fsdp, hsdp or fsdp1; without one the job sums its gradients by hand
    rows: str = ""  # how sequences are put into a batch: right or left (padded, with a mask), packed, or alone
    seed: int = 0  # of the sampler; 0 is greedy
    fault: str = ""

    @property
    def ranks(self) -> int:
        return self.pp * self.dp * self.cp * self.tp

    @property
    def name(self) -> str:
        """The program and whatever is not the default, as a name for a folder."""
        settings = ((field.name, getattr(self, field.name), field.default) for field in fields(self)[1:])
        changed = (name if value is True else f"{name}_{value}" for name, value, usual in settings if value != usual)
        return "-".join([self.program, *changed])
