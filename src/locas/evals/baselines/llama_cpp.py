"""llama.cpp's server on the bare backbone at Q8_0, as the baseline for generation speed."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.error import HTTPError

from locas.backbone.backbone import Backbone
from locas.errors import LocasError, require_extra
from locas.evals import cache, machine
from locas.export.target import atomic_output

QUANTISATION = "Q8_0"
_SERVER, _QUANTISER = "llama-server", "llama-quantize"
_START_SECONDS = 600


class Timing(NamedTuple):
    """The seconds that a batch of requests took, which were all sent at once."""

    prefill: float  # until the first token
    decode: float  # from the first token to the last


def quantised_backbone(backbone: Backbone) -> Path:
    """The cached Q8_0 file of a float backbone. Raises `LocasError` if it can't be served here."""
    if missing := [name for name in (_SERVER, _QUANTISER) if not shutil.which(name)]:
        raise LocasError(
            f"PATH has no {' or '.join(missing)}. Install llama.cpp, as with `brew install "
            "llama.cpp` or `conda install -c conda-forge llama.cpp`, and run this again."
        )
    key = [QUANTISATION, backbone.fingerprint, backbone.config.to_json_string()]
    path = cache.path_for(key).with_suffix(".gguf")
    if not path.exists():
        require_extra("The comparison with llama.cpp", "gguf", "gguf")
        from locas.export.gguf import write_backbone

        cache.make_folder(path.parent)
        with atomic_output(path) as partial:
            write_backbone(backbone, floats := partial.with_name("floats.gguf"))
            _output_of(_QUANTISER, str(floats), str(partial), QUANTISATION)
    return path


def partial_characters(backbone: Backbone) -> list[int]:
    """The tokens that hold part of a character. llama-server fails a reply that is not UTF-8."""
    tokenizer = backbone.tokens.tokenizer
    count = min(len(tokenizer), backbone.config.vocab_size)
    texts = tokenizer.batch_decode([[token] for token in range(count)])
    return [token for token, text in enumerate(texts) if "\ufffd" in text]


def build() -> str:
    """llama.cpp's version, and the accelerators that it was built for and can see."""
    lines = [*_output_of(_SERVER, "--version"), *_output_of(_SERVER, "--list-devices")]
    wanted = [line for line in lines if line.startswith(("version:", "  "))]
    return "; ".join(line.strip() for line in wanted)


class LlamaServer:
    """A client of a llama-server process on this machine."""

    def __init__(self, pid: int, port: int, key: str, banned: Sequence[int]) -> None:
        self._pid, self._port, self._key = pid, port, key
        self._logit_bias = [[token, False] for token in banned]

    def generate(self, prompts: Sequence[list[int]], tokens: int) -> Timing:
        """Greedily generate `tokens` for each prompt, in a slot of its own.

        The times are the server's own, so they leave out HTTP.
        """
        options = {
            "temperature": 0,
            "top_k": 1,
            "ignore_eos": True,
            "logit_bias": self._logit_bias,
            "cache_prompt": False,
        }
        try:
            found = self.request("/completion", prompt=prompts, n_predict=tokens, **options)
        except OSError as error:
            said = error.read().decode(errors="replace") if isinstance(error, HTTPError) else error
            raise LocasError(f"{_SERVER} failed to generate: {said}") from error
        timings = [each["timings"] for each in (found if isinstance(found, list) else [found])]
        done = [(each["prompt_n"], each["predicted_n"]) for each in timings]
        if done != (asked := [(len(prompt), tokens) for prompt in prompts]):
            raise LocasError(
                f"{_SERVER} was asked for {asked} prompt and reply tokens, but did {done}, so its "
                "times can't be compared."
            )
        return Timing(
            *(max(t[key] for t in timings) / 1e3 for key in ("prompt_ms", "predicted_ms"))
        )

    def peak_ram_gb(self) -> float | None:
        return machine.peak_ram_gb(self._pid)

    def request(self, route: str, **body: Any) -> Any:
        request = urllib.request.Request(
            f"http://127.0.0.1:{self._port}{route}",
            json.dumps(body).encode() if body else None,
            {"Content-Type": "application/json", "Authorization": f"Bearer {self._key}"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.loads(reply.read().decode(errors="replace"))


@contextmanager
def serving(
    model: Path,
    slots: int,
    slot_tokens: int,
    threads: int,
    on_cpu: bool,
    banned: Sequence[int] = (),
) -> Iterator[LlamaServer]:
    """Run llama-server on a free loopback port, with no prompt cache, until the block ends.

    It never generates the `banned` tokens.
    """
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = {
        "--model": model,
        "--host": "127.0.0.1",
        "--port": port,
        "--parallel": slots,
        "--ctx-size": slots * slot_tokens,
        "--threads": threads,
        "--cache-ram": 0,
        **({"--device": "none"} if on_cpu else {"--gpu-layers": 999}),
    }
    command = [_SERVER, *(str(part) for option in options.items() for part in option)]
    key = secrets.token_hex()
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")},
        **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads)),  # for its BLAS
        "LLAMA_API_KEY": key,
    }
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process,
    ):
        try:
            server = LlamaServer(process.pid, port, key, banned)
            if not _became_ready(server, process):
                log.seek(0)
                raise _failure(_SERVER, log.read().splitlines())
            yield server
        finally:
            process.kill()


def _became_ready(server: LlamaServer, process: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            server.request("/health")
            return True
        time.sleep(0.05)
    return False


def _output_of(*command: str) -> list[str]:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    lines = (done.stdout + done.stderr).splitlines()
    if done.returncode:
        raise _failure(command[0], lines)
    return lines


def _failure(program: str, log: list[str]) -> LocasError:
    return LocasError("\n".join([f"{program} failed. Its log ends:", *log[-5:]]))
