"""Generation over the same window as reading, so neither prompt nor reply has a length limit."""

import math
from collections.abc import Collection, Iterator, Sequence

import torch

from locas.backbone.branches import Branches
from locas.backbone.frozen import Backbone
from locas.backbone.window import Window
from locas.errors import LocasError, require_at_least

_PREFILL = 512  # prompt tokens in one pass


def check_sampling(max_tokens: int, temperature: float) -> None:
    require_at_least("max_tokens", max_tokens, 1)
    if not 0 <= temperature < math.inf:
        raise LocasError(f"The temperature must be 0 or more, not {temperature}.")


def generate(
    backbone: Backbone, window: Window, prompt: list[int], max_tokens: int, temperature: float
) -> Iterator[int]:
    """Tokens that follow `window` and `prompt`. At temperature 0 they are the likeliest."""
    stop, beside = backbone.stop_tokens, backbone.beside  # as it is now, not when they are taken

    def tokens(prompt: list[int]) -> Iterator[int]:
        for _ in range(max_tokens):
            with backbone.adding(beside):
                token = _next_token(backbone, window, prompt, temperature)
            if token in stop:
                return
            yield token
            prompt = [token]

    return tokens(prompt)


def generate_batch(
    backbone: Backbone,
    trunk: Window,
    prompts: Sequence[list[int]],
    max_tokens: int,
    stop: Collection[int],
) -> list[list[int]]:
    """The greedy continuation of each prompt after `trunk`, all sharing each forward pass."""
    branches = Branches(backbone, trunk)
    replies: list[list[int]] = [[] for _ in prompts]
    pieces = dict(enumerate(prompts))
    with torch.no_grad():
        while pieces:
            chosen = backbone.head.logits(branches.last_states(pieces)).argmax(1).tolist()
            going = [
                (n, token) for n, token in zip(pieces, chosen, strict=True) if token not in stop
            ]
            for number, token in going:
                replies[number].append(token)
            pieces = {n: [token] for n, token in going if len(replies[n]) < max_tokens}
            branches.keep(pieces)
    return replies


@torch.no_grad()
def _next_token(backbone: Backbone, window: Window, prompt: list[int], temperature: float) -> int:
    last = min(_PREFILL, window.size // 2)
    backbone.fill(window, prompt[:-last])
    ids = torch.tensor(prompt[-last:], device=backbone.device)
    if len(window) + len(ids) > window.size:
        backbone.make_room(window, max(len(ids), window.size // 16))  # not again for every token
    logits = backbone.head.logits(backbone.run(ids, window)[-1])
    if temperature == 0:
        return int(logits.argmax())
    return int(torch.multinomial(((logits - logits.max()) / temperature).softmax(-1), 1))
