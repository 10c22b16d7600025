"""The decode loop and the sampler, through which Locas generates every token.

`decode_step` turns the latest hidden states of a batch of sequences into their next tokens. The
states come from one of two forward passes: `forward_separate`, where each sequence has its own KV
cache and memory, or a `SharedPrefixBatch`, where all continue one cached prefix.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, Protocol

import torch
from torch import Tensor

from locas.backbone.backbone import PREFILL_TOKENS, Adapter, Backbone, Stream
from locas.backbone.kv_cache import KVCache
from locas.backbone.shared_prefix import SharedPrefixBatch
from locas.errors import LocasError, require_at_least
from locas.generate.logprobs import Logprob, score, select
from locas.generate.turns import earlier_turn_tokens, without_direct

NAN_LOGITS = "The memory gave a logit that is not a number."
_GREEDY_BELOW = 1e-6  # temperatures under this take the argmax


@dataclass(frozen=True)
class Sampling:
    """Sampling options, with the meanings that they have in OpenAI's API."""

    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0  # 0 for no limit
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None  # from which the server seeds a request's random generator
    logprobs: int | None = None  # alternatives to record with each token, or None for no record
    score_prompt: bool = False  # whether to record the prompt's log-probabilities too


class Constraint(Protocol):
    """Limits what one sequence may generate. Neither method raises."""

    def mask(self, logits: Tensor) -> None:
        """Set the logits, of shape (vocabulary,), of forbidden next tokens to minus infinity."""

    def advance(self, token: int) -> None:
        """Take note of the token that was sampled."""


@dataclass(eq=False)
class DecodeState:
    """One sequence that is being generated."""

    pending: list[int]  # tokens that the model has yet to see: the prompt, then the latest token
    sampling: Sampling
    stop_tokens: Collection[int]
    generator: torch.Generator | None = None  # None for torch's global one
    constraint: Constraint | None = None
    output: list[int] = field(default_factory=list)  # without the stop token
    logprobs: list[Logprob] = field(default_factory=list)  # of the output, and of any stop token
    prompt_logprobs: list[Logprob] = field(default_factory=list)  # from the prompt's second token
    w8a8: bool | None = None  # whether the W8A8 copy runs it, which its first `step` decides
    hidden: Tensor = field(init=False)  # the final state that predicted the latest token
    finish_reason: Literal["stop", "length", "nan"] | None = None

    def append(self, token: int) -> None:
        if not self.sampling.max_tokens:  # the prompt was only to be scored
            self.finish_reason = "length"
            return
        if token in self.stop_tokens:
            self.finish_reason = "stop"
            return
        if self.constraint:
            self.constraint.advance(token)
        self.output.append(token)
        self.pending = [token]
        if len(self.output) >= self.sampling.max_tokens:
            self.finish_reason = "length"


SequenceContexts = Mapping[DecodeState, tuple[KVCache, Adapter | None]]
"""Each sequence's own KV cache, and the memory that it generates with."""


def check_sampling(max_tokens: int, temperature: float) -> None:
    require_at_least("max_tokens", max_tokens, 1)
    if not 0 <= temperature < math.inf:
        raise LocasError(f"The temperature must be 0 or more, not {temperature}.")


def sample(logits: Tensor, temperature: float, generator: torch.Generator | None) -> list[int]:
    """A token from softmax(logits / temperature) for each row of (batch, vocabulary)."""
    if temperature < _GREEDY_BELOW:
        return logits.argmax(1).tolist()
    # Inverting the CDF takes one random number for each row; `multinomial` takes one per logit.
    weights = ((logits - logits.amax(1, keepdim=True)) / temperature).exp_()
    cdf = weights.cpu().contiguous().cumsum(1, dtype=torch.float64)
    drawn = torch.rand(len(cdf), 1, dtype=torch.float64, generator=generator) * cdf[:, -1:]
    return torch.searchsorted(cdf, drawn, right=True).clamp_max(cdf.shape[1] - 1)[:, 0].tolist()


