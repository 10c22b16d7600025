"""Answers the clients of one socket. Each has a thread, and one more thread runs the model."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from locas.resident import sockets
from locas.resident.messages import Declined, HungUp, Message, Request, error_event, receiver, send

if TYPE_CHECKING:
    from locas.resident.answerer import Answerer

POLL_SECONDS = 0.5
_CLOSE_SECONDS = 5.0  # the longest wait for the model's thread to finish a step


@dataclass
class _Job:
    request: Request
    events: SimpleQueue[Message | None] = field(default_factory=SimpleQueue)  # None ends them
    steps: Iterator[None] | None = None
    cancelled: bool = False


class Host:
    """Answers advance by a step each in turn, so neither a long one nor a client that has stopped
    reading holds up the others.

    `new_answerer` is called on the model's thread at the first request, and each step runs inside
    `turn()`. `on_stop` is called when a client sends `stop`.
    """

    def __init__(
        self,
        listener: socket.socket,
        path: Path,
        new_answerer: Callable[[], "Answerer"],
        turn: Callable[[], AbstractContextManager[None]] = nullcontext,
        on_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self._listener, self._path, self._inode = listener, path, sockets.inode(path)
        self._new_answerer, self._turn, self._on_stop = new_answerer, turn, on_stop
        self._answerer: Answerer | None = None
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._job: _Job | None = None  # whose step is running
        self._clients: set[socket.socket] = set()
        self.closed = False
        self.wanted_until = 0.0  # when the last request's `keep_alive` ends
        self._thread = threading.Thread(target=self._run_jobs, daemon=True)
        self._warnings = _Warnings(self._forward)
        logging.getLogger("locas").addHandler(self._warnings)
        listener.settimeout(POLL_SECONDS)
        self._thread.start()

    @property
    def models(self) -> list[str]:
        return self._answerer.backbones.names() if self._answerer else []

    @property
    def has_clients(self) -> bool:
        return bool(self._clients)

    @property
    def is_working(self) -> bool:
        return self._job is not None

    @property
    def is_reachable(self) -> bool:
        """False once the socket has been deleted or replaced, or the store is gone."""
        return self._inode is not None and sockets.inode(self._path) == self._inode

    def accept(self) -> bool:
        """Wait briefly for a client, and return whether one came."""
        try:
            connection, _ = self._listener.accept()
        except TimeoutError:
            return False
        except OSError:  # the host has closed, or has run out of file descriptors
            time.sleep(POLL_SECONDS)
            return False
        self._clients.add(connection)
        threading.Thread(target=self._converse, args=[connection], daemon=True).start()
        return True

    def serve(self) -> None:
        """Accept clients until the host is closed."""
        while not self.closed:
            self.accept()

    def stop_listening(self) -> None:
        if self.is_reachable:
            with suppress(OSError):
                self._path.unlink()
        self._listener.close()

    def close(self) -> None:
        self.closed = True
        self.stop_listening()
        self._jobs.put(None)
        self._thread.join(_CLOSE_SECONDS)
        logging.getLogger("locas").removeHandler(self._warnings)

    def _converse(self, connection: socket.socket) -> None:
        try:
            with connection, suppress(HungUp):
                if not sockets.is_same_user(connection):
                    return
                send(connection, {"pid": os.getpid(), "models": self.models})
                if "stop" in (message := receiver(connection)()):
                    self._on_stop()
                else:
                    self._relay(_Job(Request(**message["request"])), connection)
        finally:
            self._clients.discard(connection)

    def _relay(self, job: _Job, connection: socket.socket) -> None:
        """Queue a job, and send its events until it ends or the client hangs up."""
        self._jobs.put(job)
        try:
            while not self.closed:
                try:
                    if (event := job.events.get(timeout=POLL_SECONDS)) is None:
                        return
                    send(connection, event)
                except Empty:
                    with suppress(BlockingIOError):
                        connection.recv(1, socket.MSG_DONTWAIT)  # returns once it has hung up
                        return
        except OSError as error:
            raise HungUp from error
        finally:
            job.cancelled = True
            self.wanted_until = time.monotonic() + job.request.keep_alive

    def _run_jobs(self) -> None:
        while not self.closed:
            try:
                self._job = self._jobs.get(timeout=POLL_SECONDS)
            except Empty:
                if self._answerer:
                    self._answerer.release_stale()
            if self._job and self._step(self._job):
                self._jobs.put(self._job)
            self._job = None

    def _step(self, job: _Job) -> bool:
        """Advance a job, and return whether it has more steps."""
        if job.cancelled:
            job.steps = None  # closes the generator on this thread
            return False
        try:
            if self._answerer is None:
                self._answerer = self._new_answerer()
            job.steps = job.steps or self._answerer.answer(job.request, job.events.put)
            with self._turn():
                next(job.steps)
            return True
        except StopIteration:
            pass
        except Declined:
            job.events.put({"declined": True})
        except Exception as error:
            job.events.put(error_event(error))
        job.events.put(None)
        return False

    def _forward(self, warning: str) -> bool:
        """Send a warning to the client whose job logged it, and return whether there is one."""
        if threading.current_thread() is not self._thread or self._job is None:
            return False
        self._job.events.put({"warning": warning})
        return True


class _Warnings(logging.Handler):
    """Offers each of the library's warnings to `forward`. The others are printed as before."""

    def __init__(self, forward: Callable[[str], bool]) -> None:
        super().__init__(logging.WARNING)
        self._forward = forward

    def emit(self, record: logging.LogRecord) -> None:
        handled = self._forward(self.format(record)) or logging.getLogger().handlers
        if not handled and logging.lastResort:
            logging.lastResort.handle(record)
