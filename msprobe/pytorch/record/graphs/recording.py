"""The work of `AclGraphDumper`: collecting what modules see, in eager code and in replays, and writing it as steps."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from msprobe.capture.selection import CallId
from msprobe.capture.session import ConfigSource, Session
from msprobe.capture.sinks.base import Sink
from msprobe.capture.step import PendingRecord, Step
from msprobe.capture.values import apply_slices
from msprobe.config.config_json.schema import Values
from msprobe.core.errors import UserError
from msprobe.dump.model import Phase
from msprobe.pytorch.record.control import TorchControl
from msprobe.pytorch.record.device import backends, reduction
from msprobe.pytorch.record.graphs import hooks
from msprobe.pytorch.record.graphs.snapshots import Replayed, Snapshot, SnapshotDescriber, take_snapshot

_UNKNOWN_GRAPH = "a graph was replayed that had been captured before start(), and its modules are not recorded"
_UNKNOWN_CAPTURE = "modules were captured into a graph of a kind whose replays cannot be followed"
_NOTHING_SEEN = "no module was seen; if the model is compiled, clear the compiler's cache, which lacks the hooks"
_numbers = count()


class _Event(NamedTuple):
    """The beginning or the end of a module's call."""

    operator: str
    form: str
    snapshots: list[Snapshot]
    integers: Sequence[int]


class GraphRecording(TorchControl):
    def __init__(self, config_file: Path | None) -> None:
        session = Session(ConfigSource(config_file, {"level": "L0"}), "pytorch")
        if session.config.task not in ("statistics", "tensor") or session.config.enable_dataloader:
            raise UserError(
                'AclGraphDumper records only the tasks "statistics" and "tensor", without "enable_dataloader"',
                remedy="change the config, or run without graphs and use PrecisionDebugger",
            )
        super().__init__(session, None)
        self._number = next(_numbers)
        self._model: nn.Module | None = None
        self._modules: dict[str, nn.Module] = {}  # by operator
        self._handles: list[Any] = []
        self._graphs: weakref.WeakKeyDictionary[object, list[_Event]] = weakref.WeakKeyDictionary()
        self._capturing: list[_Event] | None = None
        self._ran: list[tuple[list[_Event], Replayed]] = []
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
            if "_orig_mod" in module._modules:  # the wrapper of `torch.compile`, which the eager model lacks
                continue
            path = ".".join(part for part in path.split(".") if part != "_orig_mod")
            operator = f"Module.{path or 'root'}.{type(module).__name__}"
            self._modules[operator] = module
            self._handles += hooks.hook_module(module, operator, self._number, order)
        hooks.listeners[self._number] = self._observe
        for graph in backends.graph_classes():
            self.replaced.wrap(graph, "capture_begin", self._beginning_wrapper)
            self.replaced.wrap(graph, "capture_end", self._ending_wrapper)
            self.replaced.wrap(graph, "replay", self._replay_wrapper)

    def end_step(self, is_kept: bool) -> None:
        ran, self._ran = self._ran, []
        omissions = list(self._omissions)
        self._omissions.pop(_UNKNOWN_GRAPH, None)  # the others hold for all later steps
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
        hooks.listeners.pop(self._number, None)
        while self._handles:
            self._handles.pop().remove()
        self._model, self._modules = None, {}

    def _observe(self, operator: str, form: str, tensors: Sequence[torch.Tensor], integers: Sequence[int]) -> None:
        is_captured = backends.is_any_capturing()
        if is_captured and self._capturing is None:
            self._omissions[_UNKNOWN_CAPTURE] = None
        elif is_captured or self._is_due:  # a graph serves the later steps too
            with torch._C.DisableTorchFunction():
                event = _Event(operator, form, [self._snapshot(operator, tensor) for tensor in tensors], integers)
                if is_captured and self._capturing is not None:
                    self._capturing.append(event)
                else:
                    self._ran.append(([event], Replayed(event.snapshots, must_copy=False)))

    def _snapshot(self, operator: str, tensor: torch.Tensor) -> Snapshot:
        section = self.session.config.section
        assert isinstance(section, Values)
        is_tensor_task = self.session.config.task == "tensor"
        pieces = section.names if is_tensor_task else self.session.config.statistics.tensor_list
        name = f"{operator}.forward."
        is_whole = any(piece in name or piece.startswith(name) for piece in pieces) or (is_tensor_task and not pieces)
        try:
            return take_snapshot(apply_slices(tensor, section.slices), is_whole or section.summary_mode != "statistics")
        except RuntimeError:  # the device refuses it
            return Snapshot(tuple(tensor.shape), tensor.dtype, None)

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
                with torch._C.DisableTorchFunction():
                    snapshots = [snapshot for event in events for snapshot in event.snapshots]
                    self._ran.append((events, Replayed(snapshots, must_copy=True)))
            return outcome

        return replay_and_keep

    def _write(self, step: Step, ran: list[tuple[list[_Event], Replayed]], omissions: list[str]) -> None:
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


def _values_on_host(ran: list[tuple[list[_Event], Replayed]]) -> Iterator[tuple[str, dict[str, Any]]]:
    for events, replayed in ran:
        snapshots = replayed.on_host()
        for operator, form, own, integers in events:
            yield operator, hooks.rebuild(form, list(islice(snapshots, len(own))), integers)
