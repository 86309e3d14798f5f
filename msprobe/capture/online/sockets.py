"""Links over TCP, under mutual TLS where `tls_path` is set."""

import ipaddress
import logging
import socket
import ssl
import time
from collections.abc import Callable
from functools import partial
from typing import BinaryIO, cast

from msprobe.capture.online.wire import Link, LinkError, timeout_seconds
from msprobe.config.config_json.schema import Transport
from msprobe.core.errors import UserError
from msprobe.core.files.reading import user_path

log = logging.getLogger("msprobe")

_HOW_TO_MAKE = """make one authority, and with it a certificate for each side:
    openssl req -x509 -newkey rsa:3072 -nodes -subj /CN=ca -addext keyUsage=keyCertSign -keyout ca.key -out ca.crt
    openssl req -newkey rsa:3072 -nodes -subj /CN={side} -keyout {side}.key -out {side}.csr
    openssl x509 -req -in {side}.csr -CA ca.crt -CAkey ca.key -days 30 -out {side}.crt"""


class Connector:
    def __init__(self, settings: Transport) -> None:
        self._address, self._context = (settings.host, settings.port), _tls_context(settings, "client")

    def connect(self) -> Link:
        peer = f"the checker at {self._address[0]}:{self._address[1]}"
        deadline = time.monotonic() + timeout_seconds() / 4
        while True:
            try:
                return _link(socket.create_connection(self._address, timeout_seconds() / 4), self._context, peer)
            except OSError as error:
                if time.monotonic() > deadline or not isinstance(error, ConnectionRefusedError):
                    raise LinkError(f"cannot reach {peer}: {error}") from None
                time.sleep(0.2)  # both sides are often started at once


class Listener:
    def __init__(self, settings: Transport) -> None:
        self._context = _tls_context(settings, "server")
        self.place = f"{settings.host}:{settings.port}"
        try:
            family = socket.getaddrinfo(settings.host, settings.port)[0][0]
            self._socket = socket.create_server((settings.host, settings.port), family=family)
        except (OSError, UnicodeError) as error:
            raise UserError(f"cannot listen on {self.place}: {error}", 'choose another "host" or "port"') from None
        self._socket.settimeout(0.05)

    def accept(self) -> Callable[[], Link] | None:
        """Return a function that opens the next link, or None. The handshake is left to it, as a peer may be slow."""
        try:
            connection, address = self._socket.accept()
        except (TimeoutError, ConnectionError):
            return None
        return partial(_link, connection, self._context, f"the sender at {address[0]}:{address[1]}")

    def close(self) -> None:
        self._socket.close()


def _link(connection: socket.socket, context: ssl.SSLContext | None, peer: str) -> Link:
    connection.settimeout(timeout_seconds())
    try:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if context:
            connection = context.wrap_socket(connection, server_side=context.protocol is ssl.PROTOCOL_TLS_SERVER)
    except OSError as error:
        raise LinkError(f"the TLS handshake with {peer} failed: {error}") from None
    with connection:  # it stays open until the stream is closed too
        return Link(cast(BinaryIO, connection.makefile("rwb", 1 << 18)), peer)


def _tls_context(settings: Transport, side: str) -> ssl.SSLContext | None:
    if not settings.tls_path:
        if not _is_loopback(settings.host):
            log.warning(
                'WARNING: NO ENCRYPTION. Anyone who reaches %s can read the tensors, or send others. Set "tls_path".',
                settings.host,
            )
        return None
    folder = user_path(settings.tls_path)
    authority, certificate, key = files = [folder / name for name in ("ca.crt", f"{side}.crt", f"{side}.key")]
    if absent := [file.name for file in files if not file.is_file()]:
        raise UserError(f"{folder} has no {' and no '.join(absent)}", remedy=_HOW_TO_MAKE.format(side=side))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if side == "server" else ssl.PROTOCOL_TLS_CLIENT)
    # The authority is the user's own, and clusters hand out hosts anew for each job, so its signature is the proof.
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_verify_locations(authority)
        context.load_cert_chain(certificate, key, password="")  # or OpenSSL would wait for one at the terminal
    except OSError as error:
        remedy = "they must be PEM files, and the key must be the certificate's, without a password"
        raise UserError(f"cannot use the key and the certificates in {folder}: {error}", remedy) from None
    return context


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
