"""The real programs that some tests drive."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest


def program(*names):
    """A program on PATH. CI installs them all, so there a missing one is a failure."""
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not on PATH")
    return found


class Server:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def call(self, route, **body):
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(
            self.url + route, data, {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply)


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


@contextmanager
def llama_server(*arguments):
    port = free_port()
    command = [program("llama-server"), *map(str, arguments), "--port", str(port), "-c", "1024"]
    with (
        Path("llama.log").open("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            server = Server(port)
            while process.poll() is None:
                with suppress(OSError):
                    server.call("/health")
                    break
                time.sleep(0.05)
            log.seek(0)
            assert process.poll() is None, log.read()[-2000:]
            yield server
        finally:
            process.kill()
