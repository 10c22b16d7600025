"""The table of the device's jobs, and their settings. This module does not import torch."""

from dataclasses import dataclass
from typing import Any

Figures = dict[str, Any]
"""What a job measured. A test gives `errors`, and a benchmark a `rate` of some `unit`."""

SETUP = "setup"  # the job that describes the machine, and checks the settings

# Jobs run in this order, so those that may take longest come last. A name's function is in
# `agreement` for a test, and in `speed` for a benchmark.
JOBS = {
    "test-reading": "Reading",
    "test-batched-reading": "Reading three memories in one batch",
    "test-generation": "Generation",
    "test-batched-generation": "Generation for eight clients",
    "test-shared-prefix": "Generation after a shared prefix",
    "test-gradient-study": "Gradient study",
    "test-direct-study": "Direct study's writing",
    "bench-stock-pass": "A stock forward pass",
    "bench-reading": "Reading",
    "bench-temp-lora": "Temp-LoRA",
    "bench-one-client": "Generation for one client",
    "bench-eight-clients": "Generation for eight clients",
    "bench-gradient-study": "Gradient study",
    "bench-direct-study": "Direct study's writing",
    "test-calibration": "Direct study's calibration",
    "test-compiled-reading": "Compiled reading",
    "bench-compiled-reading": "Compiled reading",
}


@dataclass(frozen=True)
class Settings:
    """The command's options. None stands for the default."""

    device: str | None
    model: str | None
    dtype: str | None
    seconds: float  # for which each benchmark is timed, after its warm-up


def function_of(name: str) -> str:
    """The job's function, in the form that `pkgutil.resolve_name` takes."""
    if name == SETUP:
        return f"{__package__}.speed:setup"
    kind, _, function = name.partition("-")
    return (
        f"{__package__}.{'agreement' if kind == 'test' else 'speed'}:{function.replace('-', '_')}"
    )
