"""The language-modelling loss and its gradient, a block of tokens at a time."""

import torch
from torch import Tensor

_BLOCK_LOGITS = 2**24  # the most logits held at once


@torch.no_grad()
def token_losses(hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
    """-log p(target) for final states (tokens, hidden) under the head (vocabulary, hidden)."""
    return torch.cat([_softmax(h, head, t)[0] for h, t in _blocks(hidden, head, targets)])


@torch.no_grad()
def losses_and_gradient(hidden: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The same losses, and the gradient of their sum: (p - one_hot(target)) @ head."""
    losses, gradients = [], []
    for block, wanted in _blocks(hidden, head, targets):
        loss, p = _softmax(block, head, wanted)
        p[torch.arange(len(p), device=p.device), wanted] -= 1  # while it is still float32
        losses.append(loss)
        gradients.append(p.to(head.dtype) @ head)
    return torch.cat(losses), torch.cat(gradients)


def _blocks(hidden: Tensor, head: Tensor, targets: Tensor) -> "zip[tuple[Tensor, Tensor]]":
    count = -(-len(hidden) * len(head) // _BLOCK_LOGITS)
    return zip(hidden.chunk(count), targets.chunk(count), strict=True)


def _softmax(hidden: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Losses and probabilities in float32, in place over the one matrix of logits."""
    logits = (hidden @ head.T).float()
    logits -= logits.amax(1, keepdim=True)
    of_target = logits.gather(1, targets[:, None])
    total = logits.exp_().sum(1, keepdim=True)
    return (total.log() - of_target)[:, 0], logits.div_(total)
