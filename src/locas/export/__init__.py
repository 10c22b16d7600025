"""A memory in forms that run with no Locas: folded into a model, or as a LoRA adapter."""

from dataclasses import dataclass
from pathlib import Path

FORMATS = ("hf", "peft", "gguf")


@dataclass(frozen=True)
class Export:
    """What was written, and a command that runs it."""

    path: Path
    command: str
    base: Path | None = None  # the widened backbone that an adapter needs
    difference: float | None = None  # the largest from the live memory's logits, if checked
