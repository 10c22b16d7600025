import pytest
import torch
from torch.nn.functional import cross_entropy

from locas.backbone import loss


@pytest.mark.parametrize("block", [2**24, 700])
def test_losses_and_gradient_are_autograds_in_blocks_of_any_size(block, monkeypatch):
    monkeypatch.setattr(loss, "_BLOCK_LOGITS", block)
    hidden, head = torch.randn(37, 8, requires_grad=True), 5 * torch.randn(100, 8)
    targets = torch.randint(100, (37,))
    expected = cross_entropy(hidden @ head.T, targets, reduction="none")
    expected.sum().backward()

    losses, gradient = loss.losses_and_gradient(hidden, head, targets)

    torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(loss.token_losses(hidden, head, targets), expected)
    torch.testing.assert_close(gradient, hidden.grad, atol=1e-4, rtol=1e-4)
