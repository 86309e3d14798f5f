"""One rank's record of one step: call numbers, filters, and the way from a call's values to the files."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any, Protocol

from msprobe.capture.online.sender import Sender
from msprobe.capture.selection import Identity, Selection
from msprobe.capture.sinks.overflow_check import Leftovers, OverflowWatch, Symptoms, overflows_behind_mask
from msprobe.capture.stacks import Stacks
from msprobe.capture.tensor_files import Snapshot, TensorFiles
from msprobe.config.config_json.schema import Config, Filters
from msprobe.dump.model import Phase
from msprobe.dump.write.journal import Journal

log = logging.getLogger("msprobe")

MAX_WAITING_CALLS = 20_000  # statistics leave the device once per step, or once this many calls wait for theirs
Keep = Callable[[dict[str, Any], str, Callable[[], Snapshot]], None]  # a tensor's description, its row, its content
Trace = Callable[[Any, str], tuple[str, str | None]]  # from a tensor and its row to its `source` and `kept_source`


class Describer(Protocol):
    """The framework's part."""

    def describe(self, value: object, row: str, entry: "Entry") -> Any:
        """The JSON for any value. Statistics that are still on a device are filled in by `fetch`."""

    def is_waiting(self) -> bool: ...

    def fetch(self) -> None: ...


@dataclass(slots=True)
class Entry:
    """A record in the making."""

    name: str
    call: Identity
    phase: Phase
    keep: Keep | None = None
    trace: Trace | None = None
    record: Any = field(default_factory=dict)
    stack: tuple[str, ...] = ()
    held: list[tuple[dict[str, Any], str, Callable[[], Snapshot]]] = field(default_factory=list)
    earlier_births: int = 0


