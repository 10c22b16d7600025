"""Answers many prompts in batches, on one cache of the tokens that they all begin with."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from locas.backbone.frozen import Backbone
from locas.backbone.window import Window
from locas.recall.answers import reply_text
from locas.recall.generation import generate_batch

_BATCH_TOKENS = 1536  # of the prompts' own parts. Every branch pays attention for the others'


def shared_trunk(
    backbone: Backbone, prompts: Sequence[list[int]]
) -> tuple[Window, list[list[int]]]:
    """A window that holds the prompts' common start, and the rest of each, which is never empty."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    common = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))
    trunk = backbone.window(backbone.positions)
    backbone.fill(trunk, prompts[0][:common])
    return trunk, [prompt[common:] for prompt in prompts]


def batches(pieces: Sequence[list[int]], tokens: int = _BATCH_TOKENS) -> Iterator[list[list[int]]]:
    batch: list[list[int]] = []
    for piece in pieces:
        if batch and sum(map(len, batch)) + len(piece) > tokens:
            yield batch
            batch = []
        batch.append(piece)
    yield batch


def answer_all(backbone: Backbone, prompts: Sequence[list[int]], max_tokens: int) -> list[str]:
    """What greedy decoding gives for each prompt alone."""
    trunk, rests = shared_trunk(backbone, prompts)
    stop = backbone.stop_tokens
    replies = [
        reply
        for batch in batches(rests)
        for reply in generate_batch(backbone, trunk, batch, max_tokens, stop)
    ]
    return [reply_text(backbone.tokens, *each) for each in zip(replies, prompts, strict=True)]
