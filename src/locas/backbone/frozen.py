"""A Hugging Face model as the rest of Locas sees it: FFNs to sit beside, and passes to run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from locas.backbone import attention
from locas.backbone.architectures import architecture_of
from locas.backbone.fingerprint import fingerprint
from locas.backbone.tokens import Tokens
from locas.backbone.window import Window
from locas.errors import LocasError, require_at_least

DEFAULT_WINDOW = 2048
MIN_WINDOW = 16

Beside = Callable[[int, Tensor], Tensor | None]
"""Given a layer's number and its FFN's input, what to add to the FFN's output, if anything."""


@dataclass(frozen=True)
class Slots:
    """A gated FFN as a table, with a row for each slot: (width, hidden)."""

    gates: Tensor
    keys: Tensor
    values: Tensor


class Backbone:
    """Owns the hooks on a model's FFNs. It changes nothing else beyond the end of a call."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.name: str = getattr(model, "name_or_path", "") or type(model).__name__
        _check_usable(self.name, model, tokenizer)
        self.model = model
        self.tokens = Tokens(tokenizer)
        self.fingerprint = fingerprint(model)
        self.activation: str = model.config.hidden_act
        self.hidden_size: int = model.config.hidden_size
        self.ffn_width: int = model.config.intermediate_size
        self.beside: Beside | None = None

        self._architecture = architecture_of(self.name, model.config.model_type)
        self._layers = list(model.base_model.get_submodule(self._architecture.layers).children())
        self._ffns = [layer.get_submodule(self._architecture.ffn) for layer in self._layers]
        self._hooks = [
            ffn.register_forward_hook(partial(Backbone._add_beside, self, number))
            for number, ffn in enumerate(self._ffns)
        ]
        attention.register()

    @property
    def attached(self) -> bool:
        return bool(self._hooks)

    @property
    def depth(self) -> int:
        return len(self._ffns)

    @property
    def head(self) -> Tensor:
        """The output embeddings, (vocabulary, hidden)."""
        weight: Tensor = self.model.get_output_embeddings().weight
        return weight.detach()

    @property
    def device(self) -> torch.device:
        return self.head.device

    @property
    def dtype(self) -> torch.dtype:
        return self.head.dtype

    @property
    def positions(self) -> int:
        """The largest window."""
        rope = self.model.config.rope_parameters
        limit: int = self.model.config.max_position_embeddings
        if rope.get("rope_type") == "longrope":  # past this, it rescales the carried keys' angles
            limit = rope.get("original_max_position_embeddings", limit)
        return limit

    @property
    def stop_tokens(self) -> set[int]:
        configured = getattr(self.model.generation_config, "eos_token_id", None)
        ids = configured if isinstance(configured, list) else [configured]
        return {id_ for id_ in (*ids, self.tokens.tokenizer.eos_token_id) if id_ is not None}

    def slots(self, layer: int) -> Slots:
        paths = self._architecture.gate, self._architecture.up, self._architecture.down
        gate, up, down = (self._ffns[layer].get_parameter(f"{p}.weight").detach() for p in paths)
        return Slots(gate, up, down.T)

    def window(self, size: int | None) -> Window:
        """An empty window. None is the default size, or all the model has if that is less."""
        limit = self.positions
        size = min(DEFAULT_WINDOW, limit) if size is None else size
        require_at_least("The window", size, MIN_WINDOW)
        if size > limit:
            raise LocasError(f"A window of {size} is more than the {limit} that {self.name} has.")
        frequencies = self.model.base_model.get_buffer(f"{self._architecture.rotary}.inv_freq")
        return Window(size, frequencies)

    def run(self, ids: Tensor, window: Window, through_attention: bool = True) -> Tensor:
        """The final states (tokens, hidden) of `ids`, which follow and join the window."""
        window.make_room(len(ids))
        positions = torch.arange(len(window), len(window) + len(ids), device=ids.device)
        with self._frozen():
            output = self.model.base_model(
                input_ids=ids[None],
                position_ids=positions[None],
                use_cache=False,
                locas_pass=attention.Pass(window, through_attention),
            )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    @torch.no_grad()
    def probe(self, ids: Tensor, window: Window) -> list[tuple[Tensor, Tensor]]:
        """Each layer's FFN input and output stream, (tokens, hidden). The window is left alone."""
        inputs: list[Tensor] = []
        streams: list[Tensor] = []
        hooks = [
            layer.register_forward_hook(lambda _module, _args, output: streams.append(output[0]))
            for layer in self._layers
        ]
        try:
            with self.adding(lambda _layer, a: inputs.append(a[0])):
                self.run(ids, window.fork())
        finally:
            for hook in hooks:
                hook.remove()
        return list(zip(inputs, streams, strict=True))

    @contextmanager
    def adding(self, beside: Beside | None) -> Iterator[None]:
        """Put something else, or nothing, beside the FFNs until the block ends."""
        before, self.beside = self.beside, beside
        try:
            yield
        finally:
            self.beside = before

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _add_beside(self, layer: int, _: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
        extra = self.beside(layer, args[0]) if self.beside else None
        return output if extra is None else output + extra.to(output.dtype)

    @contextmanager
    def _frozen(self) -> Iterator[None]:
        """Our attention, no dropout and no weight gradients; then as its owner had it."""
        config = self.model.config
        implementation = config._attn_implementation
        training = [module for module in self.model.modules() if module.training]
        trainable = [weight for weight in self.model.parameters() if weight.requires_grad]

        def set_to(on: bool) -> None:
            for module in training:
                module.training = on
            for weight in trainable:
                weight.requires_grad = on

        try:
            config._attn_implementation = attention.NAME
            set_to(False)
            yield
        finally:
            config._attn_implementation = implementation
            set_to(True)


def _check_usable(name: str, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    if not isinstance(model, PreTrainedModel):
        raise LocasError(f"Expected a transformers model, not a {type(model).__name__}.")
    architecture_of(name, model.config.model_type)
    if model.get_output_embeddings() is None:
        raise LocasError(f"{name} has no language-model head. Use AutoModelForCausalLM.")
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise LocasError(f"Expected a transformers tokenizer, not a {type(tokenizer).__name__}.")
    if tokenizer.vocab_size > model.config.vocab_size:
        raise LocasError(f"The tokenizer has more tokens than {name} has. Use the model's own.")
    if getattr(model.config, "quantization_config", None):
        raise LocasError(f"{name} is quantised, so its slots can't be cloned. Use the original.")
    if len({weight.device for weight in model.parameters()}) > 1:
        raise LocasError(f"{name} is spread over several devices. Move it to one.")
    hooks = (hook for module in model.modules() for hook in module._forward_hooks.values())
    if any(isinstance(hook, partial) and hook.func is Backbone._add_beside for hook in hooks):
        raise LocasError(f"{name} already has a memory attached. Call detach() on that one first.")
