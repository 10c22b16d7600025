"""A sliding-window KV cache with attention sinks, and the RoPE shift that eviction needs."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from locas.backbone.architectures import Architecture
from locas.backbone.blocks import PREFIX

SINKS = 4  # the first tokens of a stream, which are never evicted

RecurrentState = dict[str, Tensor]
"""A recurrent layer's latest convolution inputs, and its recurrent state if it has one."""

Frequencies = list[Tensor | None]
"""RoPE's inverse frequencies for each layer, or None for a layer without RoPE."""


class KVCache:
    """Keys and values of at most `size` tokens: the first `SINKS`, then the most recent.

    Cached tokens always have positions 0, 1, 2, ..., as in StreamingLLM, so a stream of any length
    stays within the trained positions. Tensors are replaced, never changed in place, unless they
    are `borrowed` from a `KVPool`; they are then copied before any other use.

    A hybrid's recurrent layers have a state in place of keys and values, which is never evicted.
    """

    def __init__(self, size: int, frequencies: Frequencies | None) -> None:
        self.size = size
        self.keys: dict[int, Tensor] = {}  # by layer: (1, key heads, tokens, head size)
        self.values: dict[int, Tensor] = {}
        self.recurrent: dict[int, Mapping[int, RecurrentState]] = {}  # by layer, then by branch
        self.borrowed = False
        self._frequencies = frequencies
        self._ids: Tensor | None = None  # kept only for models with learned positions

    def __len__(self) -> int:
        return next((keys.shape[2] for keys in self.keys.values()), 0)

    @property
    def bytes(self) -> int:
        states = [t for own in self.recurrent.values() for s in own.values() for t in s.values()]
        return sum(each.nbytes for each in (*self.keys.values(), *self.values.values(), *states))

    def fork(self) -> "KVCache":
        """An independent copy. The two share the tensors cached so far, so forking is cheap."""
        fork = copy.copy(self)
        fork.keys, fork.values = dict(self.keys), dict(self.values)
        fork.recurrent = dict(self.recurrent)
        fork.own()
        return fork

    def prefix(self, tokens: int) -> "KVCache":
        """A fork with only the first `tokens`."""
        (cut := copy.copy(self)).truncate(tokens)
        return cut.fork()

    def truncate(self, tokens: int) -> None:
        """Keep only the first `tokens`. That doesn't take back a recurrent state."""
        self.keys, self.values = (
            {layer: each[:, :, :tokens] for layer, each in tensors.items()}
            for tensors in (self.keys, self.values)
        )
        self._ids = None if self._ids is None else self._ids[:tokens]

    def borrow(self, views: Tensor) -> None:
        """Use part of a pool's buffer: (keys and values, layers, 1, heads, tokens, head size)."""
        self.keys, self.values = (dict(enumerate(each.unbind())) for each in views)
        self.borrowed = True

    def own(self) -> None:
        """Copy any borrowed tensors, so that the pool may overwrite them."""
        if self.borrowed:
            self.keys, self.values = (
                {layer: each.clone() for layer, each in tensors.items()}
                for tensors in (self.keys, self.values)
            )
            self.borrowed = False

    def record_ids(self, ids: Tensor) -> None:
        """Remember the ids of the next chunk, if eviction will have to encode them again."""
        if self._frequencies is None:
            self._ids = ids if self._ids is None else torch.cat([self._ids.to(ids), ids])

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append a chunk's keys and values, and return the layer's. Cached ones are detached."""
        self.own()
        keys, values = keys.contiguous(), values.contiguous()  # as fused attention needs them
        if layer in self.keys:
            keys = torch.cat([self.keys[layer].to(keys), keys], dim=2)
            values = torch.cat([self.values[layer].to(values), values], dim=2)
        self.keys[layer], self.values[layer] = keys.detach(), values.detach()
        return keys, values

    def evict(self, tokens: int) -> Tensor | None:
        """Drop the oldest tokens after the sinks until `tokens` more fit.

        With RoPE, the remaining keys are rotated back by the number dropped. Keys with learned
        positions can't be shifted: the cache then empties, and returns the ids of the sinks and at
        most half a window of recent tokens, for the caller to encode again.
        """
        drop = len(self) + tokens - self.size
        if drop <= 0:
            return None
        self.borrowed = False  # every tensor is replaced
        if self._frequencies is None:
            ids, self._ids, self.keys, self.values, self.recurrent = self._ids, None, {}, {}, {}
            assert ids is not None
            return torch.cat([ids[:SINKS], ids[SINKS + max(drop, len(ids) - self.size // 2) :]])
        for layer, keys in self.keys.items():
            self.keys[layer] = shift_keys(keys[:, :, drop:], self._frequencies[layer], -drop)
            self.keys[layer][:, :, :SINKS] = keys[:, :, :SINKS]
            values = self.values[layer]
            self.values[layer] = torch.cat(
                [values[:, :, :SINKS], values[:, :, SINKS + drop :]], dim=2
            )
        return None

    def state(self) -> dict[str, Tensor]:
        state = {} if self._ids is None else {"ids": self._ids}
        for kind, tensors in (("keys", self.keys), ("values", self.values)):
            state |= {f"{kind}.{layer}": tensor for layer, tensor in tensors.items()}
        for layer, branches in self.recurrent.items():
            state |= {f"{kind}.{layer}": tensor for kind, tensor in branches[PREFIX].items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        self._ids = state.get("ids")
        kinds: dict[int, dict[str, Tensor]] = {}
        for name in state.keys() - {"ids"}:
            kind, layer = name.split(".")
            kinds.setdefault(int(layer), {})[kind] = state[name]
        for number, own in sorted(kinds.items()):
            if "keys" in own:
                self.keys[number], self.values[number] = own.pop("keys"), own.pop("values")
            if own:
                self.recurrent[number] = {PREFIX: own}


def rope_frequencies(model: PreTrainedModel, architecture: Architecture) -> Frequencies | None:
    """Each layer's RoPE frequencies, or None if the model has no RoPE that Locas can find."""
    if architecture.rotary is None:
        return None
    config, buffers = model.config.get_text_config(), dict(model.base_model.named_buffers())
    depth = config.num_hidden_layers
    with suppress(AttributeError):
        if attrgetter(architecture.rotary)(model.base_model) is None:  # NoPE, as in Granite 4
            return [None] * depth
    kinds = getattr(config, "layer_types", None) or [""] * depth
    rotates = getattr(config, "no_rope_layers", None) or [True] * depth  # 1 marks a layer with RoPE
    frequencies: Frequencies = []
    for layer in range(depth):
        # Dynamic RoPE changes `inv_freq` after a long pass, and changes it back for ours.
        names = (f"{kinds[layer]}_original_inv_freq", "original_inv_freq", "inv_freq")
        paths = [path for name in names if (path := f"{architecture.rotary}.{name}") in buffers]
        if not paths:
            return None
        frequencies.append(buffers[paths[0]].cpu().double() if rotates[layer] else None)
    return frequencies


