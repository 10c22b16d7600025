"""Keeps a chat's earlier turns from disturbing direct slots.

An address slot fires at each turn's probe, and a pointer that it left in an earlier turn would
disturb every later reply. So those turns are run without direct slots. The last probe also pools
the words of the reply before it, so its statement is matched on the last message alone.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import torch

from locas.backbone.backbone import Adapter, Backbone
from locas.backbone.early_exit import ffn_inputs
from locas.backbone.shared_prefix import common_prefix_length
from locas.backbone.tokens import Tokens
from locas.generate.prompts import messages_of, prompt_for
from locas.memory.slots import Memory

_MAX_MESSAGE_TOKENS = 512  # the end of a longer message stands for it


class Probe(NamedTuple):
    token: int
    offset: int  # from the end of a prompt


@lru_cache(maxsize=2)
def find_probe(tokens: Tokens) -> Probe | None:
    """A token after the question that occurs nowhere else in a prompt, if there is one.

    In a chat template it is the start of the assistant's name, where that will do. The token that
    ends the question would also end a system prompt.
    """
    first, second = (prompt_for(tokens, messages_of(question)) for question in ("One", "2"))
    tail = common_prefix_length([first[::-1], second[::-1]])
    unique = [Probe(first[-n], n) for n in range(tail, 0, -1) if first.count(first[-n]) == 1]
    words = [p for p in unique if tokens.has_chat_template and is_word(tokens, p)]
    return next(iter(words or unique), None)


def is_word(tokens: Tokens, probe: Probe) -> bool:
    return str(tokens.tokenizer.decode([probe.token])).isalpha()


def probe_positions(tokens: Tokens, prompt: Sequence[int]) -> list[int]:
    probe = find_probe(tokens)
    return [index for index, token in enumerate(prompt) if probe and token == probe.token]


def earlier_turn_tokens(tokens: Tokens, adapter: Adapter | None, prompt: Sequence[int]) -> int:
    """How many of the prompt's first tokens are to be run with `without_direct(adapter)`."""
    if not (isinstance(adapter, Memory) and adapter.direct):
        return 0
    probes = probe_positions(tokens, prompt)
    return probes[-2] + 1 if len(probes) > 1 else 0


@torch.no_grad()
def for_last_message(
    backbone: Backbone, adapter: Adapter | None, prompt: Sequence[int]
) -> Adapter | None:
    """The adapter for this prompt's reply. After earlier turns, its direct slots are those of the
    statement that the last message would match as a first turn, if there is one."""
    if not (isinstance(adapter, Memory) and adapter.direct):
        return adapter
    if len(probes := probe_positions(backbone.tokens, prompt)) < 2:
        return adapter
    earlier, message = _split_last_message(backbone, prompt[: probes[-1] + 1])
    if not earlier:
        return adapter
    system, _ = _split_last_message(backbone, first_turn(backbone.tokens))
    ids = [*(system or backbone.tokens.opening), *message[-_MAX_MESSAGE_TOKENS:]]
    cache = backbone.new_cache(backbone.context_length)
    run = partial(backbone.run, torch.tensor(ids, device=backbone.device), cache)
    inputs = ffn_inputs(backbone, run, adapter, adapter.direct.circuit.address_layer + 1)
    return replace(adapter, direct=adapter.direct.matched(inputs[-1][-1]))


@lru_cache(maxsize=2)
def first_turn(tokens: Tokens) -> Sequence[int]:
    """The prompt of a chat with one short question."""
    return prompt_for(tokens, messages_of("?"))


def _split_last_message(
    backbone: Backbone, ids: Sequence[int]
) -> tuple[Sequence[int], Sequence[int]]:
    """Cut a prompt before its last message. A stop token ends each message."""
    ends = [index + 1 for index, token in enumerate(ids) if token in backbone.stop_tokens]
    cut = sum(ends[-2:-1])
    return ids[:cut], ids[cut:]


def without_direct(adapter: Adapter | None) -> Adapter | None:
    if isinstance(adapter, Memory) and adapter.direct:
        return replace(adapter, direct=None)
    return adapter
