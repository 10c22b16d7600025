"""The memory: a small FFN in parallel with the backbone's FFN in some of its layers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from locas.atomic import write_whole
from locas.errors import LocasError
from locas.memory import file
from locas.memory.direct import DirectSlots
from locas.recipe import Kind, Recipe

_UNIQUE = count(-1, -1)
_TANH_GELU = partial(functional.gelu, approximate="tanh")
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "swish": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_new": _TANH_GELU,
    "gelu_fast": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "relu2": lambda x: functional.relu(x).square(),
}


class Trace(NamedTuple):
    """One layer's output, with the intermediate values that its gradients need."""

    inputs: Tensor  # a: (tokens, hidden)
    preactivations: tuple[Tensor, ...]  # G a and K a, or K a alone
    activations: Tensor  # including tau: (tokens, width)
    output: Tensor


@dataclass(frozen=True)
class Version:
    """Identifies the state of a memory's weights, without reading them."""

    trained: tuple[tuple[int, int], ...]  # each tensor's id, and how often it was changed in place
    scales: tuple[float, ...]
    direct: DirectSlots | None
    tensors: tuple[Tensor, ...] = field(compare=False)  # kept, so that their ids aren't reused


@dataclass(eq=False, repr=False)
class Memory:
    """FFN slots whose output is added to the backbone's. Empty until the first text is read.

    For an FFN input a, a layer adds tau * V^T (act(G a) * (K a)) if the kind is `glu`, and
    tau * V^T act(K a) if it is `mlp`. A slot is one row of G, K and V.

    Attributes:
        model: The backbone's hub name or folder.
        fingerprint: A sample of the backbone's weights, by which it is recognised.
        activation: The name of `act`.
        recipe: The hyperparameters that the memory was started with.
        layers: The indices of the backbone's layers that have slots.
        gates: G, float32 of shape (layers, width, hidden). None for an `mlp` memory.
        keys: K, of the same shape.
        values: V, of the same shape.
        scales: tau, of shape (layers,).
        tokens: The number of tokens read.
        studied: The number of slots, at the end, that study trains. Reading trains the rest.
        direct: The slots that direct study wrote, which lie beside all those and are not counted
            in `layers`, `width` or `parameters`. None if there are none.
    """

    model: str
    fingerprint: str
    activation: str
    recipe: Recipe
    layers: tuple[int, ...]
    gates: Tensor | None
    keys: Tensor
    values: Tensor
    scales: Tensor
    tokens: int = 0
    studied: int = 0
    direct: DirectSlots | None = None

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise LocasError(
                f"The FFN of {self.model} uses {self.activation}, which is not supported."
            )

    def __repr__(self) -> str:
        return (
            f"Memory(model={self.model!r}, kind={self.kind!r}, layers={len(self.layers)}, "
            f"width={self.width}, tokens={self.tokens})"
        )

    @classmethod
    def empty(
        cls, model: str, fingerprint: str, activation: str, recipe: Recipe, kind: Kind
    ) -> "Memory":
        keys, values = torch.zeros(0, 0, 0), torch.zeros(0, 0, 0)
        gates = torch.zeros(0, 0, 0) if kind == "glu" else None
        return cls(model, fingerprint, activation, recipe, (), gates, keys, values, torch.zeros(0))

    @property
    def kind(self) -> Kind:
        """`glu` if the slots are gated, and otherwise `mlp`."""
        return "mlp" if self.gates is None else "glu"

    @property
    def width(self) -> int:
        """The number of trained slots in each layer."""
        return self.keys.shape[1]

    @property
    def parameters(self) -> int:
        """The number of weights in the trained slots."""
        return (2 if self.gates is None else 3) * self.keys.numel()

    @property
    def statements(self) -> int:
        """The number of statements that have direct slots."""
        return len(self.direct.statements) if self.direct else 0

    @property
    def version(self) -> Version:
        tensors = tuple(t for t in (self.gates, self.keys, self.values) if t is not None)
        # Writes to inference tensors aren't counted, nor are an optimiser's through `.data`.
        counted = not any(t.requires_grad or t.is_inference() for t in tensors)
        trained = tuple((id(t), t._version if counted else next(_UNIQUE)) for t in tensors)
        return Version(trained, tuple(self.scales.tolist()), self.direct, tensors)

    @property
    def is_swiglu(self) -> bool:
        return self.gates is not None and self.activation in ("silu", "swish")

    def blocks(self, layer: int) -> list[tuple[Tensor, Tensor, Tensor, float]]:
        """G, K, V and tau of a gated memory's trained slots in a layer, and of its direct ones."""
        blocks = []
        if layer in self.layers and self.gates is not None:
            i = self.layers.index(layer)
            blocks.append((self.gates[i], self.keys[i], self.values[i], float(self.scales[i])))
        if self.direct and layer in self.direct.layers:
            blocks.append((*self.direct.rows(layer), 1.0))
        return blocks

    def without_sources(self) -> "Memory":
        """A shallow copy for a storage that lacks its sources, so that no statement is retired."""
        return replace(self, direct=self.direct and self.direct.without_sources())

    def stacked(self) -> Tensor:
        """A copy of G, K and V, or of K and V: (3 or 2, layers, width, hidden)."""
        parts = (self.gates, self.keys, self.values)
        return torch.stack([t.detach() for t in parts if t is not None])

    def trainable(self) -> list[Tensor]:
        """G, K and V, or K and V, as leaf tensors that require gradients, for a torch optimiser.

        They stay the memory's own through `read`, unless the memory's width changes.

        Raises:
            LocasError: If the memory has no slots yet.
        """
        if not self.width:
            raise LocasError("The memory has no slots to train yet. Read a text first.")
        names = [name for name in self._tensors() if name != "scales"]
        for name in names:
            if not (tensor := getattr(self, name)).requires_grad:  # copies may share its storage
                setattr(self, name, tensor.clone().requires_grad_())
        return [getattr(self, name) for name in names]

    @property
    def requires_grad(self) -> bool:
        """Whether a caller is training any of the tensors."""
        return any(tensor.requires_grad for tensor in self._tensors().values())

    def cloned(self) -> "Memory":
        """A copy whose trained slots share neither storage nor gradients with this one's."""
        copies: dict[str, Any] = {n: t.detach().clone() for n, t in self._tensors().items()}
        return replace(self, **copies)

    @contextmanager
    def keeping_leaves(self) -> Iterator[None]:
        """Run the block on detached copies of the tensors that require gradients, and then copy
        its results into the originals, which a caller's optimiser refers to."""
        leaves = {name: t for name, t in self._tensors().items() if t.requires_grad}
        if leaves:
            self.assign(self.cloned())
        try:
            yield
        finally:
            for name, leaf in leaves.items():
                if (result := getattr(self, name)).shape == leaf.shape:
                    leaf.detach().copy_(result)
                    setattr(self, name, leaf)

    def unstack(self, weights: Tensor) -> None:
        """Set the slots to views of `weights`, which has the shape that `stacked` gives."""
        *gates, self.keys, self.values = weights
        self.gates = gates[0] if gates else None

    def slice_slots(self, start: int, stop: int) -> "Memory":
        """A memory of slots `start` to `stop`, as views of this one's tensors."""
        gates = None if self.gates is None else self.gates[:, start:stop]
        keys, values = self.keys[:, start:stop], self.values[:, start:stop]
        studied = max(0, stop - max(start, self.width - self.studied))
        return replace(self, gates=gates, keys=keys, values=values, studied=studied, direct=None)

    part = slice_slots  # the released name

    def act(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](x)

    def __call__(self, layer: int, a: Tensor) -> Tensor | None:
        """The addition to a layer's FFN output, or None if the layer has no slots."""
        self.to(a.device)  # the user may have moved the model to another device
        output = self.trace(layer, a).output if layer in self.layers else None
        if self.direct is None or (direct := self.direct.output(layer, a, self.act)) is None:
            return output
        return direct if output is None else output + direct

    def trace(self, layer: int, a: Tensor) -> Trace:
        """tau * V^T (act(G a) * (K a)), or tau * V^T act(K a), for FFN inputs (..., hidden)."""
        i, a = self.layers.index(layer), a.to(self.keys.dtype)
        keys = a @ self.keys[i].T  # (..., width)
        if self.gates is None:
            activations = self.scales[i] * self.act(keys)
            return Trace(a, (keys,), activations, activations @ self.values[i])
        gates = a @ self.gates[i].T
        activations = self.scales[i] * self.act(gates) * keys
        return Trace(a, (gates, keys), activations, activations @ self.values[i])

    def to(self, device: torch.device) -> "Memory":
        if self.keys.device != device:
            vars(self).update({name: t.to(device) for name, t in self._tensors().items()})
        if self.direct and self.direct.circuit.primer.device != self.keys.device:
            self.direct = self.direct.to(device)
        return self

    def assign(self, other: "Memory") -> None:
        """Replace all fields with `other`'s, in place, so that existing references see them."""
        vars(self).update(vars(other))

    become = assign  # the released name

    def save(self, path: str | PathLike[str]) -> None:
        """Write the memory to `path` atomically, as one safetensors file.

        The file has no sources, but whoever has it can recover every statement that it recites.

        Raises:
            LocasError: If a weight is not finite, or the file can't be written.
        """
        write_whole(Path(path), self.to_bytes(), private=True)

    def to_bytes(self) -> bytes:
        header = file.Header(
            self.model,
            self.fingerprint,
            self.activation,
            self.recipe,
            self.layers,
            self.tokens,
            self.studied,
        )
        return file.encode(header, self._tensors(), self.direct)

    def _tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in file.TENSORS[self.kind]}

    @classmethod
    def from_bytes(cls, content: bytes, name: str) -> "Memory":
        """Parse a memory file's content. `name` is the file's name in error messages."""
        header, tensors, direct = file.decode(content, name)
        fields: dict[str, Any] = {**vars(header), "gates": None, **tensors}
        return cls(**fields, direct=direct)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> "Memory":
        """Read the memory file at `path`. No model is needed.

        Raises:
            LocasError: If the file is unreadable, damaged, not a memory, or of a newer format.
        """
        return cls.from_bytes(file.read(Path(path)), str(path))
