"""The reading loop: one pass over a stream of tokens, a chunk at a time."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from locas.backbone.backbone import Backbone, Stream
from locas.backbone.kv_cache import SINKS, KVCache
from locas.errors import LocasError


@dataclass(frozen=True)
class Report:
    """The result of reading or scoring a text.

    Attributes:
        tokens: The tokens that the call read.
        seconds: The call's wall time.
        losses: Each token's cross-entropy in nats, measured before the token was learned. A
            text's first token has no context, and so no loss.
    """

    tokens: int
    seconds: float
    losses: list[float] = field(repr=False)

    @property
    def perplexity(self) -> float:
        """NaN if no token was scored, as when a source had been read already."""
        return math.exp(math.fsum(self.losses) / len(self.losses)) if self.losses else math.nan


@dataclass(frozen=True)
class Progress:
    """What a `progress` callback gets after each chunk.

    Attributes:
        place: The position in the source, in tokens, counting those that earlier calls read.
        tokens: The tokens that this call has read.
        seconds: The wall time since the call began.
        perplexity: The perplexity of the tokens scored so far.
    """

    place: int
    tokens: int
    seconds: float
    perplexity: float


class Chunk(NamedTuple):
    ids: Tensor
    targets: Tensor  # the token after each of `ids`: (tokens,)
    cache: KVCache
    token_weights: Tensor | None = None  # multiply the targets' training losses: (tokens,)


ReadCoroutine = Generator[tuple["Learner", Chunk], Tensor, Report]
"""Yields each chunk to be learned, and is sent its losses, so that reads can be batched."""


class Learner(Protocol):
    """What the loop does with each chunk."""

    def learn(self, chunk: Chunk) -> Tensor:
        """Run the chunk on its KV cache, learn it, and return the losses from before learning."""

    def state(self) -> dict[str, Tensor]:
        """The tensors, other than the memory's, that resuming needs."""

    def restore(self, state: dict[str, Tensor]) -> None: ...


class Scorer:
    """A learner that only computes the losses.

    With the memory's lowest layer as `first_adapted`, it has the arithmetic that reading has.
    """

    def __init__(self, backbone: Backbone, first_adapted: int = 0) -> None:
        self.backbone, self._first_adapted = backbone, first_adapted

    @torch.no_grad()
    def learn(self, chunk: Chunk) -> Tensor:
        backbone, stream = self.backbone, Stream(chunk.ids, chunk.cache, self.backbone.adapter)
        hidden = backbone.run_batch([stream], self._first_adapted)
        losses = backbone.head.losses(hidden, chunk.targets)
        require_finite(losses)
        return losses

    def state(self) -> dict[str, Tensor]:
        return {}

    def restore(self, state: dict[str, Tensor]) -> None:
        """There is nothing to restore."""


class ReadLoop:
    """Feeds a token stream to a learner in chunks.

    `position` counts the tokens read. The latest token has been a target but not yet an input,
    so it is not in the KV cache.
    """

    def __init__(self, backbone: Backbone, learner: Learner, cache: KVCache, chunk: int) -> None:
        self.backbone, self.learner, self.cache = backbone, learner, cache
        self.chunk = min(chunk, cache.size // 2)
        self.position = 0
        self.recent: list[int] = []  # the latest tokens
        self.token_weights: Tensor | None = None  # one for each position in the stream
        self.loss = 0.0  # summed over what `run` has scored

    def run(
        self, ids: Iterator[int], limit: int | None, after_chunk: Callable[[Progress], None] | None
    ) -> Report:
        """Read until `ids` ends or `position` reaches `limit`."""
        return run_single(self.steps(ids, limit, after_chunk))

    def steps(
        self, ids: Iterator[int], limit: int | None, after_chunk: Callable[[Progress], None] | None
    ) -> ReadCoroutine:
        """`run` as a coroutine, for `run_single` or `run_batched` to drive."""
        start_time, start = time.perf_counter(), self.position
        if limit is not None:
            ids = islice(ids, max(0, limit - start))
        losses: list[float] = []
        latest = self.recent[-1:] or list(islice(ids, 1))
        while upcoming := list(islice(ids, self.chunk)):
            tokens = latest + upcoming
            token_ids = torch.tensor(tokens, device=self.backbone.device)
            cache = self.cache.fork()  # a failed chunk must not change the cache
            weights, first = self.token_weights, max(self.position, 1)
            weights = None if weights is None else weights[first : first + len(upcoming)]
            chunk = Chunk(token_ids[:-1], token_ids[1:], cache, weights)
            chunk_losses = (yield self.learner, chunk).tolist()
            self.cache, self.recent, latest = cache, tokens, tokens[-1:]
            self.position = first + len(upcoming)
            self.loss += math.fsum(chunk_losses)
            losses += chunk_losses
            if after_chunk is not None:
                seconds = time.perf_counter() - start_time
                perplexity = math.exp(self.loss / len(losses))
                after_chunk(Progress(self.position, self.position - start, seconds, perplexity))
        return Report(self.position - start, time.perf_counter() - start_time, losses)

    def continue_from(self, other: "ReadLoop") -> None:
        """Take over another loop's place in its text, keeping this one's learner and window."""
        size, self.cache = self.cache.size, other.cache.fork()
        self.cache.size, self.position, self.recent = size, other.position, other.recent

    def state(self) -> dict[str, Tensor]:
        parts = {"window": self.cache.state(), "learner": self.learner.state()}
        return {f"{part}.{name}": t for part, state in parts.items() for name, t in state.items()}

    def resume(self, ids: Iterator[int], position: int, state: dict[str, Tensor] | None) -> None:
        """Skip the first `position` tokens of `ids`, which were learned before.

        With the `state` saved at that position, reading continues exactly. Without it, the KV
        cache is prefilled from the preceding text.
        """
        sinks = list(islice(ids, min(SINKS, position)))
        latest = deque(islice(ids, position - len(sinks)), maxlen=self.cache.size - SINKS)
        self.position, self.recent = position, list(chain(sinks, latest))
        if state is None:
            self.backbone.prefill(self.cache, self.recent[:-1])
        else:
            self.cache.restore(_strip_prefix(state, "window."))
            self.learner.restore(_strip_prefix(state, "learner."))


def run_single(steps: ReadCoroutine) -> Report:
    """Drive one coroutine to its end."""
    with closing(steps):
        try:
            learner, chunk = next(steps)
            while True:
                learner, chunk = steps.send(learner.learn(chunk))
        except StopIteration as end:
            report: Report = end.value
            return report


def total(reports: Sequence[Report]) -> Report:
    """The combined report of several reads."""
    return Report(
        tokens=sum(report.tokens for report in reports),
        seconds=math.fsum(report.seconds for report in reports),
        losses=[loss for report in reports for loss in report.losses],
    )


def all_finite(*tensors: Tensor) -> Tensor:
    return torch.stack([tensor.isfinite().all() for tensor in tensors]).all()


def require_finite(*tensors: Tensor) -> None:
    if not all_finite(*tensors):
        raise not_finite()


def not_finite() -> LocasError:
    return LocasError(
        "A loss or gradient was not finite, so reading stopped, and the memory was kept "
        "from it. Try float32; if it happens there too, the model's weights are damaged, or your "
        "own loss or optimiser is at fault."
    )


def _strip_prefix(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): t for name, t in state.items() if name.startswith(prefix)}
