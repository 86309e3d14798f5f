"""The options of `msprobe compare` that say what to compare, including both spellings of mindstudio-probe."""

import argparse
from pathlib import Path
from typing import Any

from msprobe.ascend.compare.operator_request import with_operator_options
from msprobe.cli.options.argument_types import number_list, seconds
from msprobe.cli.options.parallel_sizes import add_size_arguments, read_sizes
from msprobe.comparison.request import Request
from msprobe.config.compare_input import CompareInput, load_compare_input
from msprobe.config.mappings import load_matching
from msprobe.core.errors import UserError
from msprobe.core.files.reading import user_path
from msprobe.core.pools.pool import DEFAULT_TIMEOUT
from msprobe.dump.read.find_dumps import DUMP_FILES

FORMS = ("TARGET BENCH", "-i input.json", "-tp TARGET -gp BENCH", "TARGET --replay")


def add_request_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to compare").add_argument
    add("paths", nargs="*", metavar="TARGET BENCH", help="two dumps, monitored runs, checkpoints or tensor files")
    add("-i", "--input_path", metavar="FILE", help="an input.json with npu_path and bench_path")
    add("-tp", "--target_path", metavar="TARGET", help="the run under test")
    add("-gp", "--golden_path", metavar="BENCH", help="the reference run")
    add("--rank", type=number_list, metavar="LIST", help="only these ranks, such as 0,2,4-7 (default: all)")
    add("--step", type=number_list, metavar="LIST", help="only these steps (default: all)")
    add("--control", action="append", metavar="DUMP", help="a third, correct run that shows the noise; may be repeated")
    add("--replay", action="store_true", help="compute the suspects again in float64; with TARGET alone, every call")
    add("--repeated", action="store_true", help="both dumps are of one side: fail the first call that does not repeat")
    add("-m", "--mode", choices=("auto", "offline_data"), help="offline_data: Ascend operator dumps")

    add = parser.add_argument_group("Ascend operator dumps (graphs as JSON)").add_argument
    add("-fr", "--fusion_rule_file", metavar="FILE", help="the target's graph, or a folder of graphs")
    add("-qfr", "--quant_fusion_rule_file", metavar="FILE", help="the quantiser's graph")
    add("-cfr", "--close_fusion_rule_file", metavar="FILE", help="the bench's graph, built with fusion off")

    group = parser.add_argument_group("matching, where names differ (YAML files, with the target on the left)")
    add = group.add_argument
    optional: dict[str, Any] = {"nargs": "?", "const": True, "metavar": "FILE"}
    add("-am", "--api_mapping", **optional, help="APIs and their arguments; the built-in table is always on")
    add("-cm", "--cell_mapping", **optional, help="modules, by PATH.Class")
    add("-lm", "--layer_mapping", **optional, help="modules, by class and attribute")
    add("-dm", "--data_mapping", metavar="FILE", help="single rows")
    add("-f", "-fm", "--fuzzy_match", action="store_true", help="call numbers do not even break ties")

    add = parser.add_argument_group(
        "runs that are laid out differently (msprobe's own dumps need none of these)"
    ).add_argument
    add("--consistent_check", action="store_true", help="compare modules token by token, even if the runs look alike")
    add("--backend", choices=("fsdp", "megatron"), help="accepted; the table of module names has both")
    add("--module_names", metavar="FILE", help="a YAML file that extends the table of module names")
    add_size_arguments(parser)

    add = parser.add_argument_group("workers").add_argument
    add("--jobs", type=int, metavar="N", help="worker processes (default: one for each usable CPU)")
    add("--scheduler", metavar="ADDRESS", help="compare on this Dask cluster; also takes its scheduler file")
    add("--resume", action="store_true", help="go on from what a stopped comparison into OUT had finished")
    about = "give up on a tensor pair after this long, plus as long again per GB (default: %(default).0f)"
    add("--timeout", type=seconds, default=DEFAULT_TIMEOUT, metavar="SECONDS", help=about)


def read_request(arguments: argparse.Namespace) -> tuple[Request, bool]:
    """Return the request, and whether each row is to be logged."""
    given = _read_input(arguments)
    rules = arguments.fusion_rule_file, arguments.quant_fusion_rule_file, arguments.close_fusion_rule_file
    mappings = arguments.api_mapping, arguments.cell_mapping, arguments.data_mapping, arguments.layer_mapping
    request = Request(
        given.target,
        given.bench,
        ranks=(given.ranks if arguments.rank is None else arguments.rank) or (),
        steps=(given.steps if arguments.step is None else arguments.step) or (),
        stack=given.stack,
        jobs=arguments.jobs,
        timeout=arguments.timeout,
        matching=load_matching(arguments.fuzzy_match, *mappings, given.common, given.map_dict, arguments.module_names),
        sizes=read_sizes(arguments),
        is_repetition=arguments.repeated,
        arranges=arguments.consistent_check,
        scheduler=arguments.scheduler,
        resumes=arguments.resume,
        replays=arguments.replay,
        controls=tuple(map(user_path, arguments.control or ())),
        has_bench=not _replays_one_dump(arguments),
    )
    request = with_operator_options(request, rules, is_asked_for=arguments.mode == "offline_data")
    return request, arguments.is_print_compare_log or given.log_rows


def _replays_one_dump(arguments: argparse.Namespace) -> bool:
    targets = len(arguments.paths) + (arguments.target_path is not None)
    return bool(arguments.replay and targets == 1 and arguments.golden_path is arguments.input_path is None)


def _read_input(arguments: argparse.Namespace) -> CompareInput:
    flagged = [path for path in (arguments.target_path, arguments.golden_path) if path is not None]
    paths = [*arguments.paths, *flagged]
    if arguments.input_path is not None and not paths:
        return load_compare_input(user_path(arguments.input_path))
    if _replays_one_dump(arguments):
        paths *= 2  # the dump stands in for its own bench
    elif arguments.input_path is not None or len(paths) != 2 or len(flagged) == 1:
        is_input_file = len(paths) == 1 and paths[0].endswith(".json") and Path(paths[0]).name not in DUMP_FILES
        raise UserError(
            "compare needs the target and the bench, each named once",
            f"msprobe compare -i {paths[0]}" if is_input_file else " or ".join(f"compare {form}" for form in FORMS),
        )
    return CompareInput(user_path(paths[0]), user_path(paths[1]), None, False, None, None)
