from dataclasses import replace

import pytest
import torch

import locas


def relu_memory(width, hidden=24, layers=3):
    torch.manual_seed(0)
    keys, values = torch.randn(2, layers, width, hidden)
    numbers, scales = tuple(range(layers)), torch.rand(layers)
    return locas.Memory("m", "f", "relu", locas.Recipe(), numbers, None, keys + 0.3, values, scales)


@pytest.mark.parametrize("width", [16, 60])  # fewer slots than dimensions, and more
def test_it_is_exact_at_its_probes_and_their_positive_multiples(width):
    memory = relu_memory(width)
    small = locas.nl_svd(memory, 8)
    assert (small.width, memory.width) == (8, width)
    for layer, probes in enumerate(small.keys):
        torch.testing.assert_close(probes @ probes.T, torch.eye(8))
        for inputs in (probes, 7.5 * probes):
            torch.testing.assert_close(
                small(layer, inputs), memory(layer, inputs), atol=1e-4, rtol=1e-4
            )
        assert not torch.allclose(small(layer, -probes), memory(layer, -probes), atol=1e-2)


@pytest.mark.parametrize("width", [16, 60])
def test_probes_are_the_weighted_keys_leading_directions_turned_toward_them(width):
    memory = relu_memory(width)
    probes = locas.nl_svd(memory, 5).keys
    for layer in range(3):
        keys, values = memory.keys[layer].double(), memory.values[layer].double()
        lengths = keys.norm(dim=1, keepdim=True)
        stack = keys / lengths * (lengths * values.norm(dim=1, keepdim=True))
        leading = torch.linalg.svd(stack).Vh[:5]
        leading *= (leading @ stack.sum(0)).sign()[:, None]
        torch.testing.assert_close(probes[layer], leading.float(), atol=1e-3, rtol=0)


def test_it_is_blind_to_rescaling_a_key_against_its_value():
    memory, factors = relu_memory(40), torch.randn(3, 40, 1).mul(2).exp()
    rescaled = replace(memory, keys=memory.keys * factors, values=memory.values / factors)
    ours, theirs = (locas.nl_svd(each, 8).stacked() for each in (memory, rescaled))
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)


def test_probes_with_no_weight_are_dropped():
    memory = relu_memory(16)
    memory.values[:, 3:] = 0
    memory.values[0] = 0
    small = locas.nl_svd(memory, 8)
    assert small.width == 3
    assert not small.stacked()[:, 0].any()
    assert small.stacked().isfinite().all()


@pytest.mark.parametrize(
    ("changes", "width", "message"),
    [
        ({"activation": "gelu"}, 4, "with ReLU"),
        ({"gates": torch.zeros(3, 40, 24)}, 4, "glu memory"),
        ({}, 25, "at most 24"),
        ({}, 0, "at least 1"),
    ],
)
def test_what_it_cannot_do_is_refused(changes, width, message):
    with pytest.raises(locas.LocasError, match=message):
        locas.nl_svd(replace(relu_memory(40), **changes), width)
