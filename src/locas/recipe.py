"""How a memory is shaped and trained. docs/method.md gives the reasons for the defaults."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from locas.errors import LocasError, require_at_least

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A memory keeps the recipe that it was started with."""

    name: str = "custom"
    width: int = 176
    """Slots in each layer, or as many as the backbone's FFN has if that is fewer."""
    depth: float = 1 / 3
    """The share of the layers that get a memory, from the top."""
    chunk: int = 256
    """Tokens between updates, or half the window if that is fewer."""
    scale: Literal["measured", "paper"] = "measured"
    """Whether tau comes from the residual stream's size, or from the backbone's value vectors."""
    optimiser: Literal["whitened", "adam"] = "whitened"
    learning_rate: float = 0.008
    """For `whitened`, about how far one step moves a token's loss, in nats."""
    through_attention: bool = False
    """Whether the gradient flows back through attention too, which is exact and slower."""

    def __post_init__(self) -> None:
        require_at_least("The width", self.width, 1)
        require_at_least("The chunk", self.chunk, 1)
        if not 0 < self.depth <= 1:
            raise LocasError(f"The depth must be above 0 and at most 1, not {self.depth}.")
        if not 0 <= self.learning_rate < math.inf:
            raise LocasError(f"The learning rate must be 0 or more, not {self.learning_rate}.")
        if self.scale not in ("measured", "paper"):
            raise LocasError(f"The scale must be measured or paper, not {self.scale!r}.")
        if self.optimiser not in ("whitened", "adam"):
            raise LocasError(f"The optimiser must be whitened or adam, not {self.optimiser!r}.")


PRESETS = {
    "default": Recipe(name="default"),
    "paper": Recipe(
        name="paper",
        width=64,
        depth=1.0,
        scale="paper",
        optimiser="adam",
        learning_rate=4e-3,
        through_attention=True,
    ),
}


def choose_recipe(preset: str | Recipe, width: int | None) -> Recipe:
    if not isinstance(preset, Recipe):
        if preset not in PRESETS:
            raise LocasError(f"{preset!r} is not a preset. Choose one of {', '.join(PRESETS)}.")
        preset = PRESETS[preset]
    return preset if width is None else replace(preset, width=width)
