"""The real server, in a process of its own."""

import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
import openai
import psutil


class Served:
    def __init__(self, process, url, key=None):
        self.process, self.url = process, url
        self.http = httpx.Client(
            base_url=url, timeout=120, headers={"Authorization": f"Bearer {key}"} if key else {}
        )
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0)

    def using(self, key):
        return Served(self.process, self.url, key)

    def __call__(self, method, route, status=None, **options):
        reply = self.http.request(method, f"/v1/memories{route}", **options)
        assert reply.status_code == status if status else reply.is_success, reply.text
        return reply.json()

    def chat(self, model, *said, **options):
        messages = [
            {"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(said)
        ]
        return self.openai.chat.completions.create(
            model=model, messages=messages, **{"max_tokens": 12, **options}
        )

    def metric(self, name):
        return float(re.search(rf"^{name} (\S+)", self.http.get("/metrics").text, re.MULTILINE)[1])

    def wait_until_learned(self, name, seconds=300):
        def learned():
            jobs = self("GET", f"/{name}/jobs")["jobs"]
            assert not any(job["error"] for job in jobs), jobs
            return all(job["state"] == "done" for job in jobs)

        eventually(learned, seconds)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def serving(home, model, *options):
    command = [
        sys.executable,
        "-m",
        "locas",
        "serve",
        "--port",
        "0",
        "-m",
        model,
        "--dtype",
        "float32",
        *options,
    ]
    environment = {**os.environ, "LOCAS_HOME": str(home)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            line = process.stderr.readline()
            assert "Serving" in line, line + process.stderr.read()
            threading.Thread(
                target=sys.stderr.writelines, args=[process.stderr], daemon=True
            ).start()
            yield Served(process, line.split()[-1])
        finally:
            process.kill()
