"""The work of `AclGraphDumper`: collecting what modules see, in eager code and in replays, and writing it as steps."""

import functools
import weakref
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from msprobe.capture.selection import CallId
from msprobe.capture.session import ConfigSource, Session
from msprobe.capture.sinks.base import Sink
from msprobe.capture.step import PendingRecord, Step
from msprobe.config.config_json.schema import Values
from msprobe.core.errors import UserError
from msprobe.dump.model import Phase
from msprobe.pytorch.record import compiled
from msprobe.pytorch.record.control import TorchControl
from msprobe.pytorch.record.device import backends, reduction
from msprobe.pytorch.record.graphs import hooks
from msprobe.pytorch.record.graphs.snapshots import Kept, Snapshot, SnapshotDescriber, replace_leaves, take_snapshot

_UNKNOWN_GRAPH = "a graph was replayed that had been captured before start(), and its modules are not recorded"
_UNKNOWN_CAPTURE = "modules were captured into a graph of a kind whose replays cannot be followed"
_NOTHING_SEEN = "no module was seen; if the model is compiled, clear the compiler's cache, which lacks the hooks"
_ONLY_EXTREMES = (
    "a large tensor with NaN, infinities or a mask has only its max and min; list its module in tensor_list"
)
_hook_keys = count(-1000, -1)  # PyTorch counts up from 0


class _Event(NamedTuple):
    """The beginning or the end of a module's call."""

    operator: str
    values: dict[str, Any]  # as a `hooks.Listener` gets them, with a snapshot for each tensor
    snapshots: list[Snapshot]


