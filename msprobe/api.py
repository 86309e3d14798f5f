"""The public Python functions."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msprobe.ascend.compare.operator_request import with_operator_options
from msprobe.ascend.convert.batch import convert_dumps
from msprobe.ascend.convert.conversion_options import ConversionOptions
from msprobe.comparison.kept_tables import KeptTables
from msprobe.comparison.request import Request
from msprobe.comparison.results import Coverage, Finding, Verdict
from msprobe.config.mappings import MappingSource, load_matching
from msprobe.config.parallel_sizes import parse_sizes
from msprobe.config.policy import load_policy
from msprobe.core.errors import UserError
from msprobe.core.files.reading import PathLike, user_path
from msprobe.core.pools.pool import DEFAULT_TIMEOUT
from msprobe.gate.review import PolicyReview
from msprobe.pipeline.job import Outcome, run_job
from msprobe.pipeline.write_results import sheet_for
from msprobe.profiler.framework.sliced_files import choose_devices
from msprobe.profiler.framework.task_descriptions import Framework, read_description
from msprobe.report.result_names import Output
from msprobe.report.sheets.columns import Dialect
from msprobe.report.summary_text import as_text

if TYPE_CHECKING:
    import numpy
    import pandas
    from distributed import Client


class Comparison:
    """What `compare`, `compare_models` or `check_run` found. Printed, it reads like the command's output."""

    def __init__(self, outcome: Outcome, tables: KeptTables, described: int = 1) -> None:
        self._outcome, self._tables = outcome, tables
        self._described = described  # the findings that it prints in full

    @property
    def verdict(self) -> Verdict:
        """The worst verdict of the run. It equals its text: `"pass"`, `"warning"` or `"error"`."""
        return self._outcome.summary.verdict

    @property
    def effects(self) -> list[str]:
        """How the differences affect the results: the error of the loss, and the first token that differs."""
        return list(self._outcome.summary.effects)

    @property
    def layouts(self) -> list[str]:
        """How each side was put together. Empty unless the runs are laid out differently."""
        return list(self._outcome.summary.layouts)

    @property
    def controls(self) -> list[str]:
        """How much the controls measured, and why any of them was not used."""
        return list(self._outcome.summary.controls)

    @property
    def next_steps(self) -> list[str]:
        """The commands of the experiments that would decide what these dumps could not."""
        return list(self._outcome.summary.next_steps)

    @property
    def findings(self) -> list[Finding]:
        """The calls at fault, the likeliest first. Empty when the runs agree."""
        return list(self._outcome.summary.findings)

    @property
    def coverage(self) -> Coverage:
        return self._outcome.summary.coverage

    @property
    def incomplete(self) -> list[str]:
        """What should have been compared and could not be."""
        return list(self._outcome.summary.incomplete)

    @property
    def files(self) -> list[Path]:
        return list(self._outcome.files)

    def to_dataframe(self) -> "pandas.DataFrame":
        """Return the result table's rows and columns, for all ranks and steps, plus `Step` and `Rank`."""
        from msprobe.report.sheets.dataframe import to_dataframe

        return to_dataframe(sheet_for(table, Dialect.V26) for table in self._tables)

    def __repr__(self) -> str:
        return as_text(self._outcome.lines(self._described))

    def _repr_html_(self) -> str:
        from msprobe.report.notebook import as_html

        return as_html(self._outcome.lines(self._described))


