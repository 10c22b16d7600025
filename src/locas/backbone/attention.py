"""Attention over a `Window`, which transformers calls in place of its own during our passes."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from locas.backbone.window import Window

NAME = "locas_window"


@dataclass
class Pass:
    """What the layers of one forward pass share."""

    window: Window
    differentiable: bool  # whether gradients flow back through attention
    masks: dict[int | None, Tensor] = field(default_factory=dict)  # by sliding span


def register() -> None:
    """Offer it under a name of its own, which changes no model until that name is chosen."""
    AttentionInterface.register(NAME, _attend)


def _attend(
    module: nn.Module,
    query: Tensor,  # (1, heads, chunk, head size)
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    locas_pass: Pass,
    scaling: float,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    layer: Any = module.layer_idx
    if not locas_pass.differentiable:
        query, key, value = query.detach(), key.detach(), value.detach()
    key, value = locas_pass.window.extend(layer, key, value)
    _, heads, chunk, size = query.shape
    _, key_heads, tokens, _ = key.shape
    group = heads // key_heads
    if sliding_window not in locas_pass.masks:
        locas_pass.masks[sliding_window] = _mask(query, tokens, sliding_window).repeat(group, 1)
    # Heads that share a key head go in as one long run of queries, so keys aren't copied.
    output = scaled_dot_product_attention(
        query.reshape(1, key_heads, group * chunk, size),
        key,
        value,
        attn_mask=locas_pass.masks[sliding_window],
        scale=scaling,
    )
    return output.reshape(1, heads, chunk, size).transpose(1, 2), None


def _mask(query: Tensor, tokens: int, span: int | None) -> Tensor:
    """Additive, (chunk, tokens), for a chunk at the end of `tokens`."""
    positions = torch.arange(tokens, device=query.device)
    distance = positions[-query.shape[2] :, None] - positions
    hidden = (distance < 0) | (distance >= (span or tokens))
    return query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
