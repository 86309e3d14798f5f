"""A request to compare Ascend operator dumps."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields

from msprobe.ascend.compare.network_options import NetworkOptions
from msprobe.ascend.graph.operator_files import holds_operator_dumps
from msprobe.comparison.request import Request
from msprobe.core.files.reading import PathLike, optional_path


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
