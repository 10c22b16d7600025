"""The losses of a chunk and the memory's gradients, from one forward and backward pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from locas.backbone.attention import AttentionGrad
from locas.backbone.backbone import Backbone, Stream
from locas.learn.loop import Chunk
from locas.learn.losses import user_loss_gradient
from locas.memory.slots import Memory, Trace


@dataclass(frozen=True)
class Gradients:
    """The per-token factors of the gradient of a chunk's summed loss L.

    Each has shape (layers, tokens, width or hidden), so that all layers are updated in one batch.
    """

    inputs: Tensor  # a
    activations: Tensor  # f, such that the memory's output is f V
    grad_preactivations: tuple[Tensor, ...]  # dL/d(G a) and dL/d(K a), or the latter alone
    grad_output: Tensor  # dL/d(the memory's output), which equals dL/d(the FFN's output)
    slots: Memory  # those being trained, whose weights are `slots.stacked()`

    def weight_gradients(self) -> Tensor:
        """dL/dG = dL/d(G a)^T a, dL/dK = dL/d(K a)^T a and dL/dV = f^T dL/d(output), stacked."""
        gates_and_keys = [grad.mT @ self.inputs for grad in self.grad_preactivations]
        return torch.stack([*gates_and_keys, self.activations.mT @ self.grad_output])


class Tracer:
    """An adapter that applies `memory` in `layers`, and records what its gradients need.

    The autograd graph starts at the lowest of `layers`, so the layers below need no backward
    pass. The slots of `frozen` add to the output too, but get no gradient.
    """

    def __init__(self, memory: Memory, layers: Sequence[int], frozen: Memory) -> None:
        self._memory, self._layers, self._frozen = memory, layers, frozen
        self._traces: list[Trace] = []

    def __call__(self, layer: int, a: Tensor) -> Tensor | None:
        other = self._frozen(layer, a) if self._frozen.width else None
        if layer not in self._layers:
            return other
        a = a if a.requires_grad else a.detach().requires_grad_()
        self._traces.append(self._memory.trace(layer, a))
        output = self._traces[-1].output
        return output if other is None else output + other

    @property
    def grad_targets(self) -> list[Tensor]:
        return [part for trace in self._traces for part in (*trace.preactivations, trace.output)]

    def gradients(self, hidden: Tensor, grad_hidden: Tensor) -> Gradients:
        """Backpropagate from the final states, given dL/d(hidden)."""
        return self.collect(iter(torch.autograd.grad(hidden, self.grad_targets, grad_hidden)))

    def collect(self, grads: Iterator[Tensor]) -> Gradients:
        """Consume one gradient for each of `grad_targets`, and stack them by layer."""
        own = list(islice(grads, len(self.grad_targets)))
        per_layer = len(own) // len(self._traces)
        *grad_preactivations, grad_output = (
            torch.stack(own[part::per_layer]) for part in range(per_layer)
        )
        return Gradients(
            inputs=torch.stack([trace.inputs.detach() for trace in self._traces]),
            activations=torch.stack([trace.activations.detach() for trace in self._traces]),
            grad_preactivations=tuple(grad_preactivations),
            grad_output=grad_output,
            slots=self._memory,
        )


@torch.enable_grad()
def backpropagate(
    backbone: Backbone, chunks: Sequence[tuple[Memory, Chunk, AttentionGrad]]
) -> list[tuple[Tensor, Gradients]]:
    """Each memory's per-token losses and gradients on its own chunk, in one shared pass."""
    tracers, streams = [], []
    for memory, (ids, _, cache, _), attention_grad in chunks:
        with backbone.use_adapter(memory):
            backbone.evict(cache, len(ids))  # may run a pass, which must not be traced
        read_width = memory.width - memory.studied
        tracers.append(
            Tracer(
                memory.slice_slots(0, read_width),
                memory.layers,
                memory.slice_slots(read_width, memory.width),
            )
        )
        streams.append(Stream(ids, cache, tracers[-1], attention_grad))
    hidden = backbone.run_batch(streams, min(min(memory.layers) for memory, _, _ in chunks))
    targets = [chunk.targets for _, chunk, _ in chunks]
    losses, grad_hidden = backbone.head.losses_and_gradient(hidden, torch.cat(targets))
    lengths = [len(each) for each in targets]
    for (memory, chunk, _), states, grad in zip(
        chunks, hidden.detach().split(lengths), grad_hidden.split(lengths), strict=True
    ):
        own = user_loss_gradient(memory.recipe.loss, backbone.head, states, chunk)
        if own is not None:
            grad.copy_(own)
        elif chunk.token_weights is not None:
            grad *= chunk.token_weights[:, None]
    grad_targets = [part for tracer in tracers for part in tracer.grad_targets]
    grads = iter(torch.autograd.grad(hidden, grad_targets, grad_hidden))
    per_chunk = losses.split(lengths)
    return [(each, tracer.collect(grads)) for each, tracer in zip(per_chunk, tracers, strict=True)]
