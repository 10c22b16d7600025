"""Lets `locas ask` use the server's backbone, through a socket that only the store's owner has."""

import logging
import secrets
import threading

from locas.resident import identity, sockets
from locas.resident.answerer import Answerer, ServedBackbone
from locas.resident.host import Host
from locas.server.runtime.turns import Turns
from locas.store.store import Store


def start_host(store: Store, backbone: ServedBackbone, turns: Turns) -> Host | None:
    """No other thread may run `backbone`. Returns None where the store can have no socket."""
    if not (folder := sockets.socket_folder(store)):
        return None
    path = folder / f"{identity.server_name()}-{secrets.token_hex(4)}"
    try:
        listener = sockets.listen(path)
    except OSError as error:
        logging.getLogger(__name__).warning("`locas ask` can't use this server: %s", error)
        return None
    host = Host(listener, path, lambda: Answerer(store, backbone, kept=1), turns.serving)
    threading.Thread(target=host.serve, daemon=True).start()
    return host