def max_context_length(config: PreTrainedConfig) -> int:
    """The most tokens that the model can attend to."""
    rope = getattr(config, "rope_parameters", None) or {}
    limit: int = config.max_position_embeddings
    if rope.get("rope_type") == "longrope":  # past this, cached keys would need rescaling
        limit = rope.get("original_max_position_embeddings", limit)
    return limit


def shift_keys(keys: Tensor, frequencies: Tensor | None, steps: int) -> Tensor:
    """A copy of RoPE keys, moved by `steps` positions: R(p + steps) k = R(steps) R(p) k."""
    if frequencies is None:
        return keys.clone()
    with torch.autocast(keys.device.type, enabled=False):
        rotation = _rotation(frequencies, steps, keys.shape[-1], keys.device)
        return (keys.float() @ rotation).to(keys.dtype)


@lru_cache(maxsize=256)
def _rotation(frequencies: Tensor, steps: int, size: int, device: torch.device) -> Tensor:
    """R(steps) as a (head size, head size) matrix. Cached, since a copy to a GPU synchronises."""
    angles, half = steps * frequencies, len(frequencies)
    cos, sin = angles.cos().diag(), angles.sin().diag()
    rotation = torch.cat([torch.cat([cos, sin], dim=1), torch.cat([-sin, cos], dim=1)])
    matrix = torch.eye(size)
    matrix[: 2 * half, : 2 * half] = rotation
    return matrix.to(device)
