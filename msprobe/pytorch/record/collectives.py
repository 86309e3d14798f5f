"""`torch.distributed` calls. Their results are their arguments, read again once the data has arrived."""

import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from msprobe.pytorch.record.api_names import Api
from msprobe.pytorch.record.as_typed import Arguments
from msprobe.pytorch.record.forward import Forward
from msprobe.pytorch.record.observer import Observer
from msprobe.pytorch.record.values import tensors_in
from msprobe.pytorch.record.writes import Write

# Their first argument only receives, and is uninitialized until then.
_RECEIVE_FIRST = re.compile(r"_?all_gather|all_to_all|_?reduce_scatter|i?recv|scatter")
_RECEIVING_KEYWORDS = ("output", "output_tensor", "output_tensor_list", "tensor_list", "gather_list")
_NOT_LAUNCHED = object()


class _InFlight(NamedTuple):
    forward: Forward
    results: list[Any]
    writes: list[Write]
    works: list[Any]  # those that have not been waited for
    queued_in: Any = None  # the process group, for a call inside `_coalescing_manager`


class Collectives:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._in_flight: list[_InFlight] = []

    def end_or_await(self, api: Api, forward: Forward, arguments: Arguments, returned: object) -> None:
        """End the record of a call that has returned, or leave that to `wait()` if it is asynchronous."""
        results = [*arguments[0], *arguments[1].values()]
        writes = written_arguments(api, arguments)
        if forward.record and (group := coalescing_group(results)):
            # It has only been queued, and has returned nothing or a placeholder that raises when it is touched.
            self._in_flight.append(_InFlight(forward, results, writes, [_NOT_LAUNCHED], group))
        elif forward.record and (works := works_in(returned)):
            self._in_flight.append(_InFlight(forward, results, writes, works))
        else:
            forward.end(results, writes=writes)

    def coalescing_wrapper(self, launch: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a method by which `_coalescing_manager` launches what has been queued. Its callers hold it by name."""

        def launch_and_await(group: "dist.ProcessGroup", *args: Any, **kwargs: Any) -> Any:
            work = launch(group, *args, **kwargs)
            # A manager that was given a device launches twice, and only the second work counts.
            is_last = launch.__name__ == "_end_coalescing" or not sys._getframe(1).f_locals.get("device")
            if is_last and group not in _queues():
                self._observer.run(self._after_launch, group, work)
            return work

        return launch_and_await

    def waiting_wrapper(self, wait: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `Work.wait`. There is no hook for it, and only after it may the buffers be read."""

        def wait_and_record(work: "dist.Work", *args: Any, **kwargs: Any) -> Any:
            outcome = wait(work, *args, **kwargs)
            self._observer.run(self._after_wait, work)
            return outcome

        return wait_and_record

    def close_unawaited(self) -> None:
        """Close the records of the calls that nobody has waited for. They have no results to show."""
        in_flight, self._in_flight = self._in_flight, []
        for forward, _, writes, *_ in in_flight:
            self._observer.sources.end(write.tensor for write in writes)
            forward.abort(None)
            self._observer.step.omit(f"{forward.call.operator} has no results, as wait() was not called before stop()")

    def _after_launch(self, group: object, work: object) -> None:
        for call in self._in_flight:
            if call.queued_in is group and call.works == [_NOT_LAUNCHED]:
                call.works[:] = [work]
        if work is None:  # the backend has made the current stream wait
            self._after_wait(None)

    def _after_wait(self, work: object) -> None:
        for call in list(self._in_flight):
            call.works[:] = [other for other in call.works if other is not work]
            if not call.works:
                self._in_flight = [other for other in self._in_flight if other is not call]
                call.forward.end(call.results, writes=call.writes)


def sent_arguments(api: Api, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Return the arguments, with None for those that only receive."""
    receiving = 0 if _RECEIVE_FIRST.match(api.name) else 1 if api.name == "gather" else None
    keywords = (*_RECEIVING_KEYWORDS, *(["tensor"] if api.name in ("recv", "irecv", "scatter") else []))
    if api.name == "broadcast" and not _is_source(*args, **kwargs):
        receiving, keywords = 0, ("tensor",)
    if api.name == "batch_isend_irecv" and args:
        args = ([None if op.op.__name__ == "irecv" else op for op in args[0]],)
    return (
        tuple(None if index == receiving else value for index, value in enumerate(args)),
        {key: None if key in keywords else value for key, value in kwargs.items()},
    )


def written_arguments(api: Api, arguments: Arguments) -> list[Write]:
    if api.name == "batch_isend_irecv":
        operations = [*arguments[0], *arguments[1].values()][0]
        return [Write(operation.tensor) for operation in operations if operation.op.__name__ == "irecv"]
    if api.name in ("all_reduce", "reduce"):
        return [Write(tensor) for tensor in tensors_in(arguments)]
    args, kwargs = sent_arguments(api, *arguments)
    pairs = zip([*arguments[0], *arguments[1].values()], [*args, *kwargs.values()], strict=True)
    return [Write(tensor) for given, sent in pairs if sent is None for tensor in tensors_in(given)]


def works_in(returned: object) -> list[Any]:
    return [work for work in (returned if isinstance(returned, list) else [returned]) if hasattr(type(work), "wait")]


def _queues() -> dict[Any, list[Any]]:
    """Return the queued calls of each group that is inside `_coalescing_manager`."""
    return dist.distributed_c10d._world.pg_coalesce_state


def coalescing_group(arguments: list[Any]) -> Any:
    """Return the process group of a call with these arguments, if the call will only run when its block ends."""
    if not _queues():
        return None
    group = next((value for value in arguments if isinstance(value, dist.ProcessGroup)), dist.group.WORLD)
    tensors = tensors_in(arguments)
    is_queued = any(queued.tensor is tensor for queued in _queues().get(group, ())[-1:] for tensor in tensors)
    # An accelerator's backend also holds back all other collectives, if the manager was given a device.
    return group if is_queued or (group in _queues() and not all(tensor.is_cpu for tensor in tensors)) else None


def _is_source(
    tensor: Any = None, src: Any = None, group: Any = None, async_op: Any = None, group_src: Any = None, **_: Any
) -> bool:
    """Say whether this rank is the one that sends, given the arguments of `broadcast`."""
    return bool(dist.get_rank() == src if group_src is None else dist.get_rank(group) == group_src)
