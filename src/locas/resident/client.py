"""Finds or starts a host for a question, and lists and stops hosts."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from locas.atomic import lock
from locas.errors import LocasError
from locas.resident import identity, sockets
from locas.resident.identity import RESIDENT
from locas.resident.messages import Emit, HungUp, Message, Request, error_of, receiver, send
from locas.store.store import Store

_START = (
    "import sys; descriptor, path, *sys.path = sys.argv[1:]; "
    "from locas.resident.process import main; main(int(descriptor), path)"
)


def ask(store: Store, request: Request, emit: Emit, own_process: bool = False) -> None:
    """Call `emit` with each event of the answer. It comes from the first of these that works: a
    server, the resident process, a new resident process, and this process."""
    if not own_process and (folder := sockets.socket_folder(store)):
        for connection in _connections(folder):
            with connection:
                if _ask_host(connection, request, emit):
                    return
    emit({"loading": True})
    from locas.resident.answerer import Answerer, LoadedBackbones

    for _ in Answerer(store, LoadedBackbones()).answer(request, emit):
        pass


def running(store: Store) -> list[Message]:
    """The `kind`, `pid` and loaded `models` of each host, whatever its version or environment."""
    found = []
    for kind, connection in _all_hosts(store):
        with connection, suppress(HungUp):
            found.append({"kind": kind, **receiver(connection)()})
    return found


def stop(store: Store) -> list[int]:
    """End the resident process at once, and return its pid if there was one."""
    stopped = []
    for _, connection in _all_hosts(store, RESIDENT):
        with connection, suppress(HungUp):
            receive = receiver(connection)
            stopped.append(receive()["pid"])
            send(connection, {"stop": True})
            receive()  # returns when the process has ended
    retire(store)  # a suspended process ends when it is resumed
    return stopped


def retire(store: Store) -> None:
    """Have the resident process end once it has finished its answers."""
    if folder := sockets.socket_folder(store, create=False):
        _unlink_residents(folder)


def _ask_host(connection: socket.socket, request: Request, emit: Emit) -> bool:
    """Returns False if the host declines, or ends before it has begun to answer."""
    receive, begun = receiver(connection), False
    try:
        loaded = receive()["models"]
        connection.settimeout(None)
        send(connection, {"request": asdict(request)})
        if not loaded:
            emit({"loading": True})
        while "declined" not in (event := receive()):
            if "error" in event:
                raise error_of(event)
            begun |= "memory" in event
            emit(event)
            if "result" in event:
                return True
    except HungUp:
        if begun:
            raise LocasError(
                "The process that had the model ended before the answer did. Ask again."
            ) from None
    return False


def _connections(folder: Path) -> Iterator[socket.socket]:
    for path in sorted(folder.glob(f"{identity.server_name()}-*")):
        if connection := _connect_to_server(path):
            yield connection
    path = folder / identity.resident_name()
    with suppress(OSError):
        yield sockets.connect(path)
    with suppress(OSError):  # a file system may have no sockets, or no room
        yield _start_resident(path)


def _connect_to_server(path: Path) -> socket.socket | None:
    """A server's name is never used again, so a killed one's socket is deleted."""
    with suppress(OSError):
        try:
            return sockets.connect(path)
        except ConnectionRefusedError:
            path.unlink()
    return None


def _start_resident(path: Path) -> socket.socket:
    """Connect to a new resident process, which takes the place of any other. It inherits a socket
    that is listening already, so no client has to wait for it to appear."""
    import subprocess

    with lock(path.with_name("lock")):
        with suppress(FileNotFoundError, ConnectionRefusedError):
            return sockets.connect(path)  # another client has just started it
        _unlink_residents(path.parent)
        # Of the folders that Python imports from, the working one is kept only if Locas is in it.
        unwanted = {Path.cwd()} - {identity.PACKAGE.parent}
        imports = [each for each in (Path(p).absolute() for p in sys.path) if each not in unwanted]
        with sockets.listen(path) as listener:
            connection = sockets.connect(path)
            connection.settimeout(None)  # a busy machine may be slow to start it
            subprocess.Popen(
                [sys.executable, "-c", _START, str(listener.fileno()), path, *imports],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                cwd=path.parent,
                env=os.environ | identity.settings(),
                start_new_session=True,
            )
        return connection


def _unlink_residents(folder: Path) -> None:
    for path in folder.glob(f"{RESIDENT}-*"):
        path.unlink(missing_ok=True)


def _all_hosts(store: Store, kind: str = "*") -> Iterator[tuple[str, socket.socket]]:
    folder = sockets.socket_folder(store, create=False)
    for path in sorted(folder.glob(f"{kind}-*")) if folder else ():
        with suppress(OSError):
            yield path.name.partition("-")[0], sockets.connect(path)
