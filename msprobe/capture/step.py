"""One rank's record of one step: call numbers, filters, and the way from a call's values to the files."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, Protocol

from msprobe.capture.layout import Layout, Pass
from msprobe.capture.selection import CallId, Selection
from msprobe.capture.setup_file import SetupFile
from msprobe.capture.sinks.base import Sink
from msprobe.capture.stacks import Stacks
from msprobe.capture.tensor_files import Snapshot, TensorFiles
from msprobe.config.config_json.schema import Config, Filters, Slice
from msprobe.dump.model import OPTIMIZER_PREFIX, Phase
from msprobe.dump.write.journal import Journal
from msprobe.dump.write.row_sums_file import RowSumsFile

log = logging.getLogger("msprobe")

MAX_WAITING_CALLS = 20_000  # statistics leave the device once per step, or once this many calls wait for theirs
KeepTensor = Callable[[dict[str, Any], str, Callable[[], Snapshot]], None]  # takes a tensor's JSON, row and content
# From a tensor and its row to its `source` and `kept_source`.
TraceSource = Callable[[Any, str], tuple[str, str | None]]
StoreRowSums = Callable[[bytes], int]  # from a tensor's numbers to their offset in the file
_LOGICAL_OPERATORS = ("Module.", "Optimizer.", "Model.")


class Rank(NamedTuple):
    number: int | None  # None for a single process, which counts as rank 0
    world_size: int | None  # None where the user gave the rank by hand


class Describer(Protocol):
    """Turns a framework's values into JSON."""

    slices: Sequence[Slice]

    def describe(self, value: object, row: str, record: "PendingRecord") -> Any:
        """Return the JSON for any value. Statistics that are still on a device are filled in by `fetch`."""

    def is_waiting(self) -> bool: ...

    def fetch(self) -> None: ...


@dataclass(slots=True)
class PendingRecord:
    """The record of a call, until it is written."""

    name: str
    call: CallId
    phase: Phase
    keep: KeepTensor | None = None
    trace: TraceSource | None = None
    data: Any = field(default_factory=dict)  # what `dump.json` gets under the call's name
    stack: tuple[str, ...] = ()
    store_row_sums: StoreRowSums | None = None

    @property
    def is_at_module_boundary(self) -> bool:
        """Say whether this is the record of a module, a pass or an optimizer, which any layout of a run has."""
        return self.call.operator.startswith(_LOGICAL_OPERATORS) and self.phase is not Phase.SAVED


