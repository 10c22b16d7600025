"""Continuous batching for the server: requests with different memories share forward passes."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from queue import SimpleQueue
from typing import NamedTuple

import torch

from locas.backbone.backbone import Adapter, Backbone
from locas.errors import LocasError
from locas.generate.generation import (
    NAN_LOGITS,
    Constraint,
    DecodeState,
    Sampling,
    step,
)
from locas.generate.logprobs import Logprob
from locas.generate.prefixes import ChatCache, PrefixCache
from locas.generate.turns import for_last_message

_PREFILL_TOKENS = 256  # prompt tokens in one pass, so that a long prompt doesn't stall the others


class ClosedError(LocasError):
    """The engine stopped before a reply ended."""


class Generation:
    """One request. Iterating over it blocks until each token has been generated.

    `memory` is called once, when the request joins the batch. A chat's earlier turns are reused
    from the KV cache of a request with an equal `owner`, unless that is None.
    """

    def __init__(
        self,
        prompt: list[int],
        memory: Callable[[], Adapter | None],
        sampling: Sampling,
        constraint: Constraint | None = None,
        owner: Hashable = None,
    ) -> None:
        self.prompt, self.memory, self.sampling = prompt, memory, sampling
        self.constraint, self.owner = constraint, owner
        # As in `DecodeState`. An entry is there before its token is yielded.
        self.logprobs: Sequence[Logprob] = ()
        self.prompt_logprobs: Sequence[Logprob] = ()
        self.cancelled = False
        self.cut_short = False  # whether a length limit ended the reply
        self.at_stop_token = False  # whether the caller has read up to a stop token
        self.cached_tokens = 0  # of the prompt, which an earlier turn's KV cache held
        self.taken = 0  # tokens that the caller has consumed
        self.queue: SimpleQueue[int | Exception | None] = SimpleQueue()  # None ends it

    @classmethod
    def of(cls, prompt: list[int], reply: Sequence[int]) -> "Generation":
        """A finished generation of a given reply, which needs no engine."""
        generation = cls(prompt, lambda: None, Sampling(len(reply)))
        for token in (*reply, None):
            generation.queue.put(token)
        return generation

    def __iter__(self) -> Iterator[int]:
        while (token := self.queue.get()) is not None:
            if isinstance(token, Exception):
                raise token
            self.taken += 1
            yield token
        self.at_stop_token = not (self.cut_short or self.cancelled)

    def publish(self, sequence: DecodeState) -> None:
        """Pass the outcome of one decode step to the thread that iterates over this request."""
        self.cut_short = sequence.finish_reason == "length"
        self.logprobs, self.prompt_logprobs = sequence.logprobs, sequence.prompt_logprobs
        if sequence.finish_reason == "nan":
            self.queue.put(LocasError(NAN_LOGITS))
        elif sequence.finish_reason != "stop" and sequence.output:
            self.queue.put(sequence.output[-1])
        if sequence.finish_reason:
            self.queue.put(None)

    def cancel(self) -> None:
        self.cancelled = True
        self.queue.put(None)


class Engine:
    """Decodes up to `batch` requests at a time, on the only thread that runs the backbone.

    Each step runs inside `turn()`, which may block, so that other work can share the device.
    """

    def __init__(
        self,
        backbone: Backbone,
        batch: int,
        turn: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._backbone, self._batch, self._turn = backbone, batch, turn
        self.prefixes = PrefixCache(backbone)
        self._waiting: deque[Generation] = deque()
        self._running: list[_Running] = []
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        with self._changed:
            return sum(not each.cancelled for each in self._waiting)

    def submit(self, generations: Sequence[Generation], most_waiting: int) -> bool:
        """Queue all the requests, or none if over `most_waiting` would wait. Returns which."""
        with self._changed:
            if self._closed:
                raise ClosedError("The server is stopping.")
            if self.running + self.waiting + len(generations) > self._batch + most_waiting:
                return False
            self._waiting += generations
            self._changed.notify()
            return True

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
        for generation in (*self._waiting, *(each.generation for each in self._running)):
            generation.queue.put(ClosedError("The server is stopping."))

    @torch.no_grad()
    def _serve(self) -> None:
        while self._wait_for_work():
            try:
                with self._turn():
                    self._admit()
                    self._step()
            except Exception as error:  # the requests in this pass fail; the engine keeps serving
                for each in self._running:
                    each.generation.queue.put(error)
                self._running = []

    def _wait_for_work(self) -> bool:
        """Returns False once the engine is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._running or self._closed)
            return not self._closed

    def _admit(self) -> None:
        """Fill the batch from the queue."""
        cancelled = [each for each in self._running if each.generation.cancelled]
        self._running = [each for each in self._running if each not in cancelled]
        self._keep_caches(cancelled)
        while self._waiting and len(self._running) < self._batch:
            with self._changed:
                generation = self._waiting.popleft()
            try:
                if not generation.cancelled:
                    self._start(generation)
            except Exception as error:
                generation.queue.put(error)

    def _start(self, generation: Generation) -> None:
        backbone, sampling, generator = self._backbone, generation.sampling, torch.Generator()
        generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed % 2**63)
        prompt, adapter = generation.prompt, generation.memory()
        if not sampling.score_prompt:
            adapter = for_last_message(backbone, adapter, prompt)
        turn = self.prefixes.begin(generation.owner, adapter, prompt)
        generation.cached_tokens = len(turn.cache)
        room = turn.cache.size - len(prompt) + 1  # a reply ends when the context is full
        sampling = replace(sampling, max_tokens=min(sampling.max_tokens, room))
        sequence = DecodeState(
            prompt[len(turn.cache) :],
            sampling,
            backbone.stop_tokens,
            generator,
            generation.constraint,
        )
        self._running.append(_Running(generation, sequence, turn, adapter))

    def _step(self) -> None:
        batch = self._running
        contexts = {each.sequence: (each.turn.cache, each.adapter) for each in batch}
        sampled = step(self._backbone, contexts, _PREFILL_TOKENS) if contexts else []
        self._running = [each for each in batch if not each.sequence.finish_reason]
        for generation, sequence, _, _ in batch:
            if sequence in sampled:
                generation.publish(sequence)
        self._keep_caches([each for each in batch if each.sequence.finish_reason])

    def _keep_caches(self, ended: Sequence["_Running"]) -> None:
        for _, sequence, turn, adapter in ended:
            self.prefixes.keep(turn, adapter, sequence.output)


class _Running(NamedTuple):
    generation: Generation
    sequence: DecodeState
    turn: ChatCache
    adapter: Adapter | None
