"""Drift: the mean KL divergence from the bare backbone, in nats per token, on unrelated text."""

from collections.abc import Sequence

import torch
from torch import Tensor

from locas.backbone.frozen import Backbone

PIECE = 256  # tokens in each separate piece of the text, which is also what is resampled


class Drift:
    """Make it while the backbone is bare."""

    def __init__(self, backbone: Backbone, pieces: Sequence[list[int]]) -> None:
        self._backbone, self._pieces = backbone, pieces
        self._bare = self._states()

    def measure(self) -> list[float]:
        """Each token's divergence, with whatever the backbone has now."""
        return self._backbone.head.divergences(self._states(), self._bare).clamp_min(0).tolist()

    @torch.no_grad()
    def _states(self) -> Tensor:
        backbone = self._backbone
        pieces = (torch.tensor(piece, device=backbone.device) for piece in self._pieces)
        return torch.cat([backbone.run(piece, backbone.window(None)) for piece in pieces])


def cut(backbone: Backbone, text: str, tokens: int) -> list[list[int]]:
    """The first `tokens` of a text, in pieces that each begin as a text does."""
    opening, ids = backbone.tokens.opening, backbone.tokens.encode(text[: 16 * tokens])[:tokens]
    size = min(PIECE, backbone.positions) - len(opening)
    return [opening + ids[start : start + size] for start in range(0, len(ids), size)]
