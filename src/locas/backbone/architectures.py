"""The one table of where each family of models keeps the parts that Locas touches."""

from dataclasses import dataclass

from locas.errors import LocasError


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Attribute paths. The defaults are the usual shape, `layers[i].mlp.{gate,up,down}_proj`."""

    # On the base model.
    layers: str = "layers"
    rotary: str | None = "rotary_emb"
    """None for learned positions: the window is then encoded again as it moves."""

    # On a layer.
    ffn: str = "mlp"
    """Empty where the projections sit on the layer itself."""

    # On an FFN.
    gate: str | None = "gate_proj"
    """None for a two-layer FFN, and the same as `up` for one matrix that holds both."""
    up: str = "up_proj"
    down: str = "down_proj"
    router: str | None = None
    """That of a mixture of experts."""

    # On the config.
    activation: str = "hidden_act"
    width: str = "intermediate_size"

    gguf: str | None = None
    """llama.cpp's name for it, where Locas can write that."""


BUILT_IN = {
    "llama": Architecture(gguf="llama"),
    "mistral": Architecture(gguf="llama"),
    "qwen2": Architecture(gguf="qwen2"),
    "qwen3": Architecture(gguf="qwen3"),
    "qwen3_moe": Architecture(router="gate"),
    "gemma2": Architecture(activation="hidden_activation"),
    "gemma3_text": Architecture(activation="hidden_activation"),
    "gemma3": Architecture(
        layers="language_model.layers",
        rotary="language_model.rotary_emb",
        activation="hidden_activation",
    ),
    "phi3": Architecture(gate="gate_up_proj", up="gate_up_proj"),
    "olmo2": Architecture(),
    "smollm3": Architecture(),
    "granite": Architecture(),
    "gpt2": Architecture(
        layers="h",
        rotary=None,
        gate=None,
        up="c_fc",
        down="c_proj",
        activation="activation_function",
        width="n_inner",
    ),
    "gpt_neox": Architecture(gate=None, up="dense_h_to_4h", down="dense_4h_to_h"),
    "opt": Architecture(
        layers="decoder.layers",
        rotary=None,
        ffn="",
        gate=None,
        up="fc1",
        down="fc2",
        activation="activation_function",
        width="ffn_dim",
    ),
}
_registered: dict[str, Architecture] = {}


def register_architecture(model_type: str, architecture: Architecture) -> None:
    """Say where models whose config has this `model_type` keep their parts."""
    if not isinstance(architecture, Architecture):
        raise LocasError(f"Expected a locas.Architecture, not a {type(architecture).__name__}.")
    if model_type in BUILT_IN:
        raise LocasError(f"{model_type} is built in, and can't be registered again.")
    _registered[model_type] = architecture


def architecture_of(model_type: str) -> Architecture:
    """An unknown model is taken to have the usual shape, until a check says otherwise."""
    return BUILT_IN.get(model_type) or _registered.get(model_type) or Architecture()


def unsupported(name: str, model_type: str, reason: str) -> LocasError:
    return LocasError(
        f"{name} is a {model_type or 'custom'} model, which is not supported: {reason}. Choose a "
        f"model of type {', '.join(BUILT_IN)}, or describe this one with "
        "locas.register_architecture()."
    )
