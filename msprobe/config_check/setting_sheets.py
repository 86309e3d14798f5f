"""The sheets `env`, `pip` and `hyperparameters`, which list the settings that differ and can matter."""

from collections.abc import Iterator

from msprobe.comparison.results import Verdict
from msprobe.comparison.setups import SettingDifference, find_differences
from msprobe.comparison.setups.names import plain_name
from msprobe.config.setups.fixed_lists import VARIABLES
from msprobe.config.setups.model import Section, Settings
from msprobe.config.setups.pack import DESCRIPTION, DYNAMIC, STATIC, Pack
from msprobe.config_check.sheet import Entry, Sheet

_HYPERPARAMETER_COLUMNS = "file_name,bench_para,cmp_para,bench_value,cmp_value,matched_with,level"


def variable_sheet(target: Pack, bench: Pack) -> Sheet:
    entries = []
    for each in _differences(Section.VARIABLES, target.variables(), bench.variables()):
        names = each.bench_name or each.name, each.target_name or each.name
        values = (VARIABLES[each.name] if value is None else value for value in (each.bench, each.target))
        entries.append(Entry((*names, *map(str, values), Verdict.ERROR), Verdict.ERROR, str(each)))
    return Sheet("env", "bench_env_name,cmp_env_name,bench_value,cmp_value,level", entries)


def package_sheet(target: Pack, bench: Pack) -> Sheet:
    entries = []
    for each in _differences(Section.PACKAGES, target.packages(), bench.packages()):
        # A package that one side lacks may be unused, and torch_npu is on one side of every port.
        verdict = Verdict.WARNING if None in (each.target, each.bench) else Verdict.ERROR
        entries.append(Entry((each.name, str(each.bench), str(each.target), verdict), verdict, str(each)))
    return Sheet("pip", "package,bench version,cmp version,level", entries)


def hyperparameter_sheet(target: Pack, bench: Pack) -> Sheet | None:
    found = {
        member: _differences(Section.ARGUMENTS, target.arguments(member), bench.arguments(member))
        for member in (STATIC, DYNAMIC)
        if member in target.members and member in bench.members
    }
    recorded = target.recorded_setup(), bench.recorded_setup()
    if all(recorded):
        found[DESCRIPTION] = [each for each in find_differences(*recorded) if each.can_matter]
    entries = [entry for member, differences in found.items() for entry in _entries(member, differences)]
    return Sheet("hyperparameters", _HYPERPARAMETER_COLUMNS, entries) if found else None


def _differences(section: Section, target: Settings, bench: Settings) -> list[SettingDifference]:
    return [each for each in find_differences({section: target}, {section: bench}) if each.can_matter]


def _entries(member: str, differences: list[SettingDifference]) -> Iterator[Entry]:
    for each in differences:
        names = each.bench_name or "Only in comparison", each.target_name or "Only in benchmark"
        values = ("" if value is None else str(value) for value in (each.bench, each.target))
        matched_with = "pure name" if plain_name(names[0]) == plain_name(names[1]) else "mapping"
        is_paired = each.bench_name and each.target_name
        # Two devices are why the runs are compared.
        verdict = Verdict.WARNING if each.name == "device" else Verdict.ERROR
        cells = member.rpartition("/")[2], *names, *values, matched_with if is_paired else "", verdict
        yield Entry(cells, verdict, str(each))
