"""`similarities.csv`, and a plot of each of its rows."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from msprobe.core.files.output import replacing, writing_into
from msprobe.formats.tables.csv_writer import csv_text
from msprobe.gradients.comparison import RankComparison
from msprobe.gradients.gradient_folders import file_stem

NO_PLOTS = "there are no plots, as they need matplotlib: pip install matplotlib"


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def write_comparisons(comparisons: Sequence[RankComparison], output: Path, with_plots: bool) -> list[Path]:
    files = []
    for comparison in comparisons:
        folder, steps = output / comparison.rank, comparison.steps
        rows = [[name, *(str(own.get(step, "")) for step in steps)] for name, own in comparison.similarities.items()]
        with writing_into(folder):
            with replacing(table := folder / "similarities.csv") as file:
                file.write(csv_text(["step", *map(str, steps)], rows).encode("utf-8-sig"))
            files += [table, _plot(comparison, folder / "similarities_picture")] if with_plots else [table]
    return files


def _plot(comparison: RankComparison, folder: Path) -> Path:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    folder.mkdir(exist_ok=True)
    figure = Figure(figsize=(6, 3.5))
    figure.subplots_adjust(bottom=0.15)
    axes = figure.subplots()
    axes.set(xlabel="step", ylabel="share of equal directions", ylim=(-0.03, 1.03))
    axes.set_xlim(comparison.steps[0] - 0.5, comparison.steps[-1] + 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    (line,) = axes.plot([], marker=".")
    for name, by_step in comparison.similarities.items():
        line.set_data(list(by_step), list(by_step.values()))
        axes.set_title(name, parse_math=False)
        with replacing(folder / f"{file_stem(name)}_similarities.png") as file:
            figure.savefig(file, format="png")
    return folder
