"""What every eval shares: the backbone, the seed, the cache's keys, and the result's heading."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from locas import __version__
from locas.backbone.devices import dtype_name
from locas.backbone.frozen import Backbone
from locas.backbone.loading import load_pretrained
from locas.evals import machine


@dataclass(frozen=True)
class Lab:
    backbone: Backbone
    window: int
    seed: int
    hardware: str
    say: Callable[[str], None]  # is told of each step

    @classmethod
    def open(
        cls,
        model: str,
        device: str | None,
        dtype: str | None,
        window: int | None,
        seed: int,
        say: Callable[[str], None],
    ) -> "Lab":
        backbone = Backbone(*load_pretrained(model, device, dtype))
        hardware = machine.hardware(backbone.device, torch.get_num_threads())
        return cls(backbone, backbone.window(window).size, seed, hardware, say)

    def key(self, *parts: Any) -> list[Any]:
        """Names a cached value that depends on `parts` and on the backbone."""
        return [__version__, self.backbone.fingerprint, dtype_name(self.backbone.dtype), *parts]

    def result(self, name: str, config: dict[str, Any], **found: Any) -> dict[str, Any]:
        shared = {
            "dtype": dtype_name(self.backbone.dtype),
            "window": self.window,
            "seed": self.seed,
        }
        return {
            "eval": name,
            "model": self.backbone.name,
            "config": {**shared, **config},
            "versions": machine.versions(),
            "hardware": self.hardware,
            **found,
        }
