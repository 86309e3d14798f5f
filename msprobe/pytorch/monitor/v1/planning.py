"""Turning `TrainerMon`'s config into a plan for the collectors."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch.distributed as dist

from msprobe.config.monitors.schema import TrainerMonConfig, known_statistics
from msprobe.config.spelling import closest
from msprobe.pytorch.monitor.collectors.features import is_linear
from msprobe.pytorch.monitor.collectors.training import WatchedTraining
from msprobe.pytorch.monitor.plan import Plan
from msprobe.pytorch.monitor.sample import Measures, Owner


class Groups(NamedTuple):
    """A rank's process groups, each of which may be None."""

    pipeline: Any
    tensor: Any
    data: Any


def make_plan(config: TrainerMonConfig, training: WatchedTraining, groups: Groups) -> Plan:
    wanted = {
        "actv": config.print_struct or (config.xy_distribution and not config.backward_only),
        "actv_grad": config.print_struct or (config.xy_distribution and not config.forward_only),
        **dict.fromkeys(("grad_unreduced", "grad_reduced"), config.wg_distribution),
        **dict.fromkeys(("param_origin", "param_updated"), config.param_distribution),
        **dict.fromkeys(("exp_avg", "exp_avg_sq"), config.mv_distribution),
        "mg_direction": config.mg_direction,
        "collective": config.cc_distribution.enable,
    }
    measures = Measures(known_statistics(config.ops), config.eps)
    modules, parameters = _choose_targets(config, training, wanted["actv"] or wanted["actv_grad"])
    return Plan(
        {kind: measures for kind, is_wanted in wanted.items() if is_wanted},
        modules,
        parameters,
        replicated=_replicated(training, groups),
        each_micro_batch=config.monitor_mbs_grad,
        features=_choose_features(config, training) if config.recording_l2_features else {},
        is_batch_first=config.sa_order == "b,s,h,d",
        collectives=config.cc_distribution if config.cc_distribution.enable else None,
        keeps_stacks=config.stack_info,
    )


def _choose_targets(
    config: TrainerMonConfig, training: WatchedTraining, needs_modules: bool
) -> tuple[set[Owner], set[Owner]]:
    """Return the modules that `targets` names in full, and the parameters whose names begin with one of them."""
    if not config.targets:
        return set(training.modules), set(training.parameters)
    takes_all_modules = config.all_xy or config.print_struct
    modules, parameters = set[Owner](), set[Owner]()
    for target in config.targets:
        named = _named(target, training.modules)
        begun = {own for own in training.parameters if own.name.startswith(target) or str(own).startswith(target)}
        if not named and not begun:
            _warn_of_no_match(target, "targets", "module or parameter", training)
        elif not named and needs_modules and not takes_all_modules:
            _warn_of_no_match(target, "targets", "module", training)
        modules, parameters = modules | named, parameters | begun
    return set(training.modules) if takes_all_modules else modules, parameters


def _choose_features(config: TrainerMonConfig, training: WatchedTraining) -> dict[str, set[Owner]]:
    features: dict[str, set[Owner]] = {}
    for kind, targets in config.l2_targets.items():
        features[kind] = {owner for target in targets for owner in _named(target, training.modules)}
        if kind == "linear_hook" and not targets:
            features[kind] = {owner for owner, module in training.modules.items() if is_linear(module)}
        if not targets and not features[kind]:
            training.samples.warn_once(f'"l2_targets" names no module for {kind}, which records nothing')
        for target in (target for target in targets if not _named(target, training.modules)):
            _warn_of_no_match(target, "l2_targets", "module", training)
    return features


def _named(target: str, modules: Collection[Owner]) -> set[Owner]:
    return {owner for owner in modules if target in (owner.name, str(owner))}


def _warn_of_no_match(target: str, key: str, what: str, training: WatchedTraining) -> None:
    names = {owner.name for owner in training.modules}
    name = target.rpartition(":")[2]
    close = next((own for own in sorted(names) if own.endswith(f".{name}")), None) or closest(name, names)
    guess = f'; did you mean "{close}"?' if close else ""
    training.samples.warn_once(f'"{target:.200}" in "{key}" matches no {what} on rank {training.rank}{guess}')


def _replicated(training: WatchedTraining, groups: Groups) -> set[Owner]:
    if groups.data is not None and dist.get_rank(groups.data) > 0:
        return set(training.parameters)
    if groups.tensor is not None and dist.get_rank(groups.tensor) > 0:
        return {own for own, held in training.parameters.items() if not getattr(held, "tensor_model_parallel", False)}
    return set()
