"""mindstudio-probe's `compare_checkpoints`, which gives the distance and the cosine of each weight of two models."""

import json
import logging
import math
import os
from typing import Any

from msprobe.comparison.checkpoints.stored_weight import StoredWeight
from msprobe.comparison.plan.checkpoint_sides import find_checkpoints
from msprobe.comparison.request import Request
from msprobe.comparison.results import Row, Table, Verdict
from msprobe.core.errors import UserError
from msprobe.core.files.output import replacing, writing_into
from msprobe.core.files.reading import PathLike, require_existing, user_path
from msprobe.core.text import first_few
from msprobe.dump.model import Tensor
from msprobe.pipeline.job import Outcome, run_job
from msprobe.report.summary_text import as_text


def compare_checkpoints(ckpt_path1: PathLike, ckpt_path2: PathLike, output_path: PathLike) -> dict[str, dict[str, Any]]:
    """Write `{name: {"l2", "cos", "numel", "shape"}}` to a new JSON file, and return it. The verdict is logged.

    Raises `UserError`, and writes nothing, if a part of either checkpoint is missing or cannot be read.
    """
    similarities, outcome = write_similarities(ckpt_path1, ckpt_path2, output_path)
    level = logging.INFO if outcome.summary.verdict is Verdict.PASS else logging.WARNING
    logging.getLogger("msprobe").log(level, "%s", as_text(outcome.lines()))
    return similarities


def write_similarities(target: PathLike, bench: PathLike, file: PathLike) -> tuple[dict[str, dict[str, Any]], Outcome]:
    """Do what `compare_checkpoints` does, but return the comparison's outcome too, and log nothing."""
    request, output = Request(user_path(target), user_path(bench)), user_path(file)
    if os.path.lexists(output):
        raise UserError(f"{output} exists already", remedy="name a new file, or move that one away")
    require_existing(request.target)
    require_existing(request.bench)
    if not find_checkpoints(request):
        remedy = "name two of Megatron's checkpoint folders, distributed checkpoints, or state dicts"
        raise UserError(f"{request.target} and {request.bench} are not both checkpoints", remedy)
    tables: list[Table] = []
    outcome = run_job(request, None, tables.append)
    if outcome.summary.incomplete:
        cause = f"the checkpoints cannot be compared: {first_few(outcome.summary.incomplete, 3, '; ')}"
        raise UserError(cause, remedy="copy the checkpoint again, or name another")
    rows = (row for table in tables for row in table.rows() if type(row.target) is StoredWeight)
    similarities = {row.target.name: entry for row in rows if (entry := _similarity(row))}
    with writing_into(output.parent), replacing(output) as draft:
        draft.write(json.dumps(similarities, indent=4).encode())
    return similarities, outcome._replace(files=[output])


def _similarity(row: Row) -> dict[str, Any] | None:
    target, bench, difference = row.target.content, row.bench and row.bench.content, row.difference
    if type(target) is not Tensor or type(bench) is not Tensor:
        return None
    if target.shape != bench.shape:
        shapes = [list(target.shape), list(bench.shape)]
        return {"l2": None, "cos": None, "numel": list(map(math.prod, shapes)), "shape": shapes}
    distance, cosine = (difference.distance, difference.cosine) if difference else (0.0, 1.0)  # else it is empty
    is_defined = not (difference and difference.nonfinite_mismatches)
    return {
        "l2": distance if is_defined else None,
        "cos": cosine if is_defined else None,
        "numel": math.prod(target.shape),
        "shape": list(target.shape),
    }
