"""Saving tensors in the background. Equal contents are stored once, and their other names are hard links."""

import contextlib
import hashlib
import os
import re
import threading
import zlib
from collections import deque
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import BinaryIO, NamedTuple

MAX_WAITING_BYTES = 256 << 20  # beyond it the training waits for the disk; one tensor may be larger
_UNSAFE = re.compile(r"[/\\\x00-\x1f\ud800-\udfff]")
_MAX_STEM_BYTES = 240


class Snapshot(NamedTuple):
    """A copy of a tensor that nothing else changes."""

    layout: Hashable  # dtype and shape
    content: memoryview
    suffix: str
    write: Callable[[BinaryIO], None]


class TensorFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._waiting: deque[tuple[str, Snapshot]] = deque()
        self._waiting_bytes = 0
        self._changed = threading.Condition()
        self._is_writing = False
        self._failure: Exception | None = None
        self._names: set[str] = set()
        self._stored: dict[tuple[Hashable, bytes], Path] = {}

    def save(self, row: str, snapshot: Snapshot) -> str:
        """Queue a tensor for writing, and return its file's name. Raises what writing an earlier file raised."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting_bytes < MAX_WAITING_BYTES)
            self._raise_failure()
            name = self._free_name(row) + snapshot.suffix
            self._waiting.append((name, snapshot))
            self._waiting_bytes += snapshot.content.nbytes
            self._changed.notify_all()
            if not self._is_writing:
                threading.Thread(target=self._write_all, name="msprobe tensor files", daemon=True).start()
                self._is_writing = True
        return name

    def drain(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting)
            self._raise_failure()

    def remove(self, names: set[str]) -> None:
        """Delete files that `save` has named, and free their names."""
        if not names:
            return
        self.drain()
        for name in names:
            (self._folder / name).unlink()
            self._names.discard(name.rpartition(".")[0])
        self._stored = {key: path for key, path in self._stored.items() if path.name not in names}

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _free_name(self, row: str) -> str:
        """Return a safe and unused file name. Row names hold the model's dictionary keys, which may be anything."""
        stem = _UNSAFE.sub("_", row)
        if len(raw := stem.encode()) > _MAX_STEM_BYTES:
            stem = f"{raw[:100].decode(errors='ignore')}~{zlib.crc32(raw):08x}~{raw[-120:].decode(errors='ignore')}"
        name, count = stem, 1
        while name in self._names:
            count += 1
            name = f"{stem}~{count}"
        self._names.add(name)
        return name

    def _write_all(self) -> None:
        while True:
            with self._changed:
                self._is_writing = bool(self._changed.wait_for(lambda: self._waiting, timeout=0.2))
                if not self._is_writing:
                    return
            try:
                if not self._failure:
                    self._write(*self._waiting[0])
            except Exception as error:
                self._failure = error
            with self._changed:
                self._waiting_bytes -= self._waiting.popleft()[1].content.nbytes
                self._changed.notify_all()

    def _write(self, name: str, snapshot: Snapshot) -> None:
        path, key = self._folder / name, (snapshot.layout, hashlib.sha256(snapshot.content).digest())
        if not self._stored:
            self._folder.mkdir(exist_ok=True)
        if equal_file := self._stored.get(key):
            with contextlib.suppress(OSError):  # a file system without links, or a file with too many
                return os.link(equal_file, path)
        try:
            with path.open("xb") as file:
                snapshot.write(file)
        except Exception:
            path.unlink(missing_ok=True)
            raise
        self._stored[key] = path
        return None
