"""Which models get a W8A8 copy, and the copy itself, which is made when it is first needed."""

import threading
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from locas.backbone.devices import free_bytes
from locas.recipe import Recipe

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
MIN_PARAMETERS = 50_000_000  # a smaller model gains too little


def has_amx() -> bool:
    return bool(torch.cpu._is_amx_tile_supported())


class Sessions(NamedTuple):
    lower: Any  # the layers under `Weights.split`
    upper: Any
    head: Any


def suits(model: PreTrainedModel) -> bool:
    """Whether the graph computes what this model does, and a copy is worth its time and RAM."""
    config, parameters = model.config, model.num_parameters()
    if config.model_type not in MODEL_TYPES or model.device.type != "cpu":
        return False
    attention: Any = model.base_model.get_submodule("layers.0.self_attn")
    return bool(
        config.hidden_act == "silu"
        and not getattr(config, "sliding_window", None)
        and config.rope_parameters.get("rope_type") != "longrope"
        and attention.head_dim % 16 == 0
        and config.num_hidden_layers > 1
        and MIN_PARAMETERS <= parameters <= free_bytes(model.device) // 3
    )


class Weights:
    """The quantised weights, which threads may share.

    The layers are in two sessions, so that reading can run those under a default memory alone.
    """

    def __init__(self, model: PreTrainedModel, blockwise: bool) -> None:
        self._model, self._lock = model, threading.Lock()
        self._sessions: Sessions | None = None
        self.blockwise = blockwise  # which of graph.py's two kernels is used
        self.depth: int = model.config.num_hidden_layers
        self.split = self.depth - max(1, round(Recipe.depth * self.depth))

    @property
    def sessions(self) -> Sessions:
        with self._lock:
            self._sessions = self._sessions or self._build()
            return self._sessions

    def _build(self) -> Sessions:
        from locas.backbone.w8a8.graph import head_session, layers_session

        layers: list[nn.Module] = list(self._model.base_model.get_submodule("layers").children())
        lower, upper = (
            layers_session({n: layers[n] for n in part}, range(self.depth - 1), self.blockwise)
            for part in (range(self.split), range(self.split, self.depth))
        )
        head = head_session(self._model.get_output_embeddings(), self.blockwise)
        return Sessions(lower, upper, head)
