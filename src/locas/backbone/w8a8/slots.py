"""The memories of a batch's sequences, as the graph's inputs."""

from collections.abc import Hashable, Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from locas.backbone.w8a8 import SLOT_INPUTS


@runtime_checkable
class Slotted(Protocol):
    """An adapter that can be given as matrices, as a `Memory` can."""

    @property
    def is_swiglu(self) -> bool: ...

    @property
    def version(self) -> Hashable:
        """Equal only for adapters that add the same output."""

    def blocks(self, layer: int) -> Sequence[tuple[Tensor, Tensor, Tensor, float]]:
        """The gates, keys and values, each (slots, hidden), and the scale of groups of slots."""


def slot_inputs(
    adapters: Sequence[Slotted | None], layers: range, hidden: int
) -> dict[str, Tensor]:
    """Each distinct memory's slots occur once. A sequence's scales are 0 for the others' slots."""
    versions = [adapter and adapter.version for adapter in adapters]
    distinct = {v: adapter for v, adapter in zip(versions, adapters, strict=True) if adapter}
    users = {v: torch.tensor([[own == v] for own in versions]).float() for v in distinct}
    nothing = [(*torch.zeros(3, 1, hidden), torch.zeros(1, 1))]
    inputs = {}
    for layer in layers:
        blocks = [
            (gates, keys, values, (scale * users[version]).expand(-1, len(keys)))
            for version, adapter in distinct.items()
            for gates, keys, values, scale in adapter.blocks(layer)
        ]
        for name, parts in zip(SLOT_INPUTS, zip(*(blocks or nothing), strict=True), strict=True):
            joined = parts[0] if len(parts) == 1 else torch.cat(parts, int(name == "scales"))
            inputs[f"{name}.{layer}"] = joined.detach().float().contiguous()
    return inputs
