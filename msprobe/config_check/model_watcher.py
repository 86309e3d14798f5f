"""Adding to a pack before each forward call of a PyTorch model."""

import itertools
import logging
import sys
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import nn

from msprobe.config.setups.pack import DESCRIPTION, DYNAMIC
from msprobe.config.setups.plain_data import plain_data
from msprobe.config_check.random_counts import RandomCounts
from msprobe.config_check.tensor_members import tensor_members
from msprobe.config_check.write_pack import SharedPack
from msprobe.core.credentials import mask_settings
from msprobe.pytorch.record import compiled
from msprobe.pytorch.record.setup import describe_setup

log = logging.getLogger("msprobe")


def process_members(models: Sequence[nn.Module], draws: RandomCounts | None) -> dict[str, object]:
    """Return the members that describe the process: its set-up with the seeds, and Megatron's arguments."""
    description = describe_setup(models, [])
    description["environment"] |= draws.seeds if draws else {}
    modules = (sys.modules.get(name) for name in ("megatron.training.global_vars", "megatron.global_vars"))
    arguments = next(filter(None, (getattr(module, "_GLOBAL_ARGS", None) for module in modules)), None)
    dynamic = {DYNAMIC: mask_settings({k: plain_data(v) for k, v in vars(arguments).items()})} if arguments else {}
    return {DESCRIPTION: description, **dynamic}


def watch_model(model: nn.Module, pack: SharedPack, rank: int, draws: RandomCounts | None) -> None:
    steps = itertools.count()

    @compiled.never_compiled
    def add_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        step = next(steps)
        try:
            members = tensor_members("dataset", step, rank, {"args": args, "kwargs": kwargs})
            members |= tensor_members("weights", step, rank, dict(module.named_parameters()))
            if draws and step == 0:
                members[f"random/rank{rank}.json"] = draws.finish()
            pack.add(members)
        except Exception as error:
            handle.remove()
            log.error("ConfigChecker has stopped at forward call %d, and the training goes on: %s", step, error)

    handle = model.register_forward_pre_hook(add_call, with_kwargs=True)
    for hooks in (model._forward_pre_hooks, model._forward_pre_hooks_with_kwargs):
        _leave_out_of_copies(hooks, handle.id)


def _leave_out_of_copies(hooks: dict[int, Any], key: int) -> None:
    """Make `pickle` and `deepcopy` skip one entry of a module's hooks, so that neither takes the checker along."""
    reduce = hooks.__reduce_ex__

    def reduce_without_key(protocol: int) -> tuple[Any, ...]:
        items: Any = reduce(protocol)[-1]
        return OrderedDict, (), None, None, (item for item in items if item[0] != key)

    vars(hooks)["__reduce_ex__"] = reduce_without_key
