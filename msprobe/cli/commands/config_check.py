"""`msprobe config_check`, with mindstudio-probe's flags. As there, the exit status is 0 whatever differs."""

import argparse
from pathlib import Path

from msprobe.cli import console
from msprobe.cli.status import ExitStatus
from msprobe.comparison.results import Verdict, worst
from msprobe.config_check import logs
from msprobe.config_check.compare_packs import compare_packs
from msprobe.config_check.write_pack import write_pack
from msprobe.core.errors import UserError
from msprobe.core.files.reading import user_path
from msprobe.core.text import counted
from msprobe.report.summary_text import Line

_LISTED = 8  # differences of one kind; the files have all


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    two_logs = "NPU_LOG", "BENCH_LOG"
    add("-d", "--dump", nargs="*", metavar="FILE", help="pack the set-up, with these launch scripts and YAML files")
    add("-c", "--compare", nargs=2, metavar=("BENCH", "CMP"), help="compare two packs, or two checkpoints")
    add("-vc", "--verl-compare", nargs=2, metavar=two_logs, help="compare the configs in two logs of verl")
    add("-vv", "--verl-verify", nargs="+", metavar="FILE", help="[RULES.yaml] LOG: check a log of verl against rules")
    add(
        "-sc",
        "--slime-compare",
        nargs=2,
        metavar=two_logs,
        help="compare the arguments in two logs of slime or Megatron",
    )
    parser.add_argument(
        "-o",
        "--output",
        "--output_path",
        metavar="OUT",
        help="the pack, the folder of results, or the checkpoints' JSON",
    )


def run(arguments: argparse.Namespace) -> ExitStatus:
    def output(default: str) -> Path:
        return user_path(default if arguments.output is None else arguments.output)

    two = arguments.compare or arguments.verl_compare or arguments.slime_compare
    paths = [user_path(word) for word in arguments.dump or arguments.verl_verify or two or ()]
    if arguments.dump is not None:
        write_pack(pack := output("config_check_pack.zip"), paths)
        console.show(console.file_lines([pack]))
    elif arguments.compare and paths[0].suffix.lower() == ".zip":
        _compare_packs(paths[1], paths[0], output("config_check_result"))
    elif arguments.compare:
        _compare_checkpoints(paths[0], paths[1], output("ckpt_similarity.json"))
    elif arguments.verl_compare:
        _show(logs.compare_logs(logs.VERL, paths[0], paths[1], output("verl_param_compare_result")))
    elif arguments.slime_compare:
        _show(logs.compare_logs(logs.SLIME, paths[0], paths[1], output("slime_param_compare_result")))
    elif len(paths) <= 2:
        _show(logs.verify_log(paths[-1], paths[0] if paths[1:] else None, output("verl_param_verify_result")))
    else:
        raise UserError("-vv takes one log, after at most one file of rules", "msprobe config_check -vv RULES.yaml LOG")
    return ExitStatus.OK


def _compare_packs(target: Path, bench: Path, folder: Path) -> None:
    sheets, unchecked, file = compare_packs(target, bench, folder)
    verdict = worst([*(sheet.verdict for sheet in sheets), *(Verdict.WARNING for _ in unchecked)])
    differing = ", ".join(sheet.name for sheet in sheets if sheet.verdict is not Verdict.PASS)
    headline = f"{target} differs from {bench} in {differing}" if differing else "no difference was found"
    lines = [Line("Verdict", f"{verdict}: {headline}", verdict)]
    for sheet in sheets:
        sentences = [entry.sentence for entry in sheet.entries if entry.verdict is not Verdict.PASS]
        label = "Settings" if sheet.name == "hyperparameters" else sheet.name.capitalize()
        lines += console.labelled(label, sentences, most=_LISTED)
    console.show([*lines, *console.labelled("Unchecked", unchecked, Verdict.WARNING), *console.file_lines([file])])


def _compare_checkpoints(target: Path, bench: Path, output: Path) -> None:
    from msprobe.pipeline.checkpoint_similarity import write_similarities

    _, outcome = write_similarities(target, bench, output)
    console.show(outcome.lines())


def _show(compared: logs.LogComparison) -> None:
    count = len(compared.differences)
    verdict = Verdict.ERROR if count else Verdict.PASS
    headline = counted(count, "setting that can matter differs", "settings that can matter differ")
    lines = console.labelled("Settings", map(str, compared.differences), most=_LISTED)
    console.show([Line("Verdict", f"{verdict}: {headline}", verdict), *lines, *console.file_lines(compared.files)])
