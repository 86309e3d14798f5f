"""The shapes and statistics of weights, which workers compute once for each."""

from collections.abc import Iterable

from msprobe.core.errors import TensorFileError
from msprobe.core.pools.pool import Failure, Pool, Task
from msprobe.dump.model import Malformed, Tensor
from msprobe.dump.read.describe_files import statistics_of
from msprobe.formats.checkpoints.pieces import JoinedTensor


class Descriptions:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._known: dict[JoinedTensor, Tensor | Malformed] = {}

    def compute(self, tensors: Iterable[JoinedTensor]) -> None:
        new = [tensor for tensor in dict.fromkeys(tensors) if tensor not in self._known]
        tasks = [Task((tensor,), tensor.size, tuple(tensor.files)) for tensor in new]
        for index, result in self._pool.run(f"{__name__}:describe_in_worker", tasks):
            self._known[new[index]] = Malformed(result.reason) if isinstance(result, Failure) else result

    def __getitem__(self, tensor: JoinedTensor) -> Tensor | Malformed:
        if tensor not in self._known:
            self.compute([tensor])
        return self._known[tensor]


def describe_in_worker(tensor: JoinedTensor) -> Tensor | Malformed:
    try:
        return Tensor(tensor.dtype.name, tensor.shape, *(statistics_of(tensor()) if tensor.size else ()))
    except (TensorFileError, OSError) as error:
        return Malformed.from_error(error)
