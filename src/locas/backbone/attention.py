"""The attention function that Locas registers with transformers: attention over a `KVCache`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from locas.backbone.blocks import Blocks, can_attend
from locas.backbone.cpu_matmul import product, route
from locas.backbone.kv_cache import KVCache

NAME = "locas_window"
_ONEDNN_MIN_TOKENS = 32  # on shorter chunks, oneDNN's setup costs more than it saves
_FUSED_MIN_KEYS = 256  # in a block. With fewer, plain matmuls are as fast.

AttentionGrad = Literal["all", "own", "none"]
"""How gradients flow back through attention: to all the chunk's tokens, only to each token's own
query, key and value, or not at all."""


@dataclass
class AttentionContext:
    """One sequence's attention inputs, shared by all layers of a forward pass."""

    cache: KVCache
    positions: Tensor  # of the cached tokens, then the chunk's: (tokens,)
    owners: Tensor | None = None  # each token's branch in a shared-prefix batch
    attention_grad: AttentionGrad = "all"
    blocks: Blocks | None = None
    branches: Mapping[int, int] | None = None  # the chunk's branches, and the tokens of each
    masks: dict[int | None, Tensor] = field(default_factory=dict)  # by sliding-window size

    def mask(self, query: Tensor, group: int, span: int | None) -> Tensor:
        """The additive causal mask: (group * chunk, tokens), or one such for each block."""
        if span not in self.masks:
            keys = torch.arange(len(self.positions), device=self.positions.device)
            queries = keys[-query.shape[2] :, None]
            if blocks := self.blocks:
                queries, keys = queries[blocks.rows][:, None], blocks.columns[:, None, None]
            distance = self.positions[queries] - self.positions[keys]
            masked = distance < 0 if span is None else (distance < 0) | (distance >= span)
            if self.owners is not None:
                masked |= ~can_attend(self.owners[queries], self.owners[keys])
            mask = torch.zeros_like(masked, dtype=query.dtype).masked_fill_(masked, -torch.inf)
            self.masks[span] = torch.cat([mask] * group, dim=-2)
        return self.masks[span].to(query.device)


# A context variable, since some models don't pass their keyword arguments on to attention.
_current: ContextVar[Sequence[tuple[AttentionContext, int]]] = ContextVar("locas_pass")


@contextmanager
def use_contexts(contexts: Sequence[tuple[AttentionContext, int]]) -> Iterator[None]:
    """Set the context and chunk length of each sequence that is packed into the next pass."""
    token = _current.set(contexts)
    try:
        yield
    finally:
        _current.reset(token)


def register() -> None:
    """Register the function under `NAME`. A model uses it only while its config names it."""
    AttentionInterface.register(NAME, _attend)


def _attend(
    module: nn.Module,
    query: Tensor,  # (1, heads, chunk, head size)
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # gpt-oss's learned sinks: (heads,)
    **unused: Any,
) -> tuple[Tensor, None]:
    layer: Any = module.layer_idx
    contexts, lengths = zip(*_current.get(), strict=True)
    queries, keys, values = (x.split(lengths, dim=2) for x in (query, key, value))
    outputs = [
        _cached_attention(layer, *chunk, scaling, sliding_window, softcap, s_aux)
        for chunk in zip(contexts, queries, keys, values, strict=True)
    ]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1), None


def _cached_attention(
    layer: int,
    context: AttentionContext,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scaling: float,
    span: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    own = (key, value) if context.attention_grad == "own" and key.requires_grad else None
    if context.attention_grad != "all":
        key, value = key.detach(), value.detach()
    if context.attention_grad == "none":
        query = query.detach()
    key, value = context.cache.extend(layer, key, value)
    _, heads, chunk, size = query.shape
    group = heads // key.shape[1]
    needs_grad = query.requires_grad or key.requires_grad or value.requires_grad
    plain = softcap is None and sinks is None
    unmasked = plain and context.owners is None and (span is None or key.shape[2] <= span)
    if unmasked and chunk == 1 and not needs_grad:
        rows = query.reshape(1, -1, group, size)
        return scaled_dot_product_attention(rows, key, value, scale=scaling).reshape(
            1, 1, heads, -1
        )
    if unmasked and chunk == key.shape[2] and not needs_grad and route(query) != "onednn":
        # With no mask tensor, the fused kernels skip the half that is masked.
        key, value = (each.repeat_interleave(group, dim=1) for each in (key, value))
        output = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling)
        return output.transpose(1, 2)
    mask = context.mask(query, group, span)
    if context.blocks:
        return _block_attention(query, key, value, mask, scaling, softcap, sinks, context.blocks)
    # Grouped-query attention: heads that share a KV head are stacked as rows, to copy no keys.
    query = query.reshape(1, -1, group * chunk, size)
    if route(query) == "onednn" and chunk >= _ONEDNN_MIN_TOKENS and not needs_grad and plain:
        output = _per_head_attention(query, key, value, mask, scaling)
    elif own is None and plain:
        output = scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scaling)
    else:
        output = _eager_attention(query * scaling, key, value, mask, softcap, sinks, own)
    return output.reshape(1, heads, chunk, -1).transpose(1, 2)


