"""Keeps direct slots from firing in a chat's earlier turns.

An address slot fires at each turn's probe, and a pointer that it left in an earlier turn would
disturb every later reply. So those turns are run without direct slots.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from locas.backbone.backbone import Adapter
from locas.backbone.shared_prefix import common_prefix_length
from locas.backbone.tokens import Tokens
from locas.generate.prompts import messages_of, prompt_for
from locas.memory.slots import Memory


class Probe(NamedTuple):
    token: int
    offset: int  # from the end of a prompt


@lru_cache(maxsize=2)
def find_probe(tokens: Tokens) -> Probe | None:
    """The first token after the question that occurs nowhere else in a prompt, if there is one.

    It is usually the start of the assistant's name.
    """
    first, second = (prompt_for(tokens, messages_of(question)) for question in ("One", "2"))
    tail = common_prefix_length([first[::-1], second[::-1]])
    return next(
        (Probe(first[-n], n) for n in range(tail, 0, -1) if first.count(first[-n]) == 1), None
    )


def probe_positions(tokens: Tokens, prompt: Sequence[int]) -> list[int]:
    probe = find_probe(tokens)
    return [index for index, token in enumerate(prompt) if probe and token == probe.token]


def earlier_turn_tokens(tokens: Tokens, adapter: Adapter | None, prompt: Sequence[int]) -> int:
    """How many of the prompt's first tokens are to be run with `without_direct(adapter)`."""
    if not (isinstance(adapter, Memory) and adapter.direct):
        return 0
    probes = probe_positions(tokens, prompt)
    return probes[-2] + 1 if len(probes) > 1 else 0


def without_direct(adapter: Adapter | None) -> Adapter | None:
    if isinstance(adapter, Memory) and adapter.direct:
        return replace(adapter, direct=None)
    return adapter