class GraphRecording(TorchControl):
    def __init__(self, config_file: Path | None) -> None:
        session = Session(ConfigSource(config_file, {"level": "L0"}), "pytorch")
        if session.config.task not in ("statistics", "tensor") or session.config.enable_dataloader:
            raise UserError(
                'AclGraphDumper records only the tasks "statistics" and "tensor", without "enable_dataloader"',
                remedy="change the config, or run without graphs and use PrecisionDebugger",
            )
        super().__init__(session, None)
        self._hook_key = next(_hook_keys)
        self._model: nn.Module | None = None
        self._modules: dict[str, nn.Module] = {}  # by operator
        self._hooks: list[hooks.ModuleHooks] = []
        self._graphs: weakref.WeakKeyDictionary[object, list[_Event]] = weakref.WeakKeyDictionary()
        self._capturing: list[_Event] | None = None
        self._ran: list[tuple[list[_Event], Kept]] = []
        self._omissions: dict[str, None] = {}
        self._is_due = False

    def hook_model(self, model: Any) -> None:
        model = model.unwrap() if not isinstance(model, nn.Module) and hasattr(model, "unwrap") else model  # vLLM's
        if not isinstance(model, nn.Module):
            raise UserError(f"the model is a {type(model).__name__}", remedy="give an nn.Module")
        self._is_due = self.session.is_due(self._rank())
        if model is self._model:
            return
        self._unhook()
        self._model = model
        device = next((tensor.device for tensor in model.parameters()), torch.device("cpu"))
        with torch.inference_mode(False):
            order = torch.zeros(1, device=device)
        for dtype in (torch.float32, torch.int32):  # during a capture, nothing can be copied to the device
            reduction.tables(device, dtype)
        for path, module in model.named_modules():
            if compiled.unwrapped(module) is not module:  # the wrapper of `torch.compile`, which the eager model lacks
                continue
            path = compiled.eager_path(f"{path}.").removesuffix(".")
            operator = f"Module.{path or 'root'}.{type(module).__name__}"
            self._modules[operator] = module
            listener = functools.partial(self._observe, operator)
            self._hooks.append(hooks.ModuleHooks(module, self._hook_key, order, listener))
        for graph in backends.graph_classes():
            self.replaced.wrap(graph, "capture_begin", self._beginning_wrapper)
            self.replaced.wrap(graph, "capture_end", self._ending_wrapper)
            self.replaced.wrap(graph, "replay", self._replay_wrapper)

    def end_step(self, is_kept: bool) -> None:
        ran, self._ran = self._ran, []
        omissions = list(self._omissions)
        self._omissions = dict.fromkeys({_UNKNOWN_CAPTURE}.intersection(omissions))  # that one holds for later steps
        if not is_kept:
            return
        if self._is_due and (step := self.session.current_step(self._rank(), self._new_describer, self._environment)):
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                self.session.run_for_save(step, functools.partial(self._write, step, ran, omissions))
        self.session.end_step()
        self.session.step_number += 1
        self._is_due = self.session.is_due(self._rank())

    def close(self) -> None:
        self._unhook()
        super().close()

    def _new_describer(self, summary_mode: str, sink: Sink) -> SnapshotDescriber:
        return SnapshotDescriber(summary_mode, defers_saving=False)

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._model, self._modules = None, {}

    def _observe(self, operator: str, values: dict[str, Any]) -> None:
        is_captured = backends.is_any_capturing()
        if is_captured and self._capturing is None:
            self._omissions[_UNKNOWN_CAPTURE] = None
        elif is_captured and self._capturing is not None:  # due or not: a graph serves the later steps too
            self._capturing.append(self._new_event(operator, values))
        elif self._is_due:
            self._keep([self._new_event(operator, values)], is_replay=False)

    def _new_event(self, operator: str, values: dict[str, Any]) -> _Event:
        config, snapshots = self.session.config, []
        section = config.section
        assert isinstance(section, Values)
        pieces = section.names if config.task == "tensor" else config.statistics.tensor_list
        name = f"{operator}.forward."
        is_listed = any(piece in name or piece.startswith(name) for piece in pieces)
        is_whole = is_listed or (config.task == "tensor" and not pieces) or section.summary_mode != "statistics"

        def take(tensor: torch.Tensor) -> Snapshot:
            snapshots.append(take_snapshot(tensor, section.slices, is_whole))
            return snapshots[-1]

        return _Event(operator, replace_leaves(values, torch.Tensor, take), snapshots)

    def _keep(self, events: list[_Event], is_replay: bool) -> None:
        try:
            with torch._C.DisableTorchFunction():
                self._ran.append((events, Kept([each for event in events for each in event.snapshots], is_replay)))
        except RuntimeError as error:  # such as a lack of memory, which must not end the user's program
            self._omissions[f"a replay could not be recorded: {error}"] = None

    def _beginning_wrapper(self, begin: Callable[..., Any]) -> Callable[..., Any]:
        def begin_and_collect(graph: object, *args: Any, **kwargs: Any) -> Any:
            self._capturing = self._graphs[graph] = []
            return begin(graph, *args, **kwargs)

        return begin_and_collect

    def _ending_wrapper(self, end: Callable[..., Any]) -> Callable[..., Any]:
        def stop_collecting(graph: object, *args: Any, **kwargs: Any) -> Any:
            self._capturing = None
            return end(graph, *args, **kwargs)

        return stop_collecting

    def _replay_wrapper(self, replay: Callable[..., Any]) -> Callable[..., Any]:
        def replay_and_keep(graph: object, *args: Any, **kwargs: Any) -> Any:
            outcome = replay(graph, *args, **kwargs)
            if (events := self._graphs.get(graph)) is None:
                self._omissions[_UNKNOWN_GRAPH] = None
            elif self._is_due and events:
                self._keep(events, is_replay=True)
            return outcome

        return replay_and_keep

    def _write(self, step: Step, ran: list[tuple[list[_Event], Kept]], omissions: list[str]) -> None:
        for omission in omissions if ran or omissions else [_NOTHING_SEEN]:
            step.omit(omission)
        running: list[tuple[CallId, PendingRecord | None]] = []
        for operator, values in _values_on_host(ran):
            if "result" not in values:
                call = step.identify(operator, running[-1][0] if running else None)
                if record := step.open(call, Phase.FORWARD):
                    step.describe_inputs(record, values["args"], values["kwargs"])
                    if values["buffers"] and step.wants("input"):
                        record.data["buffers"] = step.describe(record, "buffers", values["buffers"])
                running.append((call, record))
                continue
            while running:  # a call that raised has no end
                call, record = running.pop()
                if record and call.operator == operator:
                    parameters = dict(self._modules[operator].named_parameters(recurse=False))
                    step.describe_results(record, values["result"], parameters)
                step.close(call, Phase.FORWARD, record)
                if call.operator == operator:
                    break
        for call, record in reversed(running):
            step.close(call, Phase.FORWARD, record)
        if isinstance(step.describer, SnapshotDescriber) and step.describer.has_weak_rows:
            step.omit(_ONLY_EXTREMES)


def _values_on_host(ran: list[tuple[list[_Event], Kept]]) -> Iterator[tuple[str, dict[str, Any]]]:
    for events, kept in ran:
        with_content = kept.fetch()
        for event in events:
            yield event.operator, replace_leaves(event.values, Snapshot, with_content)
