"""Links through a folder that both sides see. Each direction is a series of numbered files, deleted once read."""

import io
import shutil
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, cast

from msprobe.capture.online.wire import Link, LinkError, timeout_seconds
from msprobe.config.config_json.schema import Transport
from msprobe.core.errors import UserError
from msprobe.core.files.reading import user_path

_FILE_SIZE, _FILES_AHEAD = 4 << 20, 16
_PREFIX = "msprobe-link-"


class Connector:
    def __init__(self, settings: Transport) -> None:
        self._root = _shared_folder(settings)

    def connect(self) -> Link:
        folder = self._root / f"{_PREFIX}{uuid.uuid4().hex}"
        try:
            folder.mkdir()
        except OSError as error:
            raise LinkError(f"cannot write into {self._root}: {error.strerror}") from None
        return _link(folder, "answer", "call", f"the checker behind {self._root}")


class Listener:
    def __init__(self, settings: Transport) -> None:
        self._root = _shared_folder(settings)
        self._seen: set[Path] = set()
        self.place = str(self._root)

    def accept(self) -> Callable[[], Link] | None:
        if folder := next((path for path in self._root.glob(f"{_PREFIX}*") if path not in self._seen), None):
            self._seen.add(folder)
            return lambda: _link(folder, "call", "answer", f"the sender in {folder}")
        time.sleep(0.05)
        return None

    def close(self) -> None:
        self._seen.clear()


class _Files(io.RawIOBase):
    """One direction of a link."""

    def __init__(self, folder: Path, stem: str, is_read: bool) -> None:
        self._folder, self._stem, self._is_read = folder, stem, is_read
        self._count = 0
        self._unread = io.BytesIO()

    def readable(self) -> bool:
        return self._is_read

    def writable(self) -> bool:
        return not self._is_read

    def readinto(self, buffer: Any) -> int:
        while not (size := self._unread.readinto(buffer)):
            path = self._path(self._count)
            self._wait_until(lambda: self._path(self._count).name in self._names())
            with path.open("rb") as file:
                self._unread = io.BytesIO(file.read(_FILE_SIZE))
            path.unlink()
            self._count += 1
        return size

    def write(self, data: Any) -> int:
        self._wait_until(lambda: self._path(self._count - _FILES_AHEAD).name not in self._names())
        size = (draft := self._folder / f".{self._stem}").write_bytes(data[:_FILE_SIZE])
        draft.replace(self._path(self._count))
        self._count += 1
        return size

    def close(self) -> None:
        """Delete the link's folder, which tells the other side that this one has left."""
        if self._is_read and not self.closed:
            shutil.rmtree(self._folder, ignore_errors=True)
        super().close()

    def _path(self, number: int) -> Path:
        return self._folder / f"{self._stem}{number}"

    def _names(self) -> list[str]:
        """List the folder. Asking for one name would not do: NFS remembers for a while that it did not exist."""
        return [path.name for path in self._folder.iterdir()]

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + timeout_seconds()
        while not is_ready():
            if time.monotonic() > deadline:
                shutil.rmtree(self._folder, ignore_errors=True)  # so that nothing waits a second time
                raise TimeoutError
            time.sleep(0.01)


def _link(folder: Path, inward: str, outward: str, peer: str) -> Link:
    stream = io.BufferedRWPair(_Files(folder, inward, is_read=True), _Files(folder, outward, is_read=False), _FILE_SIZE)
    return Link(cast(BinaryIO, stream), peer)


def _shared_folder(settings: Transport) -> Path:
    if not (folder := user_path(settings.nfs_path)).is_dir():
        raise UserError(f'"nfs_path" is {folder}, which is no folder', remedy="create it where both sides can write")
    return folder.absolute()
