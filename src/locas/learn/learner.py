"""What reading one chunk does to a memory."""

import copy

import torch
from torch import Tensor

from locas.backbone.attention import Flow
from locas.backbone.frozen import Backbone
from locas.backbone.window import Window
from locas.learn import closed_form
from locas.learn.gradients import backpropagate
from locas.learn.initialisers import initialise, starts_in_closed_form
from locas.learn.optimisers import optimiser_for
from locas.learn.reading import require_finite
from locas.memory.slots import Memory


class MemoryLearner:
    """Scores a chunk, and then writes it. The memory changes only if all of that succeeds."""

    def __init__(self, backbone: Backbone, memory: Memory) -> None:
        self.backbone, self.memory = backbone, memory
        self.optimiser = optimiser_for(memory.recipe)

    def learn(self, ids: Tensor, targets: Tensor, window: Window) -> Tensor:
        opening = len(window) == 0  # a source's first token is no chunk's target, but counts
        # It works on a copy, in float32, whatever modes the caller has switched on.
        with torch.inference_mode(False), torch.autocast(ids.device.type, enabled=False):
            memory = copy.copy(self.memory).to(ids.device)
            if not memory.layers:
                initialise(memory, self.backbone, ids, window)
            weights = memory.stacked()
            memory.unstack(weights)
            memory.scales = memory.scales.clone()
            flow = _flow(memory)
            losses, gradients = backpropagate(self.backbone, memory, ids, targets, window, flow)
            if flow == "own":
                slots = closed_form.token_slots(gradients, memory.recipe.epsilon)
                require_finite(losses, slots)
                closed_form.append(memory, slots)
            else:
                require_finite(losses)
                step = self.optimiser.step(gradients, memory.tokens)
                _descend(weights[:, :, : step.shape[2]], step)  # which leaves out study's slots
            memory.tokens += len(targets) + opening
        self.memory.become(memory)
        return losses

    def state(self) -> dict[str, Tensor]:
        return self.optimiser.state

    def restore(self, state: dict[str, Tensor]) -> None:
        self.optimiser.state = {name: t.to(self.backbone.device) for name, t in state.items()}


def _descend(weights: Tensor, step: Tensor) -> None:
    """Take a step in place, and clip each slot vector to length 1."""
    weights -= step
    lengths = weights.norm(dim=-1, keepdim=True)
    require_finite(lengths)
    weights /= lengths.clamp_min(1)


def _flow(memory: Memory) -> Flow:
    """The closed form needs each token's own gradient. Under `backprop` it ends at full width."""
    recipe = memory.recipe
    growing = starts_in_closed_form(memory) and memory.width < recipe.width and not memory.studied
    if recipe.write != "backprop" or growing:
        return "own"
    return "all" if recipe.through_attention else "none"
