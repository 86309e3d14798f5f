"""The options and the names of the files that a comparison writes."""

from dataclasses import dataclass
from pathlib import Path

from msprobe.comparison.plan.dump_pairs import Place
from msprobe.dump.model import Format
from msprobe.report.sheets.columns import Dialect


@dataclass(frozen=True, slots=True)
class Output:
    folder: Path
    dialect: Dialect = Dialect.V26
    excel: bool = True  # or else CSV
    highlight: bool = True
    advisor: bool = False
    suffix: str = ""  # goes into each table's name, ahead of the time stamp


def file_stem(place: Place, kind: str) -> str:
    """Return a result file's path inside the output folder, up to its time stamp."""
    if place.format is Format.OPERATORS:
        return "_".join((*place.label, kind.removeprefix("compare_")))
    if place.format is Format.GRAPH and place.label:
        return f"{kind}_{place.rank or 0}_{place.step or 0}"
    subfolder, label = (f"{place.section}/{place.label[0]}/", place.label[1:]) if place.section else ("", place.label)
    prefix = "debug_" if place.is_debug else ""
    return subfolder + prefix + "_".join((kind, *label))


def table_label(place: Place) -> str:
    """Return what tells a table from the others of its run, such as `step0/rank1`."""
    return "/".join(filter(None, (place.section, *place.label, "debug" if place.is_debug else "")))
