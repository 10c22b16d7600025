"""The resident process, which `locas ask` starts. It keeps a model loaded for a while."""

import os
import socket
import time
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from locas.resident.host import Host
from locas.store.store import Store

if TYPE_CHECKING:
    from locas.resident.answerer import Answerer

_ABANDONED_SECONDS = 2.0  # work that goes on this long after Ctrl-C, such as a download, is ended


def main(descriptor: int, address: str) -> NoReturn:
    """`descriptor` is a socket that is listening at `address`, in the store's folder of them."""
    path = Path(address)

    def new_answerer() -> "Answerer":
        from locas.resident.answerer import Answerer, LoadedBackbones

        return Answerer(Store(path.parent.parent), LoadedBackbones())

    def end() -> NoReturn:
        host.stop_listening()
        os._exit(0)  # without waiting for the model's thread. Its only writes are transactions

    os.set_inheritable(descriptor, False)
    host = Host(socket.socket(fileno=descriptor), path, new_answerer, on_stop=end)
    attended = time.monotonic()
    while True:
        if host.accept() or host.has_clients:
            attended = time.monotonic()
        elif host.is_working:
            if time.monotonic() - attended > _ABANDONED_SECONDS:
                end()
        elif not (host.is_reachable and host.models and time.monotonic() < host.wanted_until):
            end()
