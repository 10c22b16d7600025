"""Times requests to Locas's `Engine`, which is loaded as the server loads it."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from locas.backbone.backbone import Backbone
from locas.errors import LocasError
from locas.evals import machine
from locas.evals.baselines.llama_cpp import Timing
from locas.generate.engine import Engine, Generation
from locas.generate.generation import Sampling
from locas.generate.prompts import prompt_for
from locas.memory.slots import Memory
from locas.text.records import Messages

_PAUSE_SECONDS = 0.5  # before each turn, as a user reads and types


class Turn(NamedTuple):
    prompt_tokens: int
    first_token_seconds: float


class _NeverStop:
    """A constraint that forbids the stop tokens, as llama.cpp's `ignore_eos` does."""

    def __init__(self, stop_tokens: set[int]) -> None:
        self._stop_tokens = sorted(stop_tokens)

    def mask(self, logits: Tensor) -> None:
        for token in self._stop_tokens:
            logits[token] = -torch.inf

    def advance(self, token: int) -> None:
        """The mask is the same at every step."""


class TimedEngine:
    """An engine for `clients` at a time, whose replies all use one memory."""

    def __init__(
        self, model: str, device: str | None, dtype: str | None, memory: Memory, clients: int
    ) -> None:
        self._backbone = Backbone.load(model, device, dtype)
        self._memory = memory.to(self._backbone.device)
        self._engine = Engine(self._backbone, clients)

    def generate(self, prompts: Sequence[list[int]], tokens: int) -> Timing:
        """Greedily generate `tokens` for each prompt."""
        return self._timed([self._request(prompt, tokens) for prompt in prompts])[0]

    def chat(self, user_messages: Sequence[str], reply_tokens: int) -> list[Turn]:
        """Hold one new chat. Each turn sends all the earlier ones again, as text."""
        tokens, turns, owner = self._backbone.tokens, [], object()
        messages: Messages = []
        for message in user_messages:
            messages.append({"role": "user", "content": message})
            request = self._request(prompt_for(tokens, messages), reply_tokens)
            request.owner = owner
            time.sleep(_PAUSE_SECONDS)
            timing, (reply,) = self._timed([request])
            messages.append({"role": "assistant", "content": tokens.decode(reply)})
            turns.append(Turn(len(request.prompt), timing.prefill))
        return turns

    def precision(self) -> str:
        return "w8a8" if self._backbone.w8a8 else self._backbone.precision

    def peak_ram_gb(self) -> float | None:
        return machine.peak_ram_gb()

    def close(self) -> None:
        self._engine.close()

    def _request(self, prompt: list[int], tokens: int) -> Generation:
        backbone = self._backbone
        if (needed := len(prompt) + tokens) > backbone.context_length:
            raise LocasError(
                f"This benchmark needs a context of {needed:,} tokens, and {backbone.name} has "
                f"{backbone.context_length:,}. Choose another model."
            )
        never_stop = _NeverStop(backbone.stop_tokens)
        return Generation(prompt, lambda: self._memory, Sampling(tokens), never_stop)

    def _timed(self, requests: Sequence[Generation]) -> tuple[Timing, list[list[int]]]:
        """The timing and the replies. Each reply is read by a thread of its own, as a client's."""

        def read(request: Generation) -> list[tuple[int, float]]:
            return [(token, time.perf_counter()) for token in request]

        with ThreadPoolExecutor(len(requests)) as clients:
            reading = clients.map(read, requests)
            began = time.perf_counter()
            try:
                self._engine.submit(requests, len(requests))
                replies = list(reading)
            except BaseException:
                for request in requests:  # or the pool would wait for its readers
                    request.cancel()
                raise
        first, last = min(r[0][1] for r in replies), max(r[-1][1] for r in replies)
        return Timing(first - began, last - first), [[token for token, _ in r] for r in replies]