def compare(
    target: PathLike,
    bench: PathLike | None = None,
    output: PathLike | None = None,
    *,
    ranks: Collection[int] = (),
    steps: Collection[int] = (),
    jobs: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    fuzzy_match: bool = False,
    api_mapping: MappingSource = None,
    cell_mapping: MappingSource = None,
    data_mapping: MappingSource = None,
    layer_mapping: MappingSource = None,
    policy: PathLike | None = None,
    fusion_rule_file: PathLike | None = None,
    quant_fusion_rule_file: PathLike | None = None,
    close_fusion_rule_file: PathLike | None = None,
    replay: bool = False,
    control: PathLike | Sequence[PathLike] | None = None,
    scheduler: "str | Client | None" = None,
    resume: bool = False,
    repeated: bool = False,
    consistent_check: bool = False,
    module_names: PathLike | Mapping[str, Any] | None = None,
    sizes: tuple[Mapping[str, Any], Mapping[str, Any]] | None = None,
) -> Comparison:
    """Compare two dumps: files, rank folders, step folders or whole dump roots. Or two checkpoints, or loose tensors.

    With `output`, the command's result files are written into that folder. Empty `ranks` or `steps` mean all.
    A mapping is the path of a YAML file, or what that file would hold, and `policy` the path of one.
    The rule files are the graphs that go with Ascend operator dumps. `replay` computes the suspects again in float64,
    or without a bench every call. `scheduler` is a Dask cluster to compare on. `resume` goes on from what a stopped
    comparison into `output` had finished.
    `control` is one or more further runs that are known to be right, and show how far rounding moves each tensor.
    `repeated` says that both dumps are of one side, so that the first call whose results differ is a finding.
    Runs that are laid out differently need no option if msprobe recorded them. `consistent_check` compares any two
    runs that way, and `module_names` extends the table of names. For mindstudio-probe's dumps, `sizes` gives the
    target's and the bench's, as in `({"tp": 4, "pp": 2}, {})`.
    Raises `UserError` for input that cannot be used.
    """
    matching = load_matching(
        fuzzy_match, api_mapping, cell_mapping, data_mapping, layer_mapping, module_names=module_names
    )
    if bench is None and not replay:
        raise UserError("compare needs a bench", remedy="give one, or check the target by itself with replay=True")
    sides = user_path(target), user_path(target if bench is None else bench)
    request = Request(*sides, ranks, steps, jobs=jobs, timeout=timeout, matching=matching)
    request = with_operator_options(request, (fusion_rule_file, quant_fusion_rule_file, close_fusion_rule_file))
    request = replace(request, replays=replay, has_bench=bench is not None, scheduler=scheduler, resumes=resume)
    request = replace(request, arranges=consistent_check, sizes=None if sizes is None else parse_sizes(sizes))
    controls = [control] if isinstance(control, str | os.PathLike) else control or ()
    request = replace(request, controls=tuple(map(user_path, controls)), is_repetition=repeated)
    tables = KeptTables()
    review = None if policy is None else PolicyReview(load_policy(user_path(policy)))
    outcome = run_job(request, None if output is None else Output(user_path(output)), tables.add, review=review)
    return Comparison(outcome, tables)


def check_run(folder: PathLike, output: PathLike | None = None, *, tensorboard: PathLike | None = None) -> Comparison:
    """Find the first NaN, spike, collapse and drifted replica in one run that `msprobe.pytorch.monitor` watched.

    With `output`, the result files of `msprobe monitor` are written into that folder, and with `tensorboard` the
    run's curves into that one. Raises `UserError` for input that cannot be used.
    """
    from msprobe.pipeline.single_run import check_single_run

    tables, files = KeptTables(), None if output is None else Output(user_path(output))
    curves = None if tensorboard is None else user_path(tensorboard)
    return Comparison(check_single_run(user_path(folder), files, tables.add, curves), tables)


def load(
    path: PathLike,
    key: str | None = None,
    *,
    dtype: str | None = None,
    layout: str | None = None,
    default_layouts: Mapping[int, str] | None = None,
) -> "numpy.ndarray[Any, Any]":
    """Load one tensor from any file that msprobe reads. bfloat16 and 8-bit floats come as float32.

    `key` chooses in a file of several: `output.0` in an Ascend dump. `dtype` settles a `.npy` file of raw bytes.
    An Ascend tensor comes without padding in `layout`, or else in the layout for its rank: NCHW for 4, NCDHW for 5 and
    ND for any other, unless `default_layouts` says otherwise, as in `{4: "NHWC"}`. A guess is logged.
    """
    from msprobe.formats.stored import widened
    from msprobe.inspection.opening import Reading, open_tensor

    opened = open_tensor(user_path(path), Reading(key, dtype, layout, default_layouts))
    if opened.remark:
        logging.getLogger("msprobe").warning("%s: %s", opened.name, opened.remark)
    return widened(opened.tensor.read()).copy(order="C")


def convert(
    source: PathLike, output: PathLike, *, layout: str | None = None, file_type: str = "npy", jobs: int | None = None
) -> list[Path]:
    """Convert an Ascend dump, or a folder of them, as `msprobe convert` does. Returns the files that it wrote.

    Without `layout`, tensors stay as the device stored them. If any fails, the others are still written, and then
    `UserError` is raised.
    """
    converted = convert_dumps([user_path(source)], user_path(output), ConversionOptions(file_type, layout), jobs)
    for remark in converted.remarks:
        logging.getLogger("msprobe").warning("%s", remark)
    for first, *_ in converted.failures.values():
        raise UserError(f"{len(converted.failures):,} of the dumps failed, the first {first.cause}", first.remedy)
    return converted.files


def read_framework(job: PathLike, device: int | str | None = None, *, type_codes: str | None = None) -> Framework:
    """Read the `Framework.*` profiler files of MindSpore 0.5 to 1.1. `device` is needed only if the job has several.

    The result has `task_map`, `points`, `has_operator(name)`, and `problems` for the lines that could not be read.
    """
    if device is not None and not str(device).isdecimal():
        raise UserError(f"device is {device!r}", remedy="give a whole number from 0 up")
    found = choose_devices(user_path(job), None if device is None else int(device))
    if len(found) > 1:
        raise UserError(f"{job} has files of several devices", remedy=f"choose among {', '.join(map(str, found))}")
    return read_description(*found.popitem(), type_codes)
