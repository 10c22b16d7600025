"""How a backbone knows a token's position, and how far that goes."""

from functools import lru_cache

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from locas.backbone.architectures import Architecture

Frequencies = list[Tensor | None]
"""RoPE's, for each layer. None for a layer that ignores position."""


def rope_frequencies(model: PreTrainedModel, architecture: Architecture) -> Frequencies | None:
    """None if the model has no RoPE that we know how to find."""
    if architecture.rotary is None:
        return None
    config, buffers = model.config.get_text_config(), dict(model.base_model.named_buffers())
    depth = config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or [""] * depth
    rotates = getattr(config, "no_rope_layers", None) or [True] * depth  # 1 means that it does
    frequencies: Frequencies = []
    for layer in range(depth):
        # Dynamic RoPE changes `inv_freq` after a long pass, and changes it back for ours.
        names = (f"{kinds[layer]}_original_inv_freq", "original_inv_freq", "inv_freq")
        paths = [path for name in names if (path := f"{architecture.rotary}.{name}") in buffers]
        if not paths:
            return None
        frequencies.append(buffers[paths[0]].cpu().double() if rotates[layer] else None)
    return frequencies


def largest_window(config: PreTrainedConfig) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    limit: int = config.max_position_embeddings
    if rope.get("rope_type") == "longrope":  # past this, it rescales the carried keys' angles
        limit = rope.get("original_max_position_embeddings", limit)
    return limit


def moved(keys: Tensor, frequencies: Tensor | None, steps: int) -> Tensor:
    """A copy. Rotations add up, so turning keys by `steps` moves them that many positions on."""
    if frequencies is None:
        return keys.clone()
    with torch.autocast(keys.device.type, enabled=False):
        turn = _turn(frequencies, steps, keys.shape[-1], keys.device)
        return (keys.float() @ turn).to(keys.dtype)


@lru_cache(maxsize=256)
def _turn(frequencies: Tensor, steps: int, size: int, device: torch.device) -> Tensor:
    """As a matrix, which is one pass over the keys. Kept, since a copy to a GPU waits for it."""
    angles, half = steps * frequencies, len(frequencies)
    cos, sin = angles.cos().diag(), angles.sin().diag()
    turn = torch.cat([torch.cat([cos, sin], dim=1), torch.cat([-sin, cos], dim=1)])
    whole = torch.eye(size)
    whole[: 2 * half, : 2 * half] = turn
    return whole.to(device)
