"""The methods' names, apart from their code, so that `--help` can list them without torch."""

TRUNCATION, LONG_ATTENTION, TEMP_LORA = "truncation", "long-attention", "temp-lora"
VARIANTS: dict[str, dict[str, str]] = {  # and what each changes in a preset
    "locas": {},  # in the backbone's own form
    "locas-glu": {"kind": "glu"},
    "locas-mlp": {"kind": "mlp", "mlp": "paper"},
    "locas-closed-form": {"write": "closed-form"},
    "locas-nl-svd": {"write": "nl-svd"},
}
LIFELONG = ("sequence", "plain", "merge", "compress", "forget")
LEARNERS = (*VARIANTS, TEMP_LORA)
