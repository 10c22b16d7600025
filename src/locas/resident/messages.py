"""What a client and a host send each other: JSON objects, one to a line.

The host begins with its `pid` and `models`. The client then hangs up, sends `stop`, or sends a
`request`. The host answers a request with `declined`, or with these events:

    loading    slow work is about to begin
    warning    a line for stderr
    memory     the name of the memory that answers
    text       a piece of the answer
    result     the document for --json, beside the `citations` and `recited` to print
    error      a message, beside its `kind`

A result or an error is the last event.
"""

import json
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from locas.errors import LocasError

Message = dict[str, Any]
Emit = Callable[[Message], None]

# The errors that the command reports without a traceback. Any other arrives as a RuntimeError.
_ERRORS = {kind.__name__: kind for kind in (LocasError, OSError, MemoryError)}


@dataclass(frozen=True)
class Request:
    """The arguments of one `locas ask`."""

    names: Sequence[str]
    question: str
    model: str | None
    device: str | None
    dtype: str | None
    max_tokens: int
    temperature: float
    closed_book: bool
    keep_alive: int  # seconds for which a resident process then waits for another question
    folder: str = ""  # the command's working folder, since a host has another

    def model_for(self, own: str) -> str:
        """The backbone to load for a memory whose own is `own`."""
        name = self.model or own
        path = Path(self.folder) / Path(name).expanduser()
        return str(path.resolve()) if path.is_dir() else name


class HungUp(Exception):
    """The other end has closed the connection, or didn't reply in time."""


class Declined(Exception):
    """The server's backbone is not the one that the request needs."""


def send(connection: socket.socket, message: Message) -> None:
    try:
        connection.sendall(json.dumps(message).encode() + b"\n")
    except OSError as error:
        raise HungUp from error


def receiver(connection: socket.socket) -> Callable[[], Message]:
    """A function that waits for the next message."""
    pending = bytearray()

    def receive() -> Message:
        try:
            while (end := pending.find(b"\n")) < 0:
                if not (chunk := connection.recv(2**20)):
                    raise HungUp
                pending.extend(chunk)
            message: Message = json.loads(pending[:end])
        except (OSError, ValueError) as error:
            raise HungUp from error
        del pending[: end + 1]
        return message

    return receive


def error_event(error: BaseException) -> Message:
    import traceback

    for name, kind in _ERRORS.items():
        if isinstance(error, kind):
            return {"error": str(error), "kind": name}
    return {"error": "".join(traceback.format_exception(error)), "kind": ""}


def error_of(event: Message) -> Exception:
    return _ERRORS.get(event["kind"], RuntimeError)(event["error"])
