"""The reading step as one static graph, through `torch.compile` and, on CUDA, a CUDA graph.

Shapes are static once the KV cache is full. Earlier chunks, and a short last one, run eagerly.
"""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from locas.backbone.backbone import Backbone
from locas.errors import LocasError
from locas.learn.loop import Chunk
from locas.learn.step import Outcome, PendingUpdate, attention_grad_for, step
from locas.recipe import LOSSES, OPTIMISERS, Recipe

_Graph = Callable[..., Sequence[Tensor]]
_graphs: WeakKeyDictionary[Backbone, dict[Hashable, _Graph]] = WeakKeyDictionary()


def check_compilable(backbone: Backbone, recipe: Recipe, weighted: bool = False) -> None:
    rope = str(getattr(backbone.config, "rope_parameters", ""))
    for problem, found in (
        (f"{backbone.name} rescales its positions", "'dynamic'" in rope or "'longrope'" in rope),
        (f"{recipe.write} changes the memory's width as it reads", recipe.write != "backprop"),
        (f"{backbone.name} encodes its window again as it moves", backbone.frequencies is None),
        (f"{backbone.name} sends each token to other experts", backbone.mixture),
        (f"{backbone.name} is on several devices", backbone.sharded),
        (f"the optimiser {recipe.optimiser} is your own", recipe.optimiser not in OPTIMISERS),
        (f"the loss {recipe.loss} is your own", recipe.loss not in LOSSES),
        ("the tokens have weights", weighted),
    ):
        if found:
            raise LocasError(f"Reading can't be compiled: {problem}. Leave out --compile.")


def compiled_step(backbone: Backbone, updates: Sequence[PendingUpdate]) -> list[Outcome]:
    """`step` for a single update. Each combination of shapes is compiled once per backbone."""
    (update,) = updates
    memory, (ids, _, cache, _) = update.memory, update.chunk
    full = len(cache) == cache.size and len(ids) == min(memory.recipe.chunk, cache.size // 2)
    if not full or not update.optimiser.state or attention_grad_for(memory) == "own":
        return step(backbone, updates)
    inputs, graphs = _inputs(update), _graphs.setdefault(backbone, {})
    shape = memory.recipe, memory.layers, memory.width, memory.studied, cache.size
    key = *shape, memory.activation, backbone.device, backbone.dtype
    try:
        if key not in graphs:
            graphs[key] = _compile(backbone, update, inputs)
        with torch.no_grad():
            torch.compiler.cudagraph_mark_step_begin()
            # The next replay of a CUDA graph writes over this one's outputs.
            losses, finite, *after = (t.clone() if t.is_cuda else t for t in graphs[key](*inputs))
    except (RuntimeError, ImportError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        cause = str(error).strip().partition("\n")[0]
        raise LocasError(f"Reading can't be compiled: {cause} Leave out --compile.") from error
    _set_mutable_state(update, after)
    return [Outcome(losses, finite)]


def _compile(backbone: Backbone, example: PendingUpdate, inputs: Sequence[Tensor]) -> _Graph:
    """Tracing flattens the hooks, the backward pass and the optimiser into plain operators."""

    def pure(*tensors: Tensor) -> list[Tensor]:
        ids, targets, tokens_read, scales, weights, *states = tensors
        memory, chunk = (
            replace(example.memory, scales=scales),
            Chunk(ids, targets, example.chunk.cache.fork()),
        )
        update = PendingUpdate(
            memory, weights.clone(), copy.copy(example.optimiser), tokens_read, chunk
        )
        _set_mutable_state(update, [update.weights, *states])
        return [*step(backbone, [update])[0], *_mutable_state(update)]

    example.chunk.cache.fork().evict(len(example.chunk.ids))  # caches the RoPE shift for tracing
    mode = "reduce-overhead" if backbone.device.type == "cuda" else None
    w8a8, backbone.w8a8 = backbone.w8a8, None  # a trace would keep its results as constants
    try:
        traced = make_fx(pure)(*inputs)
    finally:
        backbone.w8a8 = w8a8
    graph: _Graph = torch.compile(traced, dynamic=False, fullgraph=True, mode=mode)
    return graph


def _inputs(update: PendingUpdate) -> list[Tensor]:
    """The graph's inputs: every tensor that differs from one step to the next."""
    ids, targets, *_ = update.chunk
    return [
        ids.clone(),
        targets.clone(),
        update.tokens_read,
        update.memory.scales,
        *_mutable_state(update),
    ]


def _mutable_state(update: PendingUpdate) -> list[Tensor]:
    states = update.optimiser.state, update.chunk.cache.state()
    named = (state[name] for state in states for name in sorted(state))
    return [tensor.to(update.weights.device).contiguous() for tensor in (update.weights, *named)]


def _set_mutable_state(update: PendingUpdate, state: Sequence[Tensor]) -> None:
    """The inverse of `_mutable_state`, which lists weights, optimiser state and KV cache."""
    tensors, cache = iter(state), update.chunk.cache
    update.memory.unstack(next(tensors))
    update.optimiser.state = {name: next(tensors) for name in sorted(update.optimiser.state)}
    cache.restore({name: next(tensors) for name in sorted(cache.state())})
