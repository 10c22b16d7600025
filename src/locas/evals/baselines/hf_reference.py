"""Reference losses and timings from stock transformers, which share only Locas's SDPA kernels."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from locas.backbone.devices import without_cudnn_attention


@without_cudnn_attention()
def tail_losses(model: nn.Module, tokens: Tensor, scored: int) -> Tensor:
    """The loss of each of the last `scored` of `tokens`, from one forward pass."""
    logits = model(input_ids=tokens[None, :-1], logits_to_keep=scored, use_cache=False).logits[0]
    return cross_entropy(logits.float(), tokens[-scored:], reduction="none")


def recomputed_chunks(ids: Tensor, window: int) -> Iterator[tuple[Tensor, int]]:
    """Yield (context and chunk, chunk length) for chunks of half a window."""
    chunk = window // 2
    for start in range(0, len(ids) - 1, chunk):
        stop = min(start + chunk, len(ids) - 1)
        yield ids[max(0, start + chunk - window) : stop + 1], stop - start


@torch.no_grad()
def recomputed_losses(model: nn.Module, ids: Tensor, window: int) -> Tensor:
    """The loss of every token but the first, with the window recomputed for each chunk."""
    return torch.cat([tail_losses(model, *chunk) for chunk in recomputed_chunks(ids, window)])


@torch.no_grad()
def piecewise_losses(model: nn.Module, ids: Tensor, window: int) -> Tensor:
    """Losses from forward passes over separate pieces of the window's size."""
    pieces = (ids[start : start + window + 1] for start in range(0, len(ids) - 1, window))
    return torch.cat([tail_losses(model, piece, len(piece) - 1) for piece in pieces])


@torch.no_grad()
@without_cudnn_attention()
def stock_pass(model: nn.Module, ids: Tensor, window: int) -> None:
    """The unit of time: a forward pass, to the logits, over pieces of the window's size."""
    for piece in ids.split(window):
        model(input_ids=piece[None], use_cache=False)
