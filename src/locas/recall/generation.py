"""Generation over the same window as reading, so neither prompt nor reply has a length limit."""

import math
from collections.abc import Iterator

import torch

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


@torch.no_grad()
def _next_token(backbone: Backbone, window: Window, prompt: list[int], temperature: float) -> int:
    for ids in torch.tensor(prompt, device=backbone.device).split(min(_PREFILL, window.size // 2)):
        if len(window) + len(ids) > window.size:
            window.make_room(max(len(ids), window.size // 16))  # not again for every token
        hidden = backbone.run(ids, window)
    logits = (backbone.head @ hidden[-1]).float()
    if temperature == 0:
        return int(logits.argmax())
    return int(torch.multinomial(((logits - logits.max()) / temperature).softmax(-1), 1))
