import pytest
import torch
from torch.distributions import Categorical, kl_divergence
from torch.nn.functional import cross_entropy

from locas.backbone.head import Head


@pytest.mark.parametrize("block", [2**24, 700])
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.5, 4.0)])
def test_losses_and_gradient_are_autograds_in_blocks_of_any_size(block, scale, cap, monkeypatch):
    monkeypatch.setattr("locas.backbone.head.BLOCK_LOGITS", block)
    hidden, targets = torch.randn(37, 8, requires_grad=True), torch.randint(100, (37,))
    head = Head(5 * torch.randn(100, 8), torch.randn(100), scale, cap)
    logits = scale * (hidden @ head.weight.T + head.bias)
    logits = cap * torch.tanh(logits / cap) if cap else logits
    expected = cross_entropy(logits, targets, reduction="none")
    expected.sum().backward()

    losses, gradient = head.losses_and_gradient(hidden, targets)

    torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(head.losses(hidden, targets), expected)
    torch.testing.assert_close(gradient, hidden.grad, atol=1e-4, rtol=1e-4)


def test_divergences_are_from_the_reference():
    head, (hidden, reference) = Head(torch.randn(50, 8)), torch.randn(2, 9, 8)
    bare, changed = (Categorical(logits=h @ head.weight.T) for h in (reference, hidden))
    torch.testing.assert_close(head.divergences(hidden, reference), kl_divergence(bare, changed))
