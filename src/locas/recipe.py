"""How a memory is shaped and trained. docs/method.md gives the reasons for the defaults."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from locas.errors import LocasError, require_at_least

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Kind = Literal["glu", "mlp"]
Write = Literal["backprop", "closed-form", "nl-svd"]
KINDS: tuple[Kind, ...] = get_args(Kind)
WRITES: tuple[Write, ...] = get_args(Write)
INITIALISERS = ("most-active", "least-active", "random", "gaussian", "activations")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A memory keeps the recipe that it was started with."""

    name: str = "custom"
    kind: Kind | None = None
    """The slots' form. None is that of the backbone's FFN, or `mlp` where `write` needs it."""
    write: Write = "backprop"
    """The other two append a slot for each token. When full, they drop the oldest, or compress."""
    initialiser: str | None = None
    """Where slots come from. None is `most-active`, unless the closed form writes them."""
    width: int = 176
    """The most slots in each layer."""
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
    epsilon: float = 0.004
    """The length, over all layers, of a value that is written in closed form."""
    mlp: Literal["cloned", "paper"] = "cloned"
    """An `mlp` memory under `backprop`: a clone with a two-layer backbone's own activation, or
    ReLU slots that are written in closed form until the width is full."""
    budget: int = 2048
    """The most slots in each layer that study grows the memory to."""
    seed: int = 0
    """For initialisers that draw at random."""

    def __post_init__(self) -> None:
        require_at_least("The width", self.width, 1)
        require_at_least("The budget", self.budget, 2)
        require_at_least("The chunk", self.chunk, 1)
        if not 0 < self.depth <= 1:
            raise LocasError(f"The depth must be above 0 and at most 1, not {self.depth}.")
        require_at_least("The seed", self.seed, 0)
        for name, size in (("learning rate", self.learning_rate), ("epsilon", self.epsilon)):
            if not 0 <= size < math.inf:
                raise LocasError(f"The {name} must be 0 or more, not {size}.")
        for name, choices in (
            ("kind", KINDS if self.kind is not None else (None,)),
            ("write", WRITES),
            ("mlp", ("cloned", "paper")),
            ("scale", ("measured", "paper")),
            ("optimiser", ("whitened", "adam")),
        ):
            if (value := getattr(self, name)) not in choices:
                raise LocasError(
                    f"The {name} must be {' or '.join(map(str, choices))}, not {value!r}."
                )
        if not isinstance(self.initialiser, str | None):
            raise LocasError("The initialiser must be a name. See locas.register_initialiser().")
        if self.write != "backprop" and (self.kind == "glu" or self.initialiser):
            raise LocasError(
                f"{self.write} writes its own mlp slots: it takes no glu or initialiser."
            )
        if self.write == "nl-svd":
            require_at_least("For nl-svd, the width", self.width, 2)

    def kind_on(self, gated: bool) -> Kind:
        """The kind of memory that it makes beside an FFN with or without a gate."""
        return self.kind or ("glu" if gated and self.write == "backprop" else "mlp")


PRESETS = {
    "default": Recipe(name="default"),
    "fast": Recipe(name="fast", chunk=512, depth=0.2),
    "paper": Recipe(
        name="paper",
        width=64,
        depth=1.0,
        scale="paper",
        optimiser="adam",
        learning_rate=4e-3,
        through_attention=True,
        mlp="paper",
    ),
}
# A slot for each token needs more room than slots that are trained.
_WRITE_DEFAULTS: dict[str, dict[str, Any]] = {
    "closed-form": {"width": 1024, "epsilon": 0.03},
    "nl-svd": {"width": 512},
}


def choose_recipe(preset: str | Recipe, **changes: Any) -> Recipe:
    """`preset`, with those of `changes` that are not None."""
    changes = {name: value for name, value in changes.items() if value is not None}
    if not isinstance(preset, Recipe):
        if preset not in PRESETS:
            raise LocasError(f"{preset!r} is not a preset. Choose one of {', '.join(PRESETS)}.")
        preset = PRESETS[preset]
        changes = _WRITE_DEFAULTS.get(changes.get("write", ""), {}) | changes
    return replace(preset, **changes)
