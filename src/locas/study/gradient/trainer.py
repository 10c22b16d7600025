"""One step of gradient study: the loss's gradients, their preconditioning, and the update."""

import copy
import math
from dataclasses import replace

import torch
from torch import Tensor

from locas.backbone.backbone import Backbone
from locas.learn.gradients import Gradients, Tracer
from locas.learn.loop import not_finite, require_finite
from locas.learn.optimisers import damped_inverse, rms
from locas.memory.slots import Memory
from locas.study.config import DEFAULTS, GradientConfig
from locas.study.gradient.regulariser import ReferenceSet
from locas.study.gradient.sampler import PackedBatch

_TINY = 1e-30


def lr_schedule(done: float, config: GradientConfig = DEFAULTS.gradient) -> float:
    """The learning rate's multiplier after the share `done` of training: flat, then linear to 0."""
    return min(1, config.lr_decay_slope * (1 - done))


class Trainer:
    """Steps the study slots with momentum and K-FAC-style preconditioning.

    With D the momentum of a matrix's gradient, (slots, hidden), the direction is D A^-1 for gates
    and keys, and F^-1 D S^-1 for values. The damped covariances are A of the FFN's inputs on
    reference text, F of the slots' activations (block diagonal), and S of the output's gradients.
    So steps avoid the directions that general text uses. Each direction is scaled to a set length.

    Passes run in the backbone's dtype. The memory changes only if the whole step succeeds.
    """

    def __init__(
        self,
        backbone: Backbone,
        memory: Memory,
        reference: ReferenceSet,
        seed: int,
        config: GradientConfig = DEFAULTS.gradient,
    ) -> None:
        self._backbone, self._memory, self._config = backbone, memory, config
        self._layers = tuple(layer for layer in memory.layers if layer in reference.layers)
        self._inputs = reference.inputs[-len(self._layers) :]
        self._residual_norms = reference.residual_norms[-len(self._layers) :, None, None]
        covariances = (a.float().T @ a.float() for a in self._inputs)
        self._whitener = torch.stack(
            [damped_inverse(c, config.input_damping).to(backbone.dtype) for c in covariances]
        )
        self._rng = torch.Generator().manual_seed(seed)
        self._digit_positions = reference.digit_positions[: None if reference.facts else 0]
        self._decayed_sums: dict[str, Tensor] = {}

    def step(self, batch: PackedBatch, lr_scale: float) -> float:
        """Update the memory, and return the replies' mean loss from before the update."""
        backbone, memory, top = self._backbone, copy.copy(self._memory), len(self._layers)
        config = self._config
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(backbone.device.type, enabled=False),
        ):
            weights = memory.stacked()
            memory.unstack(weights)
            memory.scales = memory.scales.clone()
            trained = weights[:, -top:, -memory.studied :]
            slots = replace(memory, layers=self._layers, scales=memory.scales[-top:])
            slots.unstack(trained.to(backbone.dtype, copy=True))
            frozen = memory.slice_slots(0, memory.width - memory.studied)
            frozen.unstack(frozen.stacked().to(backbone.dtype))
            tracer = Tracer(slots, self._layers, frozen)
            with backbone.use_adapter(tracer):
                hidden, gradient, losses = batch.run(backbone)
            if not math.isfinite(loss := sum(losses.tolist()) / len(losses)):
                raise not_finite()
            data = _without_padding(tracer.gradients(hidden, gradient), batch.tokens)
            step = self._direction(data, self._penalty_gradients(slots), batch.tokens)
            lengths = config.key_lr * rms(trained)
            lengths[-1] = config.value_lr * self._residual_norms / slots.scales[:, None, None]
            lengths *= lr_scale * min(1, config.block_slots / memory.studied) ** 0.5
            factor = lengths / rms(step).clamp_min(_TINY)
            require_finite(factor)
            trained.addcmul_(step, factor, value=-1)
        self._memory.assign(memory)
        return loss

    def _direction(self, data: Gradients, penalty: Gradients, tokens: int) -> Tensor:
        """The preconditioned gradient, in the shape of the stacked weights.

        `tokens` counts the rows of `data` that are not padding.
        """
        config, dtype, blocks = self._config, self._backbone.dtype, []
        gradient = data.weight_gradients().add_(penalty.weight_gradients())
        momentum = self._decayed_sum("momentum", gradient, config.momentum)
        keys = momentum[:-1] @ self._whitener
        g = data.grad_output / rms(data.grad_output).clamp_min(_TINY)
        g = g[:, :: config.output_stride].flatten(0, 1).float()
        unpadded = tokens / data.grad_output.shape[1]  # padding lowered the RMS by its root
        outputs = self._decayed_sum("outputs", (g.T @ g).mul_(unpadded), config.output_decay)
        outputs = damped_inverse(outputs, config.output_damping).to(dtype)
        activations = torch.cat([data.activations, penalty.activations], dim=1).float()
        for start in range(0, activations.shape[2], config.block_slots):
            block = slice(start, start + config.block_slots)
            f = activations[..., block]
            covariance = self._decayed_sum(f"block {start}", f.mT @ f, config.activation_decay)
            inverse = damped_inverse(covariance, config.activation_damping).to(dtype)
            blocks.append(inverse @ momentum[-1, :, block])
        return torch.cat([keys, (torch.cat(blocks, dim=1) @ outputs)[None]]).float()

    def _penalty_gradients(self, slots: Memory) -> Gradients:
        """Gradients of the L2 penalty on the slots' output over reference text.

        The penalty needs no pass through the backbone, so it covers far more tokens than the KL.
        """
        config = self._config
        rows = torch.randint(self._inputs.shape[1], (config.penalty_tokens,), generator=self._rng)
        if count := len(self._digit_positions):
            chosen = torch.randint(count, (config.penalty_digit_tokens,), generator=self._rng)
            rows[: len(chosen)] = self._digit_positions[chosen]
        a, scales = self._inputs[:, rows], slots.scales[:, None, None].to(slots.keys.dtype)
        z = [(a @ t.mT).requires_grad_() for t in (slots.gates, slots.keys) if t is not None]
        activations = scales * slots.act(z[0]) * (z[1] if slots.kind == "glu" else 1)
        weight = (2 * config.activation_penalty / len(rows) / self._residual_norms**2).to(a.dtype)
        grad_output = (activations.detach() @ slots.values).mul_(weight)  # (layers, tokens, hidden)
        grad_preactivations = torch.autograd.grad(activations, z, grad_output @ slots.values.mT)
        return Gradients(a, activations.detach(), grad_preactivations, grad_output, slots)

    def _decayed_sum(self, name: str, latest: Tensor, decay: float) -> Tensor:
        if name in self._decayed_sums:
            latest.add_(self._decayed_sums[name], alpha=decay)
        self._decayed_sums[name] = latest
        return latest


def _without_padding(data: Gradients, tokens: int) -> Gradients:
    """Zero the activations after the first `tokens` rows. Their gradients are zero already."""
    padding = torch.arange(data.activations.shape[1], device=data.activations.device) >= tokens
    return replace(data, activations=data.activations.masked_fill(padding[:, None], 0))