def _per_head_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """Attention through oneDNN matmuls, for CPUs on which SDPA is slow. Scores are float32."""
    mask, outputs = mask.float(), []
    for q, k, v in zip(query[0].float() * scale, key[0].float(), value[0], strict=True):
        scores = product(q, k).add_(mask)
        outputs.append(product(torch.softmax(scores, -1, out=scores).to(v.dtype), v.T))
    return torch.stack(outputs)


def _block_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scaling: float,
    softcap: float | None,
    sinks: Tensor | None,
    blocks: Blocks,
) -> Tensor:
    """Block-sparse attention, in float32, in which small matmuls are faster."""
    (count, longest), heads = blocks.rows.shape, query.shape[1]
    queries = _gather_tokens(query, blocks.rows).view(count, key.shape[1], -1, query.shape[3])
    keys, values = _gather_tokens(key, blocks.columns), _gather_tokens(value, blocks.columns)
    plain = softcap is None and sinks is None and not torch.is_grad_enabled()
    if plain and keys.shape[2] >= _FUSED_MIN_KEYS:
        output = scaled_dot_product_attention(queries, keys, values, mask.float(), scale=scaling)
    else:
        output = _eager_attention(queries * scaling, keys, values, mask, softcap, sinks, None)
    output = output.reshape(count, heads, longest, -1).transpose(1, 2).flatten(0, 1)
    return output.index_select(0, blocks.token_rows.to(output.device))[None].to(query.dtype)


def _gather_tokens(x: Tensor, at: Tensor) -> Tensor:
    """Select tokens of (1, heads, tokens, head size) as (blocks, heads, tokens, head size)."""
    _, heads, tokens, size = x.shape
    rows = at.to(x.device)[:, None] + tokens * torch.arange(heads, device=x.device)[:, None]
    return x.reshape(-1, size).index_select(0, rows.flatten()).view(*rows.shape, size).float()


def _eager_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    softcap: float | None,
    sinks: Tensor | None,
    own: tuple[Tensor, Tensor] | None,
) -> Tensor:
    """Attention with what SDPA lacks: soft-capped scores, learned sinks, and the `own` gradient.

    A learned sink is one more score for each head, which takes a share of the softmax and has no
    value.

    In the `own` mode `key` and `value` are detached, and `own` holds the chunk's attached ones.
    Adding x - x.detach() where a token attends to itself changes no value, but gives x a gradient.
    """
    scores = query @ key.mT
    if own is not None:
        chunk = own[0].shape[2]
        own_key, own_value = ((x - x.detach())[:, :, None] for x in own)
        rows = torch.arange(query.shape[2], device=query.device)
        diagonal = (rows % chunk + key.shape[2] - chunk)[:, None].expand(*query.shape[:3], 1)
        zero_with_grad = (query.detach().unflatten(2, (-1, chunk)) * own_key).sum(-1, keepdim=True)
        scores.scatter_add_(-1, diagonal, zero_with_grad.flatten(2, 3))
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores.add_(mask)
    if sinks is not None:
        rows_of = sinks.view(key.shape[1], -1)  # the heads that are stacked as rows of each KV head
        rows_of = rows_of.repeat_interleave(query.shape[2] // rows_of.shape[1], dim=1)
        scores = torch.cat([scores, rows_of.to(scores).expand(scores.shape[:3])[..., None]], dim=-1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., : key.shape[2]].to(value.dtype)
    output = weights @ value
    if own is not None:
        self_weight = weights.detach().gather(-1, diagonal).unflatten(2, (-1, chunk))
        output = output + (self_weight * own_value).flatten(2, 3)
    return output
