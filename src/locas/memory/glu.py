"""Locas-GLU: a small gated FFN for each of some layers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from locas.durable import write_whole
from locas.errors import LocasError
from locas.memory import file
from locas.recipe import Recipe

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "swish": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
}


class Trace(NamedTuple):
    """One layer's output, with the steps to it that learning needs."""

    inputs: Tensor
    gates: Tensor
    keys: Tensor
    firing: Tensor
    output: Tensor


@dataclass(eq=False, repr=False)
class Memory:
    """What was learned. Until the first text is read, it has no layers and no slots."""

    model: str  # the backbone's hub name or folder
    fingerprint: str
    activation: str
    recipe: Recipe
    layers: tuple[int, ...]  # the backbone's layers that it sits beside
    gates: Tensor  # G: (layers, width, hidden), float32
    keys: Tensor  # K
    values: Tensor  # V
    scales: Tensor  # tau: (layers,)
    tokens: int = 0  # learned so far

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise LocasError(
                f"{self.model} gates its FFN with {self.activation}, which is not supported."
            )

    def __repr__(self) -> str:
        return (
            f"Memory(model={self.model!r}, layers={len(self.layers)}, width={self.width}, "
            f"tokens={self.tokens})"
        )

    @classmethod
    def empty(cls, model: str, fingerprint: str, activation: str, recipe: Recipe) -> "Memory":
        gates, keys, values = (torch.zeros(0, 0, 0) for _ in range(3))
        return cls(model, fingerprint, activation, recipe, (), gates, keys, values, torch.zeros(0))

    @property
    def width(self) -> int:
        return self.keys.shape[1]

    @property
    def parameters(self) -> int:
        return 3 * self.keys.numel()

    def act(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](x)

    def __call__(self, layer: int, a: Tensor) -> Tensor | None:
        """What it adds to a layer's FFN output, if it sits beside that layer."""
        # The backbone's owner may have moved it to another device.
        return self.to(a.device).trace(layer, a).output if layer in self.layers else None

    def trace(self, layer: int, a: Tensor) -> Trace:
        """tau * V^T (act(G a) * (K a)), for FFN inputs of shape (..., hidden)."""
        i, a = self.layers.index(layer), a.float()
        gates, keys = a @ self.gates[i].T, a @ self.keys[i].T  # (..., width)
        firing = self.scales[i] * self.act(gates) * keys
        return Trace(a, gates, keys, firing, firing @ self.values[i])

    def to(self, device: torch.device) -> "Memory":
        if self.keys.device != device:
            for name in file.TENSORS:
                setattr(self, name, getattr(self, name).to(device))
        return self

    def become(self, other: "Memory") -> None:
        """Take all of `other`'s contents at once. Whoever holds this memory sees them."""
        vars(self).update(vars(other))

    def save(self, path: str | PathLike[str]) -> None:
        """Write one safetensors file, whole or not at all. It holds no source text."""
        write_whole(Path(path), self.to_bytes())

    def to_bytes(self) -> bytes:
        header = file.Header(
            self.model, self.fingerprint, self.activation, self.recipe, self.layers, self.tokens
        )
        return file.encode(header, {name: getattr(self, name) for name in file.TENSORS})

    @classmethod
    def from_bytes(cls, content: bytes, name: str) -> "Memory":
        """`name` is what errors call the file."""
        header, tensors = file.decode(content, name)
        return cls(**{**vars(header), **tensors})

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Memory":
        """Read a memory file, with no model at hand."""
        return cls.from_bytes(file.read(Path(path)), str(path))
