"""Checks across the keys of a `config.json`: contradictions, and valid settings that msprobe cannot carry out."""

import os
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from msprobe.config.config_json.schema import (
    Config,
    Filters,
    FreeBenchmark,
    GradProbe,
    NanCheck,
    OnlineReplay,
    Tensors,
    Values,
)
from msprobe.config.remarks import Remark, Severity, describe_setting

_API_CALL = re.compile(r"(?!Module\.|Cell\.)[^.]+\..+\.[0-9]+\.(forward|backward)")
_MODULE_CALL = re.compile(r"(Module|Cell)\..+\.(forward|backward|parameters_grad)\.[0-9]+")
_API_EXAMPLE, _MODULE_EXAMPLE = '"Functional.linear.0.forward"', '"Module.fc.Linear.forward.0"'
_SCOPE_NAMES = {
    "L0": ([_MODULE_CALL], _MODULE_EXAMPLE),
    "L1": ([_API_CALL], _API_EXAMPLE),
    "mix": ([_API_CALL, _MODULE_CALL], f"{_API_EXAMPLE} or {_MODULE_EXAMPLE}"),
}
_LEVELS = {"overflow_check": ("L0", "L1", "mix", "L2"), "free_benchmark": ("L1",), "nan_check": ("L1",)}
_OTHER_TASKS = {
    "nan_check": 'it reads a register of the NPU; use the task "overflow_check"',
    "exception_dump": "it is MindSpore's own dump of a kernel fault; record it with mindstudio-probe",
    "diff_check": 'record both runs with "summary_mode": "md5", and compare them',
}
_RUN_TIME_PATHS = ("bench_path", "error_data_path", "nfs_path", "tls_path")


class _Problem(NamedTuple):
    keys: tuple[str, ...]  # the one at fault, then the others that the rule has read
    remedy: str
    severity: Severity = Severity.ERROR


def cross_check(config: Config, faulty: Collection[str]) -> Iterator[Remark]:
    """Apply every rule, but skip those that read a `faulty` key, since `config` holds its default instead."""
    settings = config.effective()
    for rule in (_dump_path, _level, _scope, _checksums, _perturbation, _online, _load, _ignored_keys, _unsupported):
        for keys, remedy, severity in rule(config):
            if not any(key in faulty for key in keys):
                yield Remark(severity, " and ".join(_describe_key(settings, key) for key in keys), remedy)
    yield from _absent_paths(config, settings)


def _describe_key(settings: dict[str, Any], key: str) -> str:
    section, _, name = key.rpartition(".")
    value = (settings[section] if section else settings).get(name)
    return f'"{key}" is not given' if value in (None, "") else describe_setting(key, value)


def _dump_path(config: Config) -> Iterator[_Problem]:
    only_loads = config.load is not None and not config.load.is_recorded
    if not (config.dump_path or only_loads or isinstance(config.section, OnlineReplay)):
        yield _Problem(("dump_path",), 'name the folder to write into: "dump_path": "./dump"')
    if config.dump_path and os.path.isfile(os.path.expanduser(config.dump_path)):
        yield _Problem(("dump_path",), "name a folder: here, this is a file", Severity.WARNING)


def _level(config: Config) -> Iterator[_Problem]:
    if (levels := _LEVELS.get(config.task)) and config.level not in levels:
        yield _Problem(("level", "task"), f"use level {' or '.join(levels)}")
    if config.task == "structure" and config.level not in ("L0", "mix"):
        yield _Problem(("level", "task"), 'write "L0" or "mix"; until then, mix is used', Severity.WARNING)
    if config.level == "L2" and config.task == "tensor":
        section = config.tensor
        # 1.x names the kernel's call in `scope`, and later versions in `list`. MindSpore graphs take any list.
        if len(section.scope) > 1 or (section.scope and section.names):
            yield _Problem(("tensor.scope", "tensor.list", "level"), 'name one call, in "list"')
        elif section.scope and "backward" in section.scope[0] and not section.backward_input:
            yield _Problem(("tensor.backward_input", "tensor.scope", "level"), "list the saved gradient files")


def _scope(config: Config) -> Iterator[_Problem]:
    section, key = config.section, f"{config.task}.scope"
    if not isinstance(section, Filters):
        return
    if len(section.scope) > 2:
        yield _Problem((key,), 'give the first and the last call of a range; to pick single calls, use "list"')
    if config.level in _SCOPE_NAMES:
        patterns, example = _SCOPE_NAMES[config.level]
        if not all(any(pattern.fullmatch(name) for pattern in patterns) for name in section.scope):
            are_full = all(_API_CALL.fullmatch(name) or _MODULE_CALL.fullmatch(name) for name in section.scope)
            remedy = f'write full names such as {example}; for parts of names, use "list"'
            yield _Problem((key, "level"), f'set "level" to "mix", or {remedy}' if are_full else remedy)
    cuts = section.slices if isinstance(section, Values) else ()
    if any(cut.end is not None and (cut.begin < 0) == (cut.end < 0) and cut.begin >= cut.end for cut in cuts):
        yield _Problem((f"{config.task}.slice",), 'put "begin" below "end": this keeps nothing', Severity.WARNING)
    if isinstance(section, NanCheck) and "input" in section.data_mode and "output" not in section.data_mode:
        yield _Problem(("nan_check.data_mode",), 'add "output": the check looks at results')