class Step:
    """Any method but `fail` may raise `OSError`, or online `LinkError`."""

    def __init__(
        self,
        config: Config,
        folder: Path,
        header: Mapping[str, object],
        describer: Describer,
        watch: OverflowWatch,
        sender: Sender | None,
    ) -> None:
        self.folder, self._sender = folder, sender
        self.is_on = False  # between start() and stop()
        self.has_failed = False
        self._task, self._describer = config.task, describer
        self._watch = watch if config.task == "overflow_check" else None
        filters = config.section if isinstance(config.section, Filters) else Filters()
        self._selection = Selection(Filters() if config.level == "debug" else filters, config.level == "mix")
        self._directions = {"forward", "backward"}.intersection(filters.data_mode) or {"forward", "backward"}
        sides = {"input", "output"}.intersection(filters.data_mode) or {"input", "output"}
        self._sides = set() if config.task == "structure" else {"input", "output"} if self._watch else sides
        self._saved_pieces = config.statistics.tensor_list if config.task == "statistics" else []
        self._used_pieces: set[str] = set()
        self._has_modules = config.level in ("L0", "mix")
        has_companions = config.level != "debug" and (config.extra_info or config.task == "structure")
        self._stacks = Stacks() if has_companions else None

        tensor_folder = folder / "dump_tensor_data"
        has_files = (config.task in ("tensor", "overflow_check") or self._saved_pieces) and not sender
        header = {**header, "dump_data_dir": str(tensor_folder) if has_files else None}
        self._journal = Journal(
            folder / f"{'debug' if config.level == 'debug' else 'dump'}.json", header, has_companions
        )
        self._files = TensorFiles(tensor_folder)
        self._lock = threading.RLock()  # backward runs in a thread for each device
        self._numbers: Counter[str] = Counter()
        self._waiting: list[Entry] = []
        self._forward_symptoms: dict[tuple[str, int], Symptoms] = {}
        self._leftovers = Leftovers()
        self._omitted: dict[str, None] = {}
        self.incomplete: str | None = None
        self._admitted = self.recorded = 0

    @property
    def wants_backward(self) -> bool:
        return "backward" in self._directions

    def wants(self, side: str) -> bool:
        return side in self._sides

    def identify(self, operator: str, parent: Identity | None = None) -> Identity:
        """Calls that a filter leaves out use up their numbers too."""
        with self._lock:
            number = self._numbers[operator]
            self._numbers[operator] = number + 1
        return Identity(operator, number, parent)

    def open(self, call: Identity, phase: Phase, caller: FrameType | None = None) -> Entry | None:
        """None for a call that is not to be recorded. Either way, `close` must follow."""
        name = call.name(phase)
        if not self._selection.admits(name, call, phase):
            return None
        self._admitted += 1
        if phase is not Phase.SAVED and ("forward" if phase is Phase.FORWARD else "backward") not in self._directions:
            return None
        entry = Entry(name, call, phase)
        if self._watch:
            if self._watch.is_spent:
                return None
            entry.keep, entry.earlier_births = partial(_hold, entry.held), self._watch.births
        elif self._sender:
            entry.keep = None if call.is_module else self._sender.send_tensor
        elif self._task == "tensor":
            entry.keep = self._save
        elif self._saved_pieces and (hits := [piece for piece in self._saved_pieces if piece in name]):
            entry.keep = self._save
            self._used_pieces.update(hits)
        if caller and self._stacks:
            entry.stack = self._stacks.current(caller)
        return entry

    def describe(self, entry: Entry, slot: str, value: object) -> Any:
        return self._describer.describe(value, f"{entry.name}.{slot}" if slot else entry.name, entry)

    def describe_inputs(self, entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if self.wants("input"):
            entry.record["input_args"] = self.describe(entry, "input", list(args))
            entry.record["input_kwargs"] = self.describe(entry, "kwargs", kwargs) if kwargs else {}

    def describe_results(self, entry: Entry, result: Any, parameters: Mapping[str, Any] | None) -> None:
        if self.wants("output"):
            entry.record["output"] = self.describe(entry, "output", listed_results(result))
        if parameters is not None and self.wants("input"):
            entry.record["parameters"] = self.describe(entry, "parameters", parameters)

    def close(self, call: Identity, phase: Phase, entry: Entry | None) -> None:
        self._selection.ended(entry.name if entry else call.name(phase))
        if entry is None:
            return
        with self._lock:
            if self.has_failed or (self._watch and not self._is_birth(entry, self._watch)):
                return
            self.recorded += 1
            self._waiting.append(entry)
            if not self._describer.is_waiting() or len(self._waiting) >= MAX_WAITING_CALLS:
                self._flush()

    def omit(self, what: str) -> None:
        """Work that ran and is not in the dump. A comparison will not call this step a pass."""
        if what not in self._omitted:
            self._omitted[what] = None
            log.warning("%s: %s", self.folder, what)

    def resume(self) -> None:
        self._journal.unseal()
        self.is_on = True

    def seal(self, incomplete: str | None = None) -> None:
        """Puts all that was recorded on the disk."""
        with self._lock:
            self.is_on = False
            self.incomplete = self.incomplete or incomplete
            self._flush()
            self._files.drain()
            self._journal.seal(self.incomplete, list(self._omitted))

    def fail(self, reason: str) -> None:
        """Keeps what can be kept. If the disk refuses even that, the file stays cut off, which says the same."""
        with self._lock:
            self.is_on, self.has_failed = False, True
            for attempt in (self._flush, self._files.drain, partial(self._journal.seal, reason, list(self._omitted))):
                try:
                    attempt()
                except Exception:
                    log.debug("while closing %s", self.folder, exc_info=True)

    def complaints(self) -> list[str]:
        idle = [piece for piece in self._saved_pieces if self._admitted and piece not in self._used_pieces]
        return [
            *(f'"{piece}" in "tensor_list" is in no recorded call\'s name' for piece in idle),
            *self._selection.complaints(self._admitted > 0),
        ]

    def release(self) -> None:
        self.is_on = False
        self._journal.close()

    def _save(self, leaf: dict[str, Any], row: str, snapshot: Callable[[], Snapshot]) -> None:
        leaf["data_name"] = self._files.save(row, snapshot())

    def _flush(self) -> None:
        self._describer.fetch()
        entries, self._waiting = self._waiting, []
        for entry in entries:
            if self._task != "structure":
                self._journal.add(entry.name, entry.record)
            if entry.stack:
                self._journal.set_stack(entry.name, entry.stack)
            if self._has_modules and entry.phase is not Phase.PARAMETER_GRADIENTS:
                self._journal.set_parent(entry.name, next(entry.call.enclosing_names(entry.phase), None))
        if self._sender and not self.has_failed:
            self._sender.send_records({entry.name: entry.record for entry in entries if not entry.call.is_module})

    def _is_birth(self, entry: Entry, watch: OverflowWatch) -> bool:
        self._describer.fetch()
        record, key, outputs = dict(entry.record), entry.call[:2], None
        if entry.phase is Phase.PARAMETER_GRADIENTS:
            made, given = Symptoms.of(record), Symptoms(nan=watch.births > 0)
        else:
            outputs = [record.pop("output", None), record.pop("changed_buffers", None)]
            inputs, outputs = self._leftovers.removed_from(record, outputs)
            made, given = Symptoms.of(outputs), Symptoms.of(inputs)
        adds_infinities = False
        if entry.phase is Phase.FORWARD:
            adds_infinities = overflows_behind_mask(entry.call.operator, inputs, outputs)
            self._forward_symptoms[key] = given.joined(made)
        elif watch.births:
            given = given.joined(self._forward_symptoms.get(key, Symptoms()))
        # A birth since this call began was inside it.
        if watch.is_spent or watch.births > entry.earlier_births or not watch.is_birth(given, made, adds_infinities):
            return False
        watch.births += 1
        for held in entry.held:
            self._save(*held)
        ending = '; that is "overflow_nums", so the recording ends' if watch.is_spent else ""
        log.warning("NaN or an infinity appears in %s, recorded in %s%s", entry.name, self.folder, ending)
        return True


def listed_results(result: Any) -> list[Any]:
    """Return what a call returned, with one item for each slot of `output`."""
    is_sequence = isinstance(result, list | tuple) and not hasattr(result, "_fields")
    return list(result) if is_sequence else [result]


def _hold(held: list[Any], *tensor: object) -> None:
    held.append(tensor)
