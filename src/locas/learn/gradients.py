"""One pass over a chunk gives both its losses and the memory's gradients."""

from dataclasses import dataclass

import torch
from torch import Tensor

from locas.backbone.frozen import Backbone
from locas.backbone.loss import losses_and_gradient
from locas.backbone.window import Window
from locas.memory.glu import Memory, Trace


@dataclass(frozen=True)
class Gradients:
    """The gradients of a chunk's summed loss, as the per-token factors that they are made of.

    All are (layers, tokens, width or hidden), so that every layer is stepped in one batch.
    """

    inputs: Tensor  # a
    firing: Tensor  # tau * act(G a) * (K a)
    at_gates: Tensor  # the gradient with respect to G a
    at_keys: Tensor  # to K a
    at_output: Tensor  # to the memory's output

    def of_weights(self) -> Tensor:
        """With respect to G, K and V: (3, layers, width, hidden)."""
        return torch.stack(
            [
                self.at_gates.mT @ self.inputs,
                self.at_keys.mT @ self.inputs,
                self.firing.mT @ self.at_output,
            ]
        )


@torch.enable_grad()
def backpropagate(
    backbone: Backbone, memory: Memory, ids: Tensor, targets: Tensor, window: Window
) -> tuple[Tensor, Gradients]:
    """The graph starts at the memory's lowest layer, so the layers below cost one pass."""
    traces: list[Trace] = []

    def traced(layer: int, a: Tensor) -> Tensor | None:
        if layer not in memory.layers:
            return None
        traces.append(memory.trace(layer, a if a.requires_grad else a.detach().requires_grad_()))
        return traces[-1].output

    with backbone.adding(traced):
        hidden = backbone.run(ids, window, memory.recipe.through_attention)
    losses, at_hidden = losses_and_gradient(hidden, backbone.head, targets)
    wanted = [part for trace in traces for part in (trace.gates, trace.keys, trace.output)]
    found = torch.autograd.grad(hidden, wanted, at_hidden)
    return losses, Gradients(
        inputs=torch.cat([trace.inputs.detach() for trace in traces]),
        firing=torch.cat([trace.firing.detach() for trace in traces]),
        at_gates=torch.cat(found[0::3]),
        at_keys=torch.cat(found[1::3]),
        at_output=torch.cat(found[2::3]),
    )
