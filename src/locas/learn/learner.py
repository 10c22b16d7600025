"""What reading one chunk does to a memory."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from locas.backbone.attention import Flow
from locas.backbone.frozen import Backbone
from locas.learn import closed_form
from locas.learn.gradients import Gradients, backpropagate
from locas.learn.initialisers import initialise, starts_in_closed_form
from locas.learn.optimisers import optimiser_for
from locas.learn.reading import Chunk, require_finite
from locas.memory.slots import Memory


class MemoryLearner:
    """Scores a chunk, and then writes it. The memory changes only if all of that succeeds."""

    def __init__(self, backbone: Backbone, memory: Memory) -> None:
        self.backbone, self.memory = backbone, memory
        self.optimiser = optimiser_for(memory.recipe)

    def learn(self, chunk: Chunk) -> Tensor:
        return learn_together([(self, chunk)])[0]

    def _working_copy(self, chunk: Chunk) -> tuple[Memory, Tensor]:
        """A copy, and the stacked weights that its tensors are views of."""
        memory = copy.copy(self.memory).to(chunk.ids.device)
        if not memory.layers:
            initialise(memory, self.backbone, chunk.ids, chunk.window)
        weights = memory.stacked()
        memory.unstack(weights)
        memory.scales = memory.scales.clone()
        return memory, weights

    def _write(self, memory: Memory, weights: Tensor, losses: Tensor, gradients: Gradients) -> None:
        if _flow(memory) == "own":
            slots = closed_form.token_slots(gradients, memory.recipe.epsilon)
            require_finite(losses, slots)
            closed_form.append(memory, slots)
            return
        step = self.optimiser.step(gradients, memory.tokens)
        read = weights[:, :, : step.shape[2]]  # which leaves out study's slots
        read -= step
        lengths = read.norm(dim=-1, keepdim=True)
        require_finite(losses, lengths)
        read /= lengths.clamp_min(1)

    def state(self) -> dict[str, Tensor]:
        return self.optimiser.state

    def restore(self, state: dict[str, Tensor]) -> None:
        self.optimiser.state = {name: t.to(self.backbone.device) for name, t in state.items()}


def learn_together(chunks: Sequence[tuple[MemoryLearner, Chunk]]) -> list[Tensor]:
    """Each learner's losses, and its step, as it would have had them alone."""
    backbone = chunks[0][0].backbone
    openings = [len(chunk.window) == 0 for _, chunk in chunks]  # a first token is no one's target
    # It works on copies, in float32, whatever modes the caller has switched on.
    with torch.inference_mode(False), torch.autocast(backbone.device.type, enabled=False):
        copies = [(*learner._working_copy(chunk), chunk) for learner, chunk in chunks]
        found = backpropagate(backbone, [(m, chunk, _flow(m)) for m, _, chunk in copies])
        for (learner, _), (memory, weights, chunk), opening, each in zip(
            chunks, copies, openings, found, strict=True
        ):
            learner._write(memory, weights, *each)
            memory.tokens += len(chunk.targets) + opening
            learner.memory.become(memory)
    return [losses for losses, _ in found]


def _flow(memory: Memory) -> Flow:
    """The closed form needs each token's own gradient. Under `backprop` it ends at full width."""
    recipe = memory.recipe
    growing = starts_in_closed_form(memory) and memory.width < recipe.width and not memory.studied
    if recipe.write != "backprop" or growing:
        return "own"
    return "all" if recipe.through_attention else "none"
