"""Starts a memory as a clone of the backbone's most active slots."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from locas.backbone.frozen import Backbone
from locas.backbone.window import Window
from locas.memory.glu import Memory

# With values of length 1, a layer's memory adds about this share of the residual stream.
_LOUDNESS = 0.05


@torch.no_grad()
def clone_slots(memory: Memory, backbone: Backbone, ids: Tensor, window: Window) -> None:
    """Fill an empty memory from the activity of `ids`. Its values are zero, so it is silent."""
    recipe = memory.recipe
    width = min(recipe.width, backbone.ffn_width)
    layers = range(backbone.depth)[-max(1, round(recipe.depth * backbone.depth)) :]
    seen = backbone.probe(ids, window)

    def firing(a: Tensor, gates: Tensor, keys: Tensor) -> Tensor:
        return memory.act(a @ gates.T) * (a @ keys.T)

    gates, keys, scales = [], [], []
    for layer in layers:
        slots, (a, stream) = backbone.slots(layer), seen[layer]
        best = firing(a, slots.gates, slots.keys).float().abs().mean(0).topk(width).indices
        gates.append(normalize(slots.gates[best].float()))
        keys.append(normalize(slots.keys[best].float()))
        if recipe.scale == "paper":
            scales.append(slots.values.float().norm(dim=1).mean() / width)
        else:
            # The first token, an attention sink, is far larger than the rest: hence the median.
            size = stream.float().norm(dim=1).cpu().median()
            activity = firing(a.float(), gates[-1], keys[-1]).norm(dim=1).mean()
            scales.append(_LOUDNESS * size / activity.clamp_min(1e-12))

    memory.gates, memory.keys = torch.stack(gates), torch.stack(keys)
    memory.values, memory.scales = torch.zeros_like(memory.keys), torch.stack(scales)
    memory.layers = tuple(layers)
