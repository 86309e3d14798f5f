"""The task `tensor` with `online_run_ut`: API calls go to a checking process, and their tensors are not saved."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from msprobe.capture.online import folders, sockets
from msprobe.capture.online.wire import MAX_PAYLOAD, Link, LinkError, timeout_seconds
from msprobe.capture.sinks.base import Sink
from msprobe.capture.step import PendingRecord, Rank, Step
from msprobe.capture.tensor_files import Snapshot
from msprobe.config.config_json.schema import Config
from msprobe.core.text import printable

log = logging.getLogger("msprobe")

_left_to_the_parent: list[Link | None] = []  # freeing one would send what it has buffered a second time


class OnlineSink(Sink):
    """It waits while the checker is behind, and raises `LinkError` once the checker stops answering."""

    task_in_header = "statistics"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._connector = (folders if config.tensor.nfs_path else sockets).Connector(config.tensor)
        self._heartbeat_seconds = timeout_seconds() / 6
        self._link: Link | None = None
        self._failure = LinkError("it has not been connected")
        self._has_connected = self._is_abandoned = False
        self._lock = threading.RLock()
        self._is_closed = threading.Event()
        self._step = self._tensors = 0

    def is_done(self) -> bool:
        return self._is_abandoned

    def begin_step(self, number: int, rank: Rank, environment: object) -> None:
        self._connect(rank)
        self._step = number
        with self._use_link() as link:
            link.send({"kind": "step", "number": number, "environment": environment})

    def begin_call(self, step: Step, record: PendingRecord) -> bool:
        record.keep = None if record.call.is_module else self._send_tensor
        return True

    def after_writing(self, records: list[PendingRecord]) -> None:
        with self._use_link() as link:
            for record in records:
                if not record.call.is_module:
                    link.send({"kind": "record", "name": record.name, "record": record.data})

    def end_step(self, incomplete: str | None) -> None:
        with self._use_link() as link:
            link.send({"kind": "end", "incomplete": incomplete}, flush=True)
            answer = link.expect("checked")
        text = printable(f"step {self._step}: {link.peer} found {answer.get('summary')!s:.500}")
        log.log(logging.WARNING if answer.get("wrong") else logging.INFO, "%s", text)

    def finish(self, rank: Rank | None, incomplete: str | None) -> None:
        if self._is_abandoned:
            return
        if rank:
            with suppress(LinkError):  # the checker waits for this rank, even if no step was selected
                self._connect(rank)
        self._is_closed.set()
        with suppress(LinkError), self._use_link() as link:
            link.send({"kind": "bye", "incomplete": incomplete}, flush=True)
            link.expect("closed")
            link.close()

    def abandon(self) -> None:
        self._is_abandoned = True
        _left_to_the_parent.append(self._link)

    def _connect(self, rank: Rank) -> None:
        if not self._has_connected:
            self._has_connected = True
            self._link = self._connector.connect()
            peers = [other for other in range(rank.world_size or 0) if self.config.rank.selects(other)]
            with self._use_link() as link:
                link.send({"kind": "hello", "rank": rank.number or 0, "ranks": peers}, flush=True)
                link.expect("welcome")
                link.send({"kind": "ready"}, flush=True)
            threading.Thread(target=self._send_heartbeats, name="msprobe online", daemon=True).start()

    def _send_tensor(self, leaf: dict[str, Any], row: str, snapshot: Callable[[], Snapshot]) -> None:
        copy = snapshot()
        content = copy.content.cast("B")
        with self._use_link() as link:
            leaf["sent_as"] = self._tensors = self._tensors + 1
            layout = {"dtype": leaf["dtype"], "shape": leaf["shape"], "size": len(content)}
            link.send({"kind": "tensor", "number": self._tensors, **layout})
            for start in range(0, len(content), MAX_PAYLOAD):
                link.send({"kind": "bytes"}, content[start : start + MAX_PAYLOAD])

    @contextmanager
    def _use_link(self) -> Iterator[Link]:
        """Lock the link for one exchange. After a `LinkError`, every later use raises it again."""
        with self._lock:
            if self._link is None:
                raise self._failure
            try:
                yield self._link
            except LinkError as error:
                self._link.close()
                self._link, self._failure = None, error
                raise

    def _send_heartbeats(self) -> None:
        with suppress(LinkError):  # the training hears of it at its next call
            while not self._is_closed.wait(self._heartbeat_seconds):
                with self._use_link() as link:
                    link.send({"kind": "alive"}, flush=True)
