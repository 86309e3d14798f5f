"""`msprobe grad_compare`."""

import argparse

from msprobe.cli import console
from msprobe.cli.options.argument_types import tolerance
from msprobe.cli.status import ExitStatus
from msprobe.comparison.results import Verdict
from msprobe.core.files.reading import user_path
from msprobe.gradients.comparison import compare_runs, divergences_by_step
from msprobe.gradients.similarity_files import NO_PLOTS, can_plot, write_comparisons
from msprobe.gradients.verdict import FixedLimits
from msprobe.report.summary_text import Line

_LISTED = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 1 when a gradient diverges, or only one side has a step or rank; 2 for unusable input."
    )
    add = parser.add_argument
    add("target", metavar="TARGET", help="a run's dump_path, or one rank's folder")
    add("bench", metavar="BENCH", help="the same, of the reference")
    add("-o", "--output_path", default="output", metavar="OUT", help="default: ./output")
    add("--min-similarity", type=tolerance, metavar="SHARE", help="judge the directions by this fixed limit")
    add("--norm-tolerance", type=tolerance, metavar="SHARE", help="judge the norms by this fixed limit")
    add("--no-plots", action="store_true", help="write only the tables")


def run(arguments: argparse.Namespace) -> ExitStatus:
    limits = FixedLimits(arguments.min_similarity, arguments.norm_tolerance)
    comparisons, unmatched = compare_runs(user_path(arguments.target), user_path(arguments.bench), limits)
    files = write_comparisons(comparisons, user_path(arguments.output_path), can_plot() and not arguments.no_plots)
    found = divergences_by_step(comparisons)
    doubts = divergences_by_step(comparisons, Verdict.WARNING)
    if found:
        verdict, words = Verdict.ERROR, f"the gradients diverge at step {found[0].step}"
        if doubts and doubts[0].step < found[0].step:
            words += f", and first move apart at step {doubts[0].step}"
    elif unmatched:
        verdict, words = Verdict.ERROR, "the comparison is incomplete"
    elif doubts:
        verdict, words = (
            Verdict.WARNING,
            f"the gradients move apart at step {doubts[0].step}, and rounding may explain that",
        )
    else:
        verdict, words = Verdict.PASS, "no gradient diverges"
    others = [str(divergence) for divergence in found[1:] if divergence.step == found[0].step]
    lines = [Line("Verdict", f"{verdict.value}: {words}", verdict)]
    lines += console.labelled("First", map(str, found[:1])) + console.labelled("Then", others, most=_LISTED)
    lines += console.labelled("Warning", map(str, doubts), Verdict.WARNING, most=_LISTED)
    lines += console.labelled("Incomplete", unmatched, Verdict.ERROR, most=_LISTED)
    if not (can_plot() or arguments.no_plots):
        lines.append(Line("Note", NO_PLOTS))
    console.show(lines + console.file_lines(files))
    return ExitStatus.FAILED if found or unmatched else ExitStatus.OK
