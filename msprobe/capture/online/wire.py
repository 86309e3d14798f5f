"""The messages of an online check: a JSON object, then raw bytes. Nothing in them is ever run or unpickled."""

import json
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from msprobe.core.errors import UserError

MAX_HEADER, MAX_PAYLOAD = 16 << 20, 8 << 20  # a larger tensor goes in pieces
_MAGIC = b"msprobe1"  # it ends in the version of this format
_LEAD = struct.Struct("!8sII")
_TIMEOUT_VARIABLE = "MSPROBE_ONLINE_TIMEOUT"
Header = dict[str, Any]


class LinkError(Exception):
    """The other side is gone, silent, refused, or does not keep to the format."""


def timeout_seconds() -> float:
    """Return the silence after which the other side counts as lost. Each side sends six heartbeats in that time."""
    text = os.environ.get(_TIMEOUT_VARIABLE, "120")
    if not (text.isdecimal() and 0 < int(text) < 10**6):
        raise UserError(f"{_TIMEOUT_VARIABLE} is {text!r}", remedy="give a number of seconds")
    return int(text)


class Link:
    """A connection to the other side. Each method may raise `LinkError`."""

    def __init__(self, stream: BinaryIO, peer: str) -> None:
        self.peer, self._stream = peer, stream

    def send(self, header: Header, payload: bytes | memoryview = b"", flush: bool = False) -> None:
        text = json.dumps(header).encode()
        _require_sizes(len(text), len(payload))
        with self._as_link_errors():
            self._stream.write(_LEAD.pack(_MAGIC, len(text), len(payload)) + text)
            self._stream.write(payload)
            if flush:
                self._stream.flush()

    def receive(self) -> tuple[Header, bytes]:
        """Return the next message that is not a heartbeat."""
        while True:
            magic, header_size, payload_size = _LEAD.unpack(self._read(_LEAD.size))
            if magic != _MAGIC:
                raise LinkError(f"{self.peer} is another program or version, or only one side has a tls_path")
            _require_sizes(header_size, payload_size)
            try:
                header = json.loads(self._read(header_size))
            except (ValueError, RecursionError):
                header = None
            if not (isinstance(header, dict) and isinstance(header.get("kind"), str)):
                raise LinkError(f"{self.peer} sent a damaged message")
            payload = self._read(payload_size)
            if header["kind"] != "alive":
                return header, payload

    def expect(self, kind: str) -> Header:
        header, _ = self.receive()
        if header["kind"] != kind:
            raise LinkError(f"{self.peer} answered {header.get('reason', header['kind'])!s:.200}")
        return header

    def close(self) -> None:
        with suppress(OSError, ValueError):
            self._stream.close()

    def _read(self, size: int) -> bytes:
        with self._as_link_errors():
            data = self._stream.read(size)
        if len(data) < size:
            raise LinkError(f"{self.peer} closed the connection")
        return data

    @contextmanager
    def _as_link_errors(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise LinkError(f"{self.peer} has been silent for {timeout_seconds()} s ({_TIMEOUT_VARIABLE})") from None
        except (OSError, ValueError) as error:
            raise LinkError(f"the connection to {self.peer} was lost: {error}") from None


def _require_sizes(header: int, payload: int) -> None:
    if header > MAX_HEADER or payload > MAX_PAYLOAD:
        raise LinkError(f"a message of {header + payload:,} bytes is beyond the limit")
