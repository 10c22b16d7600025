"""The hosts' Unix sockets, in a folder of the store that only its owner can enter."""

import os
import socket
import stat
import struct
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from locas.atomic import PRIVATE_FILE, PRIVATE_FOLDER, make_private
from locas.store.store import Store

_MAX_ADDRESS = 100  # bytes. macOS allows 103, and Linux 107
TIMEOUT_SECONDS = 5.0  # a host that doesn't greet a client by then is suspended, as by Ctrl-Z


def socket_folder(store: Store, create: bool = True) -> Path | None:
    """None on Windows, and unless both the folder and the store's memories are this user's."""
    if not hasattr(socket, "AF_UNIX"):
        return None
    folder, memories = store.path / "sockets", store.path / "memories"
    with suppress(OSError):
        if memories.exists() and memories.stat().st_uid != os.geteuid():
            return None
        if create:
            store.path.mkdir(mode=PRIVATE_FOLDER, parents=True, exist_ok=True)
            folder.mkdir(mode=PRIVATE_FOLDER, exist_ok=True)
        if stat.S_ISDIR((found := folder.lstat()).st_mode) and found.st_uid == os.geteuid():
            make_private(folder)
            return None if folder.lstat().st_mode & 0o077 else folder
    return None


def listen(path: Path) -> socket.socket:
    """Listen at `path`, in place of whatever is there."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        path.unlink(missing_ok=True)
        with _address(path) as address:
            listener.bind(address)
        listener.listen()
        path.chmod(PRIVATE_FILE)
    except OSError:
        listener.close()
        raise
    return listener


def connect(path: Path) -> socket.socket:
    """Raises ConnectionRefusedError if the host was killed."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(TIMEOUT_SECONDS)
        with _address(path) as address:
            connection.connect(address)
        if not is_same_user(connection):
            raise PermissionError(f"Another user listens at {path}.")
    except OSError:
        connection.close()
        raise
    return connection


def is_same_user(connection: socket.socket) -> bool:
    """Linux says who is at the other end. Elsewhere, the folder's mode alone keeps others out."""
    if sys.platform != "linux":
        return True
    credentials = struct.Struct("iII")  # process, user and group
    found = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    return bool(credentials.unpack(found)[1] == os.geteuid())


def inode(path: Path) -> int | None:
    """Tells a host whether the socket at its path is still its own."""
    with suppress(OSError):
        return path.stat().st_ino
    return None


@contextmanager
def _address(path: Path) -> Iterator[str]:
    """A path that is too long for a socket's address is reached through a temporary link."""
    if len(os.fsencode(path)) <= _MAX_ADDRESS:
        yield str(path)
        return
    short = len(os.fsencode(tempfile.gettempdir())) < _MAX_ADDRESS // 3
    with tempfile.TemporaryDirectory(dir=None if short else "/tmp") as private:
        (link := Path(private, "s")).symlink_to(path.parent)
        yield str(link / path.name)
