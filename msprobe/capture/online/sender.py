"""The training process's side. It waits while the checker is behind, and never longer than the checker answers."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from msprobe.capture.online import folders, sockets
from msprobe.capture.online.wire import MAX_PAYLOAD, Link, LinkError, patience
from msprobe.capture.tensor_files import Snapshot
from msprobe.config.config_json.schema import Config
from msprobe.core.text import printable

log = logging.getLogger("msprobe")

_left_to_the_parent: list[Link | None] = []  # freeing one would send what it has buffered a second time


class Sender:
    """Any method but `close` and `abandon` may raise `LinkError`."""

    def __init__(self, config: Config) -> None:
        self._dialler = (folders if config.tensor.nfs_path else sockets).Dialler(config.tensor)
        self._ranks, self._pulse = config.rank, patience() / 6
        self._link: Link | None = None
        self._failure = LinkError("it has not been connected")
        self._has_dialled = False
        self._lock = threading.RLock()
        self._is_closed = threading.Event()
        self._step = self._tensors = 0

    def begin_step(self, number: int, rank: int, world_size: int | None, environment: object) -> None:
        self.connect(rank, world_size)
        self._step = number
        with self._talking() as link:
            link.send({"kind": "step", "number": number, "environment": environment})

    def connect(self, rank: int, world_size: int | None) -> None:
        if not self._has_dialled:
            self._has_dialled = True
            self._link = self._dialler.connect()
            peers = [other for other in range(world_size or 0) if self._ranks.selects(other)]
            with self._talking() as link:
                link.send({"kind": "hello", "rank": rank, "ranks": peers}, flush=True)
                link.expect("welcome")
                link.send({"kind": "ready"}, flush=True)
            threading.Thread(target=self._stay_alive, name="msprobe online", daemon=True).start()

    def send_tensor(self, leaf: dict[str, Any], row: str, snapshot: Callable[[], Snapshot]) -> None:
        copy = snapshot()
        content = copy.content.cast("B")
        with self._talking() as link:
            leaf["sent_as"] = self._tensors = self._tensors + 1
            layout = {"dtype": leaf["dtype"], "shape": leaf["shape"], "size": len(content)}
            link.send({"kind": "tensor", "number": self._tensors, **layout})
            for start in range(0, len(content), MAX_PAYLOAD):
                link.send({"kind": "bytes"}, content[start : start + MAX_PAYLOAD])

    def send_records(self, records: Mapping[str, Any]) -> None:
        with self._talking() as link:
            for name, record in records.items():
                link.send({"kind": "record", "name": name, "record": record})

    def end_step(self, incomplete: str | None) -> None:
        with self._talking() as link:
            link.send({"kind": "end", "incomplete": incomplete}, flush=True)
            answer = link.expect("checked")
        text = printable(f"step {self._step}: {link.peer} found {answer.get('summary')!s:.500}")
        log.log(logging.WARNING if answer.get("wrong") else logging.INFO, "%s", text)

    def close(self, incomplete: str | None) -> None:
        self._is_closed.set()
        with suppress(LinkError), self._talking() as link:
            link.send({"kind": "bye", "incomplete": incomplete}, flush=True)
            link.expect("closed")
            link.close()

    def abandon(self) -> None:
        """In a forked child."""
        _left_to_the_parent.append(self._link)

    @contextmanager
    def _talking(self) -> Iterator[Link]:
        with self._lock:
            if self._link is None:
                raise self._failure
            try:
                yield self._link
            except LinkError as error:
                self._link.close()
                self._link, self._failure = None, error
                raise

    def _stay_alive(self) -> None:
        with suppress(LinkError):  # the training hears of it at its next call
            while not self._is_closed.wait(self._pulse):
                with self._talking() as link:
                    link.send({"kind": "alive"}, flush=True)
