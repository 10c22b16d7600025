"""The one table of where each family of models keeps the parts that Locas touches."""

from dataclasses import dataclass

from locas.errors import LocasError


@dataclass(frozen=True)
class Architecture:
    """Attribute paths. The defaults are the usual shape, `layers[i].mlp.{gate,up,down}_proj`."""

    # On the base model.
    layers: str = "layers"
    rotary: str = "rotary_emb"
    # On a layer.
    ffn: str = "mlp"
    # On an FFN.
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


ARCHITECTURES = {
    "llama": Architecture(),
    "mistral": Architecture(),
    "qwen2": Architecture(),
    "qwen3": Architecture(),
}


def architecture_of(name: str, model_type: str) -> Architecture:
    if model_type not in ARCHITECTURES:
        raise LocasError(
            f"{name} is a {model_type or 'custom'} model, which is not supported. "
            f"Choose a model of type {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[model_type]