class Step:
    """One rank's record of one step. Any method but `fail` may raise `OSError`, or online `LinkError`."""

    def __init__(
        self, config: Config, folder: Path, header: Mapping[str, object], describer: Describer, sink: Sink
    ) -> None:
        self.config, self.folder, self.describer, self.sink = config, folder, describer, sink
        self.is_on = False  # between start() and stop()
        self.has_failed = False
        filters = config.section if isinstance(config.section, Filters) else Filters()
        self._selection = Selection(Filters() if config.level == "debug" else filters, config.level == "mix")
        self._directions = {"forward", "backward"}.intersection(filters.data_mode) or {"forward", "backward"}
        self._sides = {"input", "output"} if sink.records_values else set()
        if not sink.needs_inputs_and_outputs:
            self._sides = self._sides.intersection(filters.data_mode) or self._sides
        self._is_filtered = bool(filters.names or filters.scope or set(filters.data_mode) - {"all"})
        self._has_modules = config.level in ("L0", "mix")
        writes_stack_and_construct = config.level != "debug" and (config.extra_info or not sink.records_values)
        self._stacks = Stacks() if writes_stack_and_construct else None

        tensor_folder = folder / "dump_tensor_data"
        header = {**header, "dump_data_dir": str(tensor_folder) if sink.saves_tensors else None}
        file_name = "debug.json" if config.level == "debug" else "dump.json"
        self._journal = Journal(folder / file_name, header, writes_stack_and_construct)
        self.module_spans = self._journal.module_spans
        self._files = TensorFiles(tensor_folder)
        self._row_sums = RowSumsFile(folder)
        self.setup = SetupFile(folder)
        self.layout: Layout | None = None  # set by a recorder that can find it out
        self._lock = threading.RLock()  # backward runs in a thread for each device
        self._numbers: Counter[str] = Counter()
        self._waiting: list[PendingRecord] = []
        self._provisional: list[PendingRecord] = []
        self.backward_calls = 0  # also those that the filters leave out
        self._omitted: dict[str, None] = {}
        self.incomplete: str | None = None
        self._has_admitted = False
        self.recorded = 0

    @property
    def wants_backward(self) -> bool:
        return "backward" in self._directions

    @property
    def has_omissions(self) -> bool:
        return bool(self._omitted)

    def wants(self, side: str) -> bool:
        return side in self._sides

    def identify(self, operator: str, parent: CallId | None = None) -> CallId:
        """Give a call the next number of its operator. Calls that a filter leaves out use up their numbers too."""
        with self._lock:
            number = self._numbers[operator]
            self._numbers[operator] = number + 1
        return CallId(operator, number, parent)

    def next_number(self, operator: str) -> int:
        return self._numbers[operator]

    def identify_parameter_gradients(self, forward: CallId) -> CallId:
        """Number a module's next `parameters_grad` record, which counts apart from the module's calls."""
        return CallId(forward.operator, self.identify(f"{forward.operator}.parameters_grad").number, forward)

    def open(self, call: CallId, phase: Phase, caller: FrameType | None = None) -> PendingRecord | None:
        """Start the record of one call, or return None if the filters or the task leave the call out.

        Call `close` in both cases: it tells the scope filter that the call has ended.
        """
        name = call.name(phase)
        if phase is not Phase.FORWARD and not name.startswith(OPTIMIZER_PREFIX):
            self.backward_calls += 1
        if not self._selection.admits(name, call, phase):
            return None
        self._has_admitted = True
        if phase is not Phase.SAVED and ("forward" if phase is Phase.FORWARD else "backward") not in self._directions:
            return None
        record = PendingRecord(name, call, phase)
        if not self.sink.begin_call(self, record):
            return None
        if record.is_at_module_boundary:
            self._give_row_sums(record)
        if caller and self._stacks:
            record.stack = self._stacks.current(caller)
        return record

    def describe(self, record: PendingRecord, slot: str, value: object) -> Any:
        return self.describer.describe(value, f"{record.name}.{slot}" if slot else record.name, record)

    def describe_inputs(self, record: PendingRecord, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if self.wants("input"):
            record.data["input_args"] = self.describe(record, "input", list(args))
            record.data["input_kwargs"] = self.describe(record, "kwargs", kwargs) if kwargs else {}

    def describe_results(self, record: PendingRecord, result: Any, parameters: Mapping[str, Any] | None) -> None:
        if self.wants("output"):
            record.data["output"] = self.describe(record, "output", listed_results(result))
        if parameters is not None and self.wants("input"):
            record.data["parameters"] = self.describe(record, "parameters", parameters)

    def close(self, call: CallId, phase: Phase, record: PendingRecord | None) -> None:
        """End a call, and write its record as soon as the statistics have left the device."""
        self._selection.ended(record.name if record else call.name(phase))
        if record is None:
            return
        with self._lock:
            if self.has_failed or not self.sink.end_call(self, record):
                return
            self.recorded += 1
            self._waiting.append(record)
            if not self.describer.is_waiting() or len(self._waiting) >= MAX_WAITING_CALLS:
                self._flush()

    def begin_pass(
        self, model: str, class_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Pass, PendingRecord] | None:
        """Begin the record of a call of the model with this prefix, or return None if passes are not recorded.

        The filters choose among the calls in `data`, and leave a pass only without its tensor files.
        """
        if not (self.layout and self._has_modules and self.sink.keeps_layout):
            return None
        call = self.identify(f"Model.{model}root.{class_name}")
        record = PendingRecord(f"{call.operator}.forward.{call.number}", call, Phase.FORWARD)
        if self.config.task == "tensor" and not self._is_filtered:
            record.keep = self.save_tensor
        self._give_row_sums(record)
        record.data["input_args"] = self.describe(record, "input", list(args))
        record.data["input_kwargs"] = self.describe(record, "kwargs", kwargs)
        self.layout.passes.append(begun := Pass(record.name, model, record.data, self.recorded))
        return begun, record

    def end_pass(self, begun: Pass, record: PendingRecord, result: Any, has_raised: bool) -> None:
        if not has_raised:
            record.data["output"] = self.describe(record, "output", listed_results(result))
        begun.end = self.recorded

    def add_provisional(self, record: PendingRecord) -> None:
        """End a record of gradients that stays at the end of the dump, until it is kept for good or dropped."""
        self._provisional.append(record)

    def keep_provisional(self) -> None:
        records, self._provisional = self._provisional, []
        for record in records:
            self.close(record.call, record.phase, record)

    def drop_provisional(self) -> None:
        records, self._provisional = self._provisional, []
        leaves = [leaf for record in records for (leaf,) in record.data.values() if isinstance(leaf, dict)]
        self._files.remove({leaf["data_name"] for leaf in leaves if "data_name" in leaf})

    @property
    def record_count(self) -> int:
        return self.recorded + len(self._provisional)

    def record_saved_value(self, name: str, value: object) -> CallId:
        """Record a value that the user gave to `save()`."""
        call = self.identify(name)
        if record := self.open(call, Phase.SAVED):
            record.data = self.describe(record, "", value)
        self.close(call, Phase.SAVED, record)
        return call

    def save_tensor(self, leaf: dict[str, Any], row: str, snapshot: Callable[[], Snapshot]) -> None:
        leaf["data_name"] = self._files.save(row, snapshot())

    def omit(self, what: str) -> None:
        """Note work that ran and is not in the dump. A comparison will not call this step a pass."""
        if what not in self._omitted:
            self._omitted[what] = None
            log.warning("%s: %s", self.folder, what)

    def resume(self) -> None:
        self._journal.unseal()
        self.is_on = True

    def seal(self, incomplete: str | None = None) -> None:
        """Stop recording, and put all that was recorded on the disk."""
        with self._lock:
            self.is_on = False
            self.incomplete = self.incomplete or incomplete
            self._flush()
            self._files.drain()
            self._row_sums.close()  # a step that is set aside keeps only `dump.json` open
            self._write_layout()
            if self.config.level != "debug":
                self.setup.write()
            last = {record.name: record.data for record in self._provisional}
            self._journal.seal(self.incomplete, list(self._omitted), last)

    def fail(self, reason: str) -> None:
        """Write what can still be written, marked as incomplete. A file that stays cut off says the same."""
        with self._lock:
            self.is_on, self.has_failed = False, True
            seal_journal = partial(self._journal.seal, reason, list(self._omitted))
            for attempt in (self._flush, self._files.drain, seal_journal, self._write_layout):
                try:
                    attempt()
                except Exception:
                    log.debug("while closing %s", self.folder, exc_info=True)

    def unused_settings(self) -> list[str]:
        """Return a warning for each filter, and each setting of the task, that matched no call."""
        of_task = self.sink.unused_settings() if self._has_admitted else []
        return of_task + self._selection.unused_settings(self._has_admitted)

    def release(self) -> None:
        self.is_on = False
        self._journal.close()
        self._row_sums.close()

    def _give_row_sums(self, record: PendingRecord) -> None:
        if self.sink.keeps_layout and not self.describer.slices:
            record.store_row_sums = self._row_sums.add

    def _write_layout(self) -> None:
        if self.layout:
            self._journal.write_layout(self.layout.to_json(self.recorded))

    def _flush(self) -> None:
        self.describer.fetch()
        records, self._waiting = self._waiting, []
        for record in records:
            if self.sink.records_values:
                self._journal.add(record.name, record.data)
            if record.stack:
                self._journal.set_stack(record.name, record.stack)
            if self._has_modules and record.phase is not Phase.PARAMETER_GRADIENTS:
                self._journal.set_parent(record.name, next(record.call.enclosing_names(record.phase), None))
        if not self.has_failed:
            self.sink.after_writing(records)


def listed_results(result: Any) -> list[Any]:
    """Return what a call returned, with one item for each slot of `output`."""
    is_sequence = isinstance(result, list | tuple) and not hasattr(result, "_fields")
    return list(result) if is_sequence else [result]
