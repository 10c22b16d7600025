"""The baseline: Temp-LoRA (Wang, Ma and Cai, arXiv 2401.11504) on the PEFT library."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import PreTrainedModel, get_constant_schedule_with_warmup

from locas.evals.stock import recomputed_chunks, tail_losses

RANK = 64
EPOCHS = 2
WARMUP_STEPS = 2


class TempLora:
    """A LoRA on every projection, trained on each chunk after the chunk is scored."""

    def __init__(self, model: PreTrainedModel, learning_rate: float) -> None:
        config = LoraConfig(r=RANK, lora_alpha=RANK, lora_dropout=0.05, target_modules="all-linear")
        self.model = get_peft_model(model, config).eval()
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.parameters = sum(weight.numel() for weight in weights)
        self.optimiser = torch.optim.AdamW(weights, lr=learning_rate, weight_decay=0.0)
        self.schedule = get_constant_schedule_with_warmup(self.optimiser, WARMUP_STEPS)

    def read(self, ids: Tensor, window: int) -> Iterator[Tensor]:
        """Yield each chunk's losses, taken before the chunk is trained on."""
        for tokens, scored in recomputed_chunks(ids, window):
            with torch.no_grad():
                losses = tail_losses(self.model, tokens, scored)
            self.model.train()
            for _ in range(EPOCHS):
                tail_losses(self.model, tokens, scored).mean().backward()
                self.optimiser.step()
                self.schedule.step()
                self.optimiser.zero_grad()
            self.model.eval()
            yield losses


@contextmanager
def temp_lora(model: PreTrainedModel, learning_rate: float, seed: int = 0) -> Iterator[TempLora]:
    """Put a new adapter on `model`, and take it off afterwards."""
    torch.manual_seed(seed)
    baseline = TempLora(model, learning_rate)
    try:
        yield baseline
    finally:
        baseline.model.unload()
