"""What a comparison of Ascend operator dumps is asked for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import NamedTuple

from msprobe.ascend.graph.operator_files import holds_operator_dumps
from msprobe.comparison.request import Request
from msprobe.core.files.reading import PathLike, optional_path

COSINE = "CosineSimilarity"
# In the order of the numbers by which `msaccucmp.py compare -alg` chooses them.
METRICS = (
    *(COSINE, "MaxAbsoluteError", "AccumulatedRelativeError", "RelativeEuclideanDistance"),
    *("KullbackLeiblerDivergence", "StandardDeviation", "MeanAbsoluteError", "RootMeanSquareError"),
    *("MaxRelativeError", "MeanRelativeError"),
)


class CustomMetric(NamedTuple):
    script: str
    settings: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class NetworkOptions:
    fusion: Path | None = None  # the target's graph, or a folder of graphs
    quantization: Path | None = None  # the quantiser's graph
    bench_fusion: Path | None = None  # the bench's graph, built with fusion off
    metrics: tuple[str, ...] = METRICS
    custom_metrics: Mapping[str, CustomMetric] = field(default_factory=dict)
    layout_scripts: Path | None = None
    selects: Callable[[int, int], bool] | None = None  # by an operator's id in the graph, and the highest id
    max_elements: int | None = None
    joins_slices: bool = True
    shows_overflow: bool = False


@dataclass(frozen=True, slots=True)
class OperatorRequest(Request):
    network: NetworkOptions = field(default_factory=NetworkOptions)


def with_operator_options(request: Request, graphs: Sequence[PathLike | None], is_asked_for: bool = False) -> Request:
    """Return an `OperatorRequest` if the target holds operator dumps or a graph is given, and else `request` itself.

    `graphs` are the target's, the quantiser's and the bench's.
    """
    fusion, quantization, bench_fusion = map(optional_path, graphs)
    if not (is_asked_for or fusion or quantization or bench_fusion or holds_operator_dumps(request.target)):
        return request
    given = {each.name: getattr(request, each.name) for each in fields(request)}
    return OperatorRequest(**given, network=NetworkOptions(fusion, quantization, bench_fusion))
