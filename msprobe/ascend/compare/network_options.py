"""What a comparison of Ascend operator dumps is asked for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

COSINE = "CosineSimilarity"
# By the numbers that the original gives them.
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
