"""What reading one chunk does to a Locas-GLU memory."""

import copy

import torch
from torch import Tensor

from locas.backbone.frozen import Backbone
from locas.backbone.window import Window
from locas.learn.cloning import clone_slots
from locas.learn.gradients import backpropagate
from locas.learn.optimisers import optimiser_for
from locas.learn.reading import require_finite
from locas.memory.glu import Memory


class GluLearner:
    """Scores a chunk, steps, and clips. The memory changes only if all of that succeeds."""

    def __init__(self, backbone: Backbone, memory: Memory) -> None:
        self.backbone, self.memory = backbone, memory
        self.optimiser = optimiser_for(memory.recipe)

    def learn(self, ids: Tensor, targets: Tensor, window: Window) -> Tensor:
        opening = len(window) == 0  # a source's first token is no chunk's target, but counts
        # It works on a copy, in float32, whatever modes the caller has switched on.
        with torch.inference_mode(False), torch.autocast(ids.device.type, enabled=False):
            memory = copy.copy(self.memory).to(ids.device)
            if not memory.layers:
                clone_slots(memory, self.backbone, ids, window)
            weights = torch.stack([memory.gates, memory.keys, memory.values])
            memory.gates, memory.keys, memory.values = weights
            memory.scales = memory.scales.clone()
            losses, gradients = backpropagate(self.backbone, memory, ids, targets, window)
            weights -= self.optimiser.step(gradients, memory.tokens)
            lengths = weights.norm(dim=-1, keepdim=True)
            require_finite(losses, lengths)
            weights /= lengths.clamp_min(1)
            memory.tokens += len(targets) + opening
        self.memory.become(memory)
        return losses

    def state(self) -> dict[str, Tensor]:
        return self.optimiser.state

    def restore(self, state: dict[str, Tensor]) -> None:
        self.optimiser.state = {name: t.to(self.backbone.device) for name, t in state.items()}
