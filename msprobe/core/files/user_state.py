"""What msprobe keeps for a user from one run to the next: the shell's history, and the key that signs saved work."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

_KEY_BYTES = 32


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "msprobe")


def signing_key() -> bytes | None:
    """Return a secret that only this user can read, and make it on first use. Return None if none can be kept."""
    path = state_folder() / "signing_key"
    if not path.is_absolute():  # it would lie in the working folder, which may have come with the dumps
        return None
    with suppress(OSError):  # a container's home folder is often read-only
        return _read_private_key(path) or _write_new_key(path)
    return None


def _read_private_key(path: Path) -> bytes | None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size == _KEY_BYTES and not status.st_mode & 0o077 and status.st_uid == os.geteuid():
            return file.read()
    return None


def _write_new_key(path: Path) -> bytes:
    key = os.urandom(_KEY_BYTES)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as private:  # nobody else can open the file before its chmod
        draft = Path(private, path.name)
        draft.write_bytes(key)
        draft.chmod(0o600)
        draft.replace(path)
    return key
