"""The public surface as lines of `owner: item`. After a deliberate addition, append its lines to the list:

python tests/surface/surface.py >> tests/surface/released.txt
"""

import argparse
import dataclasses
import enum
import importlib.util
import inspect
import json
import pkgutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from command import compare, read_table
from profiles import gpu_trace, profile, save
from small_runs import record_root

import msprobe
import msprobe.mindspore
import msprobe.pytorch
from msprobe.cli.main import whole_parser
from msprobe.cli.status import ExitStatus

OTHER_NAMES = (
    "msprobe.comparison.results:Coverage",
    "msprobe.core:SingleComparator",
    "msprobe.core:SingleSave",
    "msprobe.core.config_check:ConfigChecker",
    "msprobe.core.config_check.ckpt_compare.ckpt_comparator:compare_checkpoints",
    "msprobe.core.grad_probe.grad_compare:GradComparator",
    "msprobe.mindspore.common.utils:MsprobeStep",
    "msprobe.mindspore.compare.distributed_compare:ms_compare_distributed",
    "msprobe.mindspore.compare.distributed_compare:ms_graph_compare",
    "msprobe.mindspore.compare.ms_compare:ms_compare",
    "msprobe.pytorch.compare.pt_compare:pt_compare",
    "msprobe.pytorch.monitor.csv2tb:csv2tensorboard_by_step",
    "msprobe.testing:assert_models_close",
)
# Each with the package without which it cannot be imported. Of a callback, only the constructor is msprobe's.
OPTIONAL_NAMES = {
    "msprobe.core.monitor_v2.trainer:TrainerMonitorV2": "torch",
    "msprobe.integrations.huggingface:MonitorCallback.__init__": "transformers",
    "msprobe.integrations.huggingface:RecordingCallback.__init__": "transformers",
    "msprobe.pytorch.compile_accuracy_checker.precision_checker:PrecisionChecker": "torch",
}
ABSENT_NAMES = [name for name, package in OPTIONAL_NAMES.items() if not importlib.util.find_spec(package)]


def is_made_by_users(name, constructor):
    return inspect.isfunction(constructor) and name != "msprobe.Comparison"


def python_items(name, thing):
    if not inspect.isclass(thing):
        yield name, "()"
        for place, parameter in enumerate(inspect.signature(thing).parameters.values()):
            position = f"{place}:" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
            yield name, position + str(parameter.replace(annotation=parameter.empty)).replace(" ", "")
    elif issubclass(thing, enum.Enum):
        yield from ((name, f"{member.name}={member.value}") for member in thing)
    elif dataclasses.is_dataclass(thing):
        yield from ((name, field.name) for field in dataclasses.fields(thing))
    elif issubclass(thing, Exception):
        yield from ((name, base.__name__) for base in thing.__mro__[1:-2])
    else:
        for key, member in inspect.getmembers(thing):
            if callable(member) and (key[0] != "_" or (key == "__init__" and is_made_by_users(name, member))):
                yield from python_items(f"{name}.{key}", member)
            elif key[0] != "_":
                yield name, key


def flags(parser):
    for action in parser._actions:
        yield from ((parser.prog, flag) for flag in action.option_strings if action.dest != "help")
        if action.option_strings and action.choices:
            yield from ((f"{parser.prog} {action.option_strings[0]}", str(choice)) for choice in action.choices)
        if action.nargs == argparse.PARSER:
            for name, command in action.choices.items():
                yield parser.prog, name
                yield from flags(command)


def keys(name, content):
    for record in content if isinstance(content, list) else [content]:
        for key, value in record.items() if isinstance(record, dict) else ():
            yield name, key
            yield from keys(f"{name}.{key}", value)


def result_items(folder):
    for mode in ("tensor", "md5", "statistics"):
        places = "step0/rank0 step0/rank1"
        target = record_root(folder / mode / "target", places, mode, faulty=["step0/rank1"])
        ran = compare(folder, target, record_root(folder / mode / "bench", places, mode))
        yield from ((f"{mode} table", f"{at}:{title}") for at, title in enumerate(read_table(ran.tables[0])[0]))
    yield from keys("summary", ran.summary)
    trace = save(folder / "trace.json", gpu_trace([(["aten::mm"], {"gemm": 30})]))
    yield from keys("profile_summary", profile("summary", trace)[1])
    yield from keys("profile_diff", profile("diff", trace, trace)[1])


def names():
    packages = (msprobe, msprobe.pytorch, msprobe.mindspore)
    exported = [f"{package.__name__}:{name}" for package in packages for name in package.__all__]
    return [*exported, *OTHER_NAMES, *OPTIONAL_NAMES]


def current():
    present = [name for name in names() if name not in ABSENT_NAMES]
    items = [item for name in present for item in python_items(name.replace(":", "."), pkgutil.resolve_name(name))]
    with tempfile.TemporaryDirectory() as folder:
        items += [*python_items("exit status", ExitStatus), *flags(whole_parser()), *result_items(Path(folder))]
    return dict.fromkeys(items).keys()


def released():
    lines = (line.partition(": ") for line in Path(__file__).with_name("released.txt").read_text().splitlines())
    absent = tuple(name.replace(":", ".") for name in ABSENT_NAMES)
    return {(owner, item) for owner, _, items in lines if not owner.startswith(absent) for item in json.loads(items)}


if __name__ == "__main__":
    known, added = released(), {}
    for owner, item in current():
        if (owner, item) not in known:
            added.setdefault(owner, []).append(item)
    sys.stdout.writelines(f"{owner}: {json.dumps(items)}\n" for owner, items in added.items())
