"""Time to the first token of `locas ask` from the shell, on each route, beside the server's own.

It reads a story into a temporary store. Every route gets the same questions in the same order, each
for the first time, after one that loads the models.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import httpx

from locas.recipe import DEFAULT_MODEL

STORY = Path(__file__).parent.parent / "examples/lighthouse.txt"
FIRST = "What is the name of the lighthouse?"
QUESTIONS = (
    "Who keeps the Skerrow Light?",
    "What does the lamp burn?",
    "What is the supply boat called?",
    "How many steps does the tower have?",
    "What is the cat called?",
)
TOKENS = 4
LOCAS = (sys.executable, "-m", "locas")


def locas(*arguments: str) -> str:
    return subprocess.run([*LOCAS, *arguments], check=True, stdout=subprocess.PIPE).stdout.decode()


def by_shell(question: str) -> tuple[float, str]:
    """The seconds from starting the command to its first byte of output, and the answer."""
    command = [*LOCAS, "ask", "notes", question, "--max-tokens", str(TOKENS)]
    began = time.monotonic()
    with subprocess.Popen(command, 0, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        first = process.stdout.read(1)
        waited = time.monotonic() - began
        rest, notes = process.communicate()
    if process.returncode:
        sys.exit(notes.decode())
    return waited, (first + rest).decode().partition("\n")[0]


def by_http(client: httpx.Client, question: str) -> tuple[float, str]:
    """The same for a streamed chat completion, on a connection that is open already."""
    messages = [{"role": "user", "content": question}]
    body = {"model": "notes", "messages": messages, "max_tokens": TOKENS, "temperature": 0}
    began, pieces = time.monotonic(), []
    with client.stream("POST", "/v1/chat/completions", json=body | {"stream": True}) as reply:
        for line in reply.raise_for_status().iter_lines():
            choices = json.loads(line[6:])["choices"] if line.startswith("data: {") else []
            if choices and (text := choices[0]["delta"].get("content")):
                pieces.append((time.monotonic() - began, text))
    return pieces[0][0], "".join(text for _, text in pieces).partition("\n")[0]


def measure(ask: Callable[[str], tuple[float, str]]) -> tuple[float, list[tuple[float, str]]]:
    return ask(FIRST)[0], [ask(question) for question in QUESTIONS]


def require_only(kind: str) -> None:
    found = [each["kind"] for each in json.loads(locas("resident", "--json"))["processes"]]
    if found != [kind]:
        sys.exit(f"Only a {kind} process should have been running, not {found}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default=DEFAULT_MODEL)
    model, routes = parser.parse_args().model, {}
    os.environ.pop("LOCAS_NO_RESIDENT", None)
    with tempfile.TemporaryDirectory() as os.environ["LOCAS_HOME"]:
        locas("read", "notes", str(STORY), "-m", model)
        try:
            first, routes["ask, by the resident process"] = measure(by_shell)
            require_only("resident")
        finally:
            locas("resident", "--stop")
        command = [*LOCAS, "serve", "--port", "0", "--no-cite"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                url = next(line for line in server.stderr if "Serving" in line).split()[-1]
                with httpx.Client(base_url=url, timeout=300, trust_env=False) as client:
                    _, own = measure(lambda question: by_http(client, question))
                _, routes["ask, through the server"] = measure(by_shell)
                require_only("server")
            finally:
                server.terminate()
    print(f"{model}: seconds to the first token, over {len(QUESTIONS)} questions")
    print(f"A first ask: {first:.2f}")
    print(f"The server, over HTTP: median {median(seconds for seconds, _ in own):.2f}")
    for route, runs in routes.items():
        later = [run[0] - base[0] for run, base in zip(runs, own, strict=True)]
        same = sum(run[1] == base[1] for run, base in zip(runs, own, strict=True))
        print(
            f"A second {route}: median {median(seconds for seconds, _ in runs):.2f}. Later than "
            f"the server by a median of {median(later):.2f}, and at most {max(later):.2f}. "
            f"The same text for {same}"
        )


if __name__ == "__main__":
    main()