def _process_logits(logits: Tensor, sequence: DecodeState) -> None:
    """Apply the constraint, the penalties, then top-k and top-p, in place on (vocabulary,)."""
    sampling = sequence.sampling
    if sequence.constraint:
        sequence.constraint.mask(logits)
    if sequence.output and (sampling.presence_penalty or sampling.frequency_penalty):
        seen = Counter(sequence.output)
        counts = logits.new_tensor(list(seen.values()))
        logits[list(seen)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if sampling.temperature >= _GREEDY_BELOW and (sampling.top_p < 1 or sampling.top_k):
        best, order = logits.topk(min(sampling.top_k or len(logits), len(logits)))
        probabilities = ((best - best[0]) / sampling.temperature).softmax(0)
        kept = 1 + int((probabilities.cumsum(0)[:-1] < sampling.top_p).sum())
        logits.fill_(-torch.inf).scatter_(0, order[:kept], best[:kept])


@torch.no_grad()
def decode_step(backbone: Backbone, states: Mapping[DecodeState, Tensor]) -> None:
    """Sample each sequence's next token from its latest final state, of shape (hidden,)."""
    if not states:
        return
    logits = _logits(backbone, states)  # (batch, vocabulary)
    is_nan = logits.amax(1).isnan().tolist()
    log_softmax = {}
    for sequence, row in zip(states, logits, strict=True):
        if sequence.sampling.logprobs is not None and sequence.sampling.max_tokens:
            log_softmax[sequence] = row.log_softmax(0)[None]
        _process_logits(row, sequence)
    tokens: list[int] = []
    # Neighbours with the same temperature and generator are sampled in one call.
    for options, group in groupby(states, lambda s: (s.sampling.temperature, s.generator)):
        tokens += sample(logits[len(tokens) : len(tokens) + len(list(group))], *options)
    for (sequence, hidden), token, failed in zip(states.items(), tokens, is_nan, strict=True):
        sequence.hidden = hidden
        if failed:
            sequence.finish_reason = "nan"
            continue
        if sequence in log_softmax:
            top = sequence.sampling.logprobs or 0
            sequence.logprobs += select(log_softmax[sequence], [token], top)
        sequence.append(token)


def _logits(backbone: Backbone, states: Mapping[DecodeState, Tensor]) -> Tensor:
    if backbone.w8a8 and all(sequence.w8a8 for sequence in states):
        return backbone.w8a8.logits(torch.stack([each.float() for each in states.values()]))
    head = backbone.head
    return head.logits(torch.stack([each.to(head.weight.dtype) for each in states.values()]))


def _refuse_nan(sequences: Sequence[DecodeState]) -> None:
    if any(sequence.finish_reason == "nan" for sequence in sequences):
        raise LocasError(NAN_LOGITS)


def step(backbone: Backbone, contexts: SequenceContexts, prefill_tokens: int) -> list[DecodeState]:
    """`forward_separate`, and then `decode_step`. Returns the sequences that were sampled for."""
    w8a8 = backbone.w8a8
    for sequence, (_, adapter) in contexts.items():
        if sequence.w8a8 is None:  # a prompt that is to be scored gets the model's own weights
            supported = w8a8 and w8a8.supports(adapter) and backbone.snapshot.matches()
            sequence.w8a8 = bool(supported) and not sequence.sampling.score_prompt

    @torch.no_grad()
    def work() -> list[DecodeState]:
        decode_step(backbone, states := forward_separate(backbone, contexts, prefill_tokens))
        return list(states)

    if w8a8 and all(s.w8a8 and w8a8.is_faster_for(len(s.pending)) for s in contexts):
        return w8a8.single_threaded(work)
    return work()


def forward_separate(
    backbone: Backbone, contexts: SequenceContexts, prefill_tokens: int
) -> dict[DecodeState, Tensor]:
    """One pass over pending tokens, of which at most `prefill_tokens` in all are from prompts.

    Returns the last final state of each sequence that has no pending token left.
    """
    streams, to_score = {}, {}
    for sequence, (cache, adapter) in contexts.items():
        count = len(sequence.pending)
        if count > 1:
            earlier = earlier_turn_tokens(backbone.tokens, adapter, sequence.pending)
            if earlier and not sequence.sampling.score_prompt:
                count, adapter = earlier, without_direct(adapter)
            count = min(count, prefill_tokens)
            prefill_tokens -= count if count > 1 else 0
        if not count:
            continue
        if len(cache) + count > cache.size:  # evict a block, so as not to evict for every token
            with backbone.use_adapter(adapter):
                backbone.evict(cache, max(count, cache.size // 16))
        if sequence.sampling.score_prompt:
            to_score[sequence] = sequence.pending[1 : count + 1]
        ids, sequence.pending = sequence.pending[:count], sequence.pending[count:]
        streams[sequence] = Stream(torch.tensor(ids, device=backbone.device), cache, adapter)
    states = _run(backbone, streams)
    for sequence, following in to_score.items():
        if following:
            top = sequence.sampling.logprobs or 0
            sequence.prompt_logprobs += score(backbone.head, states[sequence], following, top)
    return {sequence: states[sequence][-1] for sequence in streams if not sequence.pending}


def _run(backbone: Backbone, streams: Mapping[DecodeState, Stream]) -> dict[DecodeState, Tensor]:
    """Each stream's final states, from the W8A8 copy or from the model's own weights."""
    states: dict[DecodeState, Tensor] = {}
    if w8a8 := backbone.w8a8:
        own = {s: e for s, e in streams.items() if s.w8a8 and w8a8.is_faster_for(len(e.ids))}
        states.update(zip(own, w8a8.run_batch([*own.values()]) if own else [], strict=True))
    if others := {s: each for s, each in streams.items() if s not in states}:
        lengths = [len(each.ids) for each in others.values()]
        states.update(
            zip(others, backbone.run_batch([*others.values()]).split(lengths), strict=True)
        )
    return states


def generate(
    backbone: Backbone,
    cache: KVCache,
    prompt: list[int],
    max_tokens: int,
    temperature: float,
    generator: torch.Generator | None = None,
) -> Iterator[int]:
    """Lazily generate the tokens that follow `cache` and `prompt`, with the current memory.

    The cache evicts old tokens as it fills, so neither prompt nor reply has a length limit.
    """
    sequence = DecodeState(
        prompt, Sampling(max_tokens, temperature), backbone.stop_tokens, generator
    )
    contexts, chunk = {sequence: (cache, backbone.adapter)}, min(PREFILL_TOKENS, cache.size // 2)

    def tokens() -> Iterator[int]:
        while not sequence.finish_reason:
            _refuse_nan(sampled := step(backbone, contexts, chunk))
            if sampled and sequence.finish_reason != "stop":
                yield sequence.output[-1]

    return tokens()


def decode_shared(
    backbone: Backbone, batch: SharedPrefixBatch, sequences: Sequence[DecodeState]
) -> Iterator[Sequence[DecodeState]]:
    """Decode sequences that continue the prefix of `batch`, yielding those in each step."""
    numbers = {sequence: number for number, sequence in enumerate(sequences)}
    while running := [sequence for sequence in sequences if not sequence.finish_reason]:
        pending = {numbers[sequence]: sequence.pending for sequence in running}
        with torch.no_grad():
            batch.keep(pending)
            decode_step(backbone, dict(zip(running, batch.last_states(pending), strict=True)))
        _refuse_nan(running)
        yield running