def _checksums(config: Config) -> Iterator[_Problem]:
    section = config.section
    if config.async_dump and isinstance(section, Values):
        if section.summary_mode == "md5":
            yield _Problem((f"{config.task}.summary_mode", "async_dump"), 'set "async_dump" to false')
        if config.task == "tensor" and config.level != "debug" and not section.names:
            yield _Problem(("tensor.list", "async_dump", "level"), 'list some calls, or set "async_dump" to false')
    if isinstance(section, Tensors) and section.bench_path and section.summary_mode != "md5":
        yield _Problem(("tensor.summary_mode", "tensor.bench_path"), 'set "summary_mode" to "md5"')


def _perturbation(config: Config) -> Iterator[_Problem]:
    section = config.section
    if not isinstance(section, FreeBenchmark):
        return

    def conflict(first: str, second: str, remedy: str) -> _Problem:
        return _Problem((f"free_benchmark.{first}", f"free_benchmark.{second}"), remedy)

    if section.scope and section.names:
        yield conflict("scope", "list", "empty one of them")
    if (section.fuzz_device == "cpu") != (section.pert_mode == "to_cpu"):
        yield conflict("fuzz_device", "pert_mode", 'use "cpu" with "to_cpu", and "npu" with every other mode')
    if section.handler_type == "fix":
        if section.if_preheat:
            yield conflict("if_preheat", "handler_type", 'set "if_preheat" to false, or use "check"')
        if section.fuzz_stage != "forward":
            yield conflict("fuzz_stage", "handler_type", 'use "forward", or "check"')
        if section.pert_mode not in ("improve_precision", "to_cpu"):
            yield conflict("pert_mode", "handler_type", 'use "improve_precision" or "to_cpu", or "check"')


def _online(config: Config) -> Iterator[_Problem]:
    section = config.section
    if isinstance(section, Tensors | OnlineReplay) and not section.nfs_path:
        switch = "online_run_ut" if isinstance(section, Tensors) else "is_online"
        if getattr(section, switch) and (not section.host or section.port < 1):
            keys = tuple(f"{config.task}.{key}" for key in ("host", "port", "nfs_path", switch))
            yield _Problem(keys, 'give "host" and "port", or "nfs_path"')
    if isinstance(section, Tensors) and section.online_run_ut and config.level in ("L0", "debug"):
        yield _Problem(
            ("level", "tensor.online_run_ut"), 'use level "L1": only API calls can be checked', Severity.NOTE
        )


def _load(config: Config) -> Iterator[_Problem]:
    modules = config.load.modules if config.load else []
    if not all(re.fullmatch(r"Module\..+\.forward\.[0-9]+", name) for name in modules):
        yield _Problem(("load.modules",), f"write full names such as {_MODULE_EXAMPLE}")
    if len(set(modules)) < len(modules):
        yield _Problem(("load.modules",), "list each call once")
    if modules and config.load and (config.load.select or config.load.depth):
        yield _Problem(("load.modules", "load.select" if config.load.select else "load.depth"), "keep one of them")
    if config.load and config.task not in ("statistics", "tensor"):
        yield _Problem(("task", "load.path"), 'use the task "statistics" or "tensor"')
    if config.load and config.level == "debug":
        yield _Problem(("level", "load.path"), 'use level "L0" or "mix"')


def _ignored_keys(config: Config) -> Iterator[_Problem]:
    """Warn of keys without effect. Defaults pass, as mindstudio-probe's sample files hold some of these keys."""
    if config.seed != Config().seed:
        yield _Problem(("seed",), f"call seed_all({config.seed}): this key seeds nothing", Severity.WARNING)
    if config.is_deterministic:
        yield _Problem(("is_deterministic",), "call seed_all(mode=True): this key does nothing", Severity.WARNING)
    if config.level == "debug" and not isinstance(config.section, GradProbe):
        section = config.section.model_dump(by_alias=True)
        for key in ("scope", "list", "tensor_list", "slice", "request_id"):
            if section.get(key):
                remedy = "remove it: at this level, all that save() is given is recorded"
                yield _Problem((f"{config.task}.{key}", "level"), remedy, Severity.WARNING)


def _unsupported(config: Config) -> Iterator[_Problem]:
    def note(key: str, remedy: str) -> _Problem:
        return _Problem((key,), remedy, Severity.NOTE)

    section = config.section
    if config.task in _OTHER_TASKS:
        yield note("task", _OTHER_TASKS[config.task])
    elif config.level == "L2" and config.task not in ("structure", "grad_probe"):
        yield note("level", 'kernel dumps need an NPU and CANN: record them with mindstudio-probe, or use "L1"')
    if config.jitter and config.task in ("free_benchmark", "grad_probe"):
        yield note("jitter", 'remove it, or record a control with the task "statistics" or "tensor"')
    if isinstance(section, Values) and isinstance(section.summary_mode, list):
        yield note(f"{config.task}.summary_mode", 'a list is for MindSpore graphs; use "statistics" or "md5"')
    if isinstance(section, Filters) and any(name.startswith("name-regex(") for name in section.names):
        yield note(f"{config.task}.list", "name-regex is for MindSpore graphs; list plain parts of names")
    if isinstance(section, Tensors) and section.bench_path:
        yield note("tensor.bench_path", _OTHER_TASKS["diff_check"])


def _absent_paths(config: Config, settings: dict[str, Any]) -> Iterator[Remark]:
    """Warn of paths that do not exist. It is no error: a config is often checked on another machine."""
    paths = {f"{config.task}.{key}": settings[config.task].get(key) for key in _RUN_TIME_PATHS}
    paths |= {"acl_config": config.acl_config, "load.path": config.load and config.load.path}
    for key, path in paths.items():
        if path and not os.path.exists(os.path.expanduser(path)):
            cause = f"{describe_setting(key, path)}, which does not exist here"
            yield Remark(Severity.WARNING, cause, "create it before the run")
