"""The methods' names, apart from their code, so that `--help` can list them without torch."""

from locas.recipe import Kind, Write

TRUNCATION, LONG_ATTENTION, TEMP_LORA = "truncation", "long-attention", "temp-lora"
VARIANTS: dict[str, tuple[Kind | None, Write]] = {
    "locas": (None, "backprop"),  # in the backbone's own form
    "locas-glu": ("glu", "backprop"),
    "locas-mlp": ("mlp", "backprop"),
    "locas-closed-form": ("mlp", "closed-form"),
    "locas-nl-svd": ("mlp", "nl-svd"),
}
LEARNERS = (*VARIANTS, TEMP_LORA)
