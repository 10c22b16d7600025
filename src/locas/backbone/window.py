"""The keys and values that a stream carries from chunk to chunk."""

import copy

import torch
from torch import Tensor

SINKS = 4


class Window:
    """At most `size` tokens: the stream's first few, as attention sinks, then its latest.

    They always sit at positions 0, 1, 2, ..., so a stream of any length stays inside the
    positions that the backbone was trained on. Tensors are replaced and never written to.
    """

    def __init__(self, size: int, frequencies: Tensor) -> None:
        self.size = size
        self.keys: dict[int, Tensor] = {}  # by layer: (1, key heads, tokens, head size)
        self.values: dict[int, Tensor] = {}
        self._frequencies = frequencies.cpu().double()  # RoPE's, (head size / 2,)

    def __len__(self) -> int:
        return self.keys[0].shape[2] if self.keys else 0

    def fork(self) -> "Window":
        """A copy that goes its own way, sharing the tensors so far."""
        fork = copy.copy(self)
        fork.keys, fork.values = dict(self.keys), dict(self.values)
        return fork

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append a chunk, and return all that it attends to. Only the chunk has a gradient."""
        if layer in self.keys:
            keys = torch.cat([self.keys[layer].to(keys), keys], dim=2)
            values = torch.cat([self.values[layer].to(values), values], dim=2)
        self.keys[layer], self.values[layer] = keys.detach(), values.detach()
        return keys, values

    def make_room(self, tokens: int) -> None:
        """Drop the oldest tokens after the sinks until `tokens` more fit."""
        drop = len(self) + tokens - self.size
        if drop <= 0:
            return
        # Rotations add up, so turning a key back by `drop` moves it that many positions down.
        angles = -drop * self._frequencies
        device = self.keys[0].device
        cos, sin = angles.cos().float().to(device), angles.sin().float().to(device)
        for layer, keys in self.keys.items():
            x, y = keys[:, :, SINKS + drop :].chunk(2, dim=-1)
            moved = torch.cat([x * cos - y * sin, y * cos + x * sin], dim=-1).to(keys.dtype)
            values = self.values[layer]
            self.keys[layer] = torch.cat([keys[:, :, :SINKS], moved], dim=2)
            self.values[layer] = torch.cat(
                [values[:, :, :SINKS], values[:, :, SINKS + drop :]], dim=2
            )

    def state(self) -> dict[str, Tensor]:
        return {
            f"{kind}.{layer}": tensor
            for kind, tensors in (("keys", self.keys), ("values", self.values))
            for layer, tensor in tensors.items()
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        for layer in range(len(state) // 2):
            self.keys[layer] = state[f"keys.{layer}"]
            self.values[layer] = state[f"values.{layer}"]
