"""Describing how a PyTorch run is set up: its command line, its models' configs, and its optimizers and schedulers."""

import functools
import gc
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from msprobe.capture.environment import describe_process
from msprobe.config.setups.plain_data import plain_data
from msprobe.core.credentials import mask_settings
from msprobe.pytorch.record.bare_names import unwrapped
from msprobe.pytorch.record.switches import describe_torch

log = logging.getLogger("msprobe")

# What a scheduler has counted or was given by its optimizer, as opposed to how it was set up.
_SCHEDULER_STATE = ("optimizer", "last_epoch", "base_lrs", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i")
_NOT_SETTINGS_OF_GROUPS = ("params", "param_names", "step")
_MAX_ITEMS = 500  # of a list or a mapping: a classifier's config may name 20,000 labels
_SCHEDULERS = WeakKeyDictionary[Optimizer, list[ref[LRScheduler]]]()


def describe_setup(models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    """Return the content of a `setup.json`, with the credentials masked. What cannot be read is left out."""
    parts = describe_models(models) | describe_optimizers(optimizers)
    return describe_process() | {"environment": describe_torch()} | parts


def describe_models(models: Sequence[nn.Module]) -> dict[str, Any]:
    return _describe_all("models", _describe_model, models)


def describe_optimizers(optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    return _describe_all("optimizers", _describe_optimizer, optimizers)


def _describe_all(key: str, describe: Callable[[Any], object], things: Iterable[object]) -> dict[str, Any]:
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            described = [plain_data(describe(thing), _MAX_ITEMS) for thing in things]
        # The chunks of a pipeline share one config.
        return mask_settings({key: [each for place, each in enumerate(described) if each not in described[:place]]})
    except Exception as error:  # a config is the user's own object, and must not stop the training
        log.warning("the settings of the %s are not recorded: reading them raised %s", key, type(error).__name__)
        return {}


def _describe_model(model: nn.Module) -> dict[str, object]:
    bare = unwrapped(model)
    config = next((found for module in bare.modules() if (found := vars(module).get("config")) is not None), None)
    rates = {module.p for module in bare.modules() if isinstance(module, nn.modules.dropout._DropoutNd)}
    dtypes = {parameter.dtype for parameter in bare.parameters() if parameter.is_floating_point()}
    adapters = {name: _fields_of(each) for name, each in getattr(bare, "peft_config", {}).items()}
    return {"config": _fields_of(config), "adapters": adapters, "dropout_rates": rates - {0}, "weight_dtypes": dtypes}


def _fields_of(config: Any) -> Mapping[str, object]:
    """Return the settings of a Transformers config, a dataclass, a namespace or a mapping."""
    if isinstance(config, Mapping):
        return config
    fields = config.to_dict() if hasattr(config, "to_dict") else getattr(config, "__dict__", {})
    return {**fields, "attn_implementation": getattr(config, "_attn_implementation", None)} if fields else {}


def _innermost(holder: Any) -> Any:
    """Return the optimizer inside a scheduler, or inside the wrappers of Accelerate and DeepSpeed."""
    while (inner := vars(holder).get("optimizer")) is not None and inner is not holder:
        holder = inner
    return holder


def _describe_optimizer(given: Optimizer) -> dict[str, object]:
    optimizer = _innermost(given)
    described: dict[str, object] = {"class": type(optimizer).__name__}
    for place, group in enumerate(optimizer.param_groups):
        settings = {name: _number_of(value) for name, value in group.items() if name not in _NOT_SETTINGS_OF_GROUPS}
        described[f"group{place}"] = settings
    for place, scheduler in enumerate(_schedulers_of(optimizer)):
        described[f"scheduler{place or ''}"] = _describe_scheduler(scheduler)
    return described


def _number_of(value: object) -> object:
    """Return the number in a tensor on the host. Reading one on a device would wait for the device."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.item() if value.is_cpu and value.numel() == 1 else None


def _schedulers_of(optimizer: Optimizer) -> list[LRScheduler]:
    """Find an optimizer's schedulers. It has no reference to them, and only `initial_lr` shows that there are any."""
    if optimizer not in _SCHEDULERS and any("initial_lr" in group for group in optimizer.param_groups):
        live = [thing for thing in gc.get_objects() if issubclass(type(thing), LRScheduler)]
        own = [each for each in live if _innermost(each) is optimizer]
        parts = [part for each in own for part in getattr(each, "_schedulers", ())]
        outermost = sorted((each for each in own if each not in parts), key=lambda each: type(each).__name__)
        _SCHEDULERS[optimizer] = list(map(ref, outermost))
    return [scheduler for reference in _SCHEDULERS.get(optimizer, ()) if (scheduler := reference()) is not None]


def _describe_scheduler(scheduler: LRScheduler) -> dict[str, object]:
    fields = vars(scheduler)
    settings = {name: value for name, value in fields.items() if name[0] != "_" and name not in _SCHEDULER_STATE}
    function = next(iter(settings.pop("lr_lambdas", ())), None)
    if isinstance(function, functools.partial):  # Transformers keeps the warm-up and the number of steps there
        settings |= {"function": function.func, **function.keywords}
    parts = [_describe_scheduler(part) for part in fields.get("_schedulers", ())]
    sequence = {"parts": parts, "milestones": fields.get("_milestones")} if parts else {}
    return {"class": type(scheduler).__name__, **settings, **sequence}
