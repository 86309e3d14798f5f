"""The comparison of two `grad_probe` runs, as scripts written for mindstudio-probe call it."""

import logging

from msprobe.capture.log_setup import show_messages
from msprobe.comparison.results import Verdict
from msprobe.core.files.reading import PathLike, user_path
from msprobe.core.text import printable
from msprobe.gradients.comparison import compare_runs, divergences_by_step
from msprobe.gradients.gradient_pairs import Divergence
from msprobe.gradients.similarity_files import NO_PLOTS, can_plot, write_comparisons
from msprobe.gradients.verdict import FixedLimits

log = logging.getLogger("msprobe")


class GradComparator:
    @classmethod
    def compare(cls, path1: PathLike, path2: PathLike, output_dir: PathLike) -> Divergence | None:
        """Write the similarities of two dumps, or of two ranks' folders, and return where they first diverge."""
        comparisons, unmatched = compare_runs(user_path(path1), user_path(path2), FixedLimits())
        write_comparisons(comparisons, user_path(output_dir), can_plot())
        first = next(iter(divergences_by_step(comparisons)), None)
        show_messages()
        for remark in unmatched if can_plot() else [*unmatched, NO_PLOTS]:
            log.warning("%s", remark)
        for doubt in divergences_by_step(comparisons, Verdict.WARNING):
            log.warning("%s", printable(str(doubt)))
        log.info("%s", printable(f"the gradients diverge at {first}") if first else "no gradient diverges")
        return first

    compare_distributed = compare
