"""The frozen Hugging Face model, with adapter hooks on its FFNs and passes over a KV cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from locas.backbone import attention, cpu_matmul
from locas.backbone.architectures import BUILT_IN, activation_of, architecture_of, unsupported
from locas.backbone.attention import AttentionContext, AttentionGrad
from locas.backbone.checkpointing import checkpoint_ffns
from locas.backbone.devices import dtype_name, free_bytes, without_cudnn_attention
from locas.backbone.ffn import AdapterHook, Ffn, find_ffns
from locas.backbone.fingerprint import fingerprint
from locas.backbone.head import Head
from locas.backbone.kv_cache import KVCache, max_context_length, rope_frequencies, shift_keys
from locas.backbone.loading import already_quantised, load_pretrained, unmerged_adapter
from locas.backbone.patching import patched_forwards
from locas.backbone.quantised import form_of
from locas.backbone.recurrent import carrying_states, find_mixer
from locas.backbone.snapshot import Snapshot
from locas.backbone.tokens import Tokens
from locas.backbone.w8a8.decoder import Decoder
from locas.backbone.w8a8.weights import Weights, has_amx, suits
from locas.errors import LocasError, require_at_least

DEFAULT_WINDOW = 2048
MIN_WINDOW = 16
PREFILL_TOKENS = 512  # tokens in one prefill pass
W8A8_AFTER_TOKENS = 1024  # reading a shorter text would not repay the time that quantising takes
_CHECK_TEXT = (
    "The keeper climbed the ninety steps at dusk, lit the lamp, and wrote the date in her log."
)

Adapter = Callable[[int, Tensor], Tensor | None]
"""Maps a layer's index and FFN input (tokens, hidden) to an addition to the FFN's output."""


class Stream(NamedTuple):
    """The next tokens of one sequence in a batch, with that sequence's KV cache and adapter."""

    ids: Tensor
    cache: KVCache
    adapter: Adapter | None
    attention_grad: AttentionGrad = "all"


class Backbone:
    """Wraps a causal language model, and adds `adapter`'s output to each FFN's output.

    The hooks are the only lasting change to the model. A model type that is not built in is first
    checked against its own forward pass. With `w8a8`, a model that suits it also gets a quantised
    copy, for generation and for the layers that reading doesn't backpropagate through.
    """

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, w8a8: bool = False
    ) -> None:
        self.name: str = getattr(model, "name_or_path", "") or type(model).__name__
        _check_usable(self.name, model, tokenizer)
        self.model, self.config = model, model.config.get_text_config()
        self.architecture = architecture_of(model.config.model_type)
        self.ffns = find_ffns(self.name, model)
        self.mixers = [mixer for ffn in self.ffns if (mixer := find_mixer(ffn.layer))]
        self._embeddings = model.get_input_embeddings()
        embedded = min(len(self._embeddings.get_parameter("weight")), len(self.head.weight))
        self.tokens = Tokens(tokenizer, embedded)
        self.fingerprint = fingerprint(model)
        self.activation = activation_of(self.config, self.architecture)
        self.gated, self.hidden_size = self.ffns[0].gated, self.ffns[0].hidden_size
        self.ffn_width = min(ffn.width for ffn in self.ffns)
        self.context_length = max_context_length(self.config)
        self.frequencies = rope_frequencies(model, self.architecture)
        # When a model is sharded over several devices, the memory stays on the LM head's device.
        self.sharded = len({weight.device for weight in model.parameters()}) > 1
        self._adapter_device = self.device if self.sharded else None
        self.quantised = form_of(model)
        # An unknown model's code may rely on the memory layout of its activations.
        self._linears = cpu_matmul.linears(model) if model.config.model_type in BUILT_IN else []
        self.adapter: Adapter | None = None
        self.unfrozen: set[Tensor] = set()  # weights that stay trainable, such as a LoRA's

        self.w8a8: Decoder | None = None

        attention.register()
        self._hooks = [
            hook
            for layer, ffn in enumerate(self.ffns)
            for hook in ffn.hook(partial(self._adapter_output, layer))
        ]
        self.snapshot = Snapshot(model)
        if model.config.model_type not in BUILT_IN:
            self._self_check()
        self._check_dtypes()
        if w8a8 and suits(model):
            self.w8a8 = Decoder(model, Weights(model, blockwise=has_amx()))

    @classmethod
    def load(
        cls, name: str, device: str | torch.device | None, dtype: str | torch.dtype | None
    ) -> "Backbone":
        """Load a model. Unless a `dtype` is given, it gets a W8A8 copy where that is faster."""
        return cls(*load_pretrained(name, device, dtype), w8a8=dtype is None)

    @property
    def attached(self) -> bool:
        return bool(self._hooks)

    @property
    def mixture(self) -> bool:
        """Whether any layer routes tokens to experts, in its FFN or beside it."""
        return any(name.endswith(".experts") for name, _ in self.model.named_modules())

    @property
    def decoder(self) -> nn.Module:
        """The text model, which holds the layers and the final norm."""
        return self.model.base_model.get_submodule(self.architecture.layers.rpartition(".")[0])

    @property
    def depth(self) -> int:
        return len(self.ffns)

    @property
    def head_size(self) -> int:
        """The size of the first attention layer's heads. Gemma 4's global layers have larger."""
        sizes = (getattr(getattr(f.layer, "self_attn", None), "head_dim", 0) for f in self.ffns)
        return int(next(filter(None, sizes), self.hidden_size // self.config.num_attention_heads))

    @property
    def head(self) -> Head:
        return Head.of(self.model)

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the activations. The LM head may have its own."""
        return self._embeddings.get_parameter("weight").dtype

    @property
    def precision(self) -> str:
        """The value of `--dtype` that would load the model in its present form."""
        return self.quantised or dtype_name(self.dtype)

    @property
    def stop_tokens(self) -> set[int]:
        configured = getattr(self.model.generation_config, "eos_token_id", None)
        ids = configured if isinstance(configured, list) else [configured]
        ids = [*ids, self.tokens.tokenizer.eos_token_id]
        return {id_ for id_ in ids if id_ is not None and id_ < len(self.head.weight)}

    def new_cache(self, size: int | None = None) -> KVCache:
        """A new, empty KV cache of `size` tokens. The default is 2,048, or the context length."""
        limit = self.context_length
        size = min(DEFAULT_WINDOW, limit) if size is None else size
        require_at_least("The window", size, MIN_WINDOW)
        if size > limit:
            raise LocasError(f"A window of {size} is more than the {limit} that {self.name} has.")
        return KVCache(size, self.frequencies)

    def run(self, ids: Tensor, cache: KVCache, attention_grad: AttentionGrad = "all") -> Tensor:
        """Append `ids` to the cache, and return their final hidden states: (tokens, hidden)."""
        return self.run_batch([Stream(ids, cache, self.adapter, attention_grad)])

    def run_batch(self, streams: Sequence[Stream], first_adapted: int = 0) -> Tensor:
        """`run` for several streams, packed into one pass. Their states are concatenated.

        If no adapter adds anything under the layer `first_adapted`, W8A8 may run those layers.
        """
        contexts = []
        for ids, cache, adapter, attention_grad in streams:
            with self.use_adapter(adapter):
                self.evict(cache, len(ids))
            cache.record_ids(ids)
            positions = torch.arange(len(cache) + len(ids), device=ids.device)
            contexts.append(
                (AttentionContext(cache, positions, attention_grad=attention_grad), len(ids))
            )
        residual = self._run_lower(streams, first_adapted)
        with self.use_adapter(
            streams[0].adapter if len(streams) == 1 else partial(_apply_per_stream, streams)
        ):
            return self.forward(torch.cat([stream.ids for stream in streams]), contexts, residual)

    @torch.no_grad()
    def evict(self, cache: KVCache, tokens: int) -> None:
        """Make room in the cache for `tokens` more, encoding again what can't be shifted."""
        if (to_encode := cache.evict(tokens)) is not None:
            self.run(to_encode.to(self.device), cache)

    @torch.no_grad()
    def prefill(self, cache: KVCache, ids: Sequence[int]) -> None:
        """Append any number of tokens to the cache, in chunks and without gradients."""
        step = min(PREFILL_TOKENS, cache.size // 2)
        for start in range(0, len(ids), step):
            self.run(torch.tensor(ids[start : start + step], device=self.device), cache)

    def forward(
        self,
        ids: Tensor,
        contexts: Sequence[tuple[AttentionContext, int]],
        residual: Tensor | None = None,
    ) -> Tensor:
        """The final states of packed `ids`, given each sequence's context and token count.

        `residual` is the output of W8A8's lower layers, which are then skipped.
        """
        inputs = {"input_ids": ids[None]} if residual is None else {"inputs_embeds": residual[None]}
        done = self.ffns[: self.w8a8.weights.split] if self.w8a8 and residual is not None else []
        positions = torch.cat([each.positions[-length:] for each, length in contexts])
        with (
            self._frozen(),
            attention.use_contexts(contexts),
            carrying_states(self.mixers, contexts),
            self._checkpointing(len(ids)),
            patched_forwards({ffn.layer: lambda x, **_: x for ffn in done}),
        ):
            output = self.model.base_model(**inputs, position_ids=positions[None], use_cache=False)
        hidden: Tensor = output.last_hidden_state[0].to(ids.device, self.head.weight.dtype)
        return hidden

    @torch.no_grad()
    def probe(
        self, ids: Tensor, cache: KVCache, adapter: Adapter | None = None
    ) -> list[tuple[Tensor, Tensor]]:
        """Each layer's FFN input and output residual, (tokens, hidden). `cache` is unchanged."""
        inputs: list[Tensor] = []
        residuals: list[Tensor] = []

        def record(layer: int, a: Tensor) -> Tensor | None:
            inputs.append(a)
            return adapter(layer, a) if adapter else None

        cache = cache.fork()
        self.evict(cache, len(ids))
        hooks = [
            ffn.layer.register_forward_hook(
                lambda _, __, out: residuals.append(out[0].flatten(0, -2).to(self.device))
            )
            for ffn in self.ffns
        ]
        try:
            with self.use_adapter(record):
                self.run(ids, cache)
        finally:
            for hook in hooks:
                hook.remove()
        return list(zip(inputs, residuals, strict=True))

    @contextmanager
    def use_adapter(self, adapter: Adapter | None) -> Iterator[None]:
        """Use another adapter, or none, until the block ends."""
        before, self.adapter = self.adapter, adapter
        try:
            yield
        finally:
            self.adapter = before

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _run_lower(self, streams: Sequence[Stream], first_adapted: int) -> Tensor | None:
        """The residual after W8A8's lower layers, or None. Native bfloat16 is as fast."""
        w8a8 = self.w8a8
        if not (w8a8 and first_adapted >= w8a8.weights.split and self.dtype == torch.float32):
            return None
        if min(len(s.cache) for s in streams) < W8A8_AFTER_TOKENS or not self.snapshot.matches():
            return None
        return torch.cat([w8a8.run_lower(stream.ids, stream.cache) for stream in streams])

    def _adapter_output(self, layer: int, a: Tensor) -> Tensor | None:
        return self.adapter(layer, a.to(self._adapter_device or a.device)) if self.adapter else None

    def _checkpointing(self, tokens: int) -> AbstractContextManager[None]:
        """Activation checkpointing, if FFN activations could take over half of the free memory."""
        activation_bytes = 3 * tokens * self.ffn_width * self.depth * self.dtype.itemsize
        needs_grad = torch.is_grad_enabled() and not self.unfrozen
        if needs_grad and 2 * activation_bytes > free_bytes(self.device):
            return checkpoint_ffns(self.ffns, self._frozen)
        return nullcontext()

    def _self_check(self) -> None:
        if problem := _incompatibility(self):
            self.detach()
            raise unsupported(self.name, self.model.config.model_type, problem)
        if not keys_shift_by_rotation(self):
            self.frequencies = None

    @torch.no_grad()
    def _check_dtypes(self) -> None:
        """Some models keep a few weights in float32 and cast around them, so a pass decides."""
        dtypes = {weight.dtype for weight in self.decoder.parameters()}
        try:
            if len(dtypes) > 1:
                self.run(_check_ids(self)[:2], self.new_cache())
        except RuntimeError as error:
            self.detach()
            raise LocasError(
                f"{self.name} has layers in {' and '.join(sorted(map(dtype_name, dtypes)))}, and "
                f"can't run ({error}). Give them one dtype, as with model.to(torch.bfloat16)."
            ) from error

    @contextmanager
    def _frozen(self) -> Iterator[None]:
        """Use Locas's attention and matmuls, in eval mode with frozen weights; then restore."""
        config = self.config
        implementation = config._attn_implementation
        training = [module for module in self.model.modules() if module.training]
        trainable = [weight for weight in self.model.parameters() if weight.requires_grad]
        trainable = [weight for weight in trainable if weight not in self.unfrozen]

        def set_training(on: bool) -> None:
            for module in training:
                module.training = on
            for weight in trainable:
                weight.requires_grad = on

        try:
            config._attn_implementation = attention.NAME
            set_training(False)
            with cpu_matmul.rerouted(self._linears), without_cudnn_attention():
                yield
        finally:
            config._attn_implementation = implementation
            set_training(True)


def _apply_per_stream(streams: Sequence[Stream], layer: int, a: Tensor) -> Tensor | None:
    """Apply each stream's adapter to that stream's rows of the packed FFN input."""
    own = a.split([len(stream.ids) for stream in streams])
    added = [s.adapter(layer, x) if s.adapter else None for s, x in zip(streams, own, strict=True)]
    if all(each is None for each in added):
        return None
    return torch.cat(
        [torch.zeros_like(x) if y is None else y.to(x) for x, y in zip(own, added, strict=True)]
    )


def _check_usable(name: str, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    if isinstance(model, nn.Module) and any(hasattr(m, "base_layer") for m in model.modules()):
        raise unmerged_adapter(f"{name} has a PEFT adapter on it")
    if not isinstance(model, PreTrainedModel):
        raise LocasError(f"Expected a transformers model, not a {type(model).__name__}.")
    if model.get_output_embeddings() is None:
        raise LocasError(f"{name} has no language-model head. Use AutoModelForCausalLM.")
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise LocasError(f"Expected a transformers tokenizer, not a {type(tokenizer).__name__}.")
    if tokenizer.vocab_size > model.config.get_text_config().vocab_size:
        raise LocasError(f"The tokenizer has more tokens than {name} has. Use the model's own.")
    if getattr(model.config, "quantization_config", None):
        raise already_quantised(name, model.config.quantization_config)
    if any(weight.is_meta for weight in model.parameters()):
        raise LocasError(
            f"{name} doesn't fit on the devices, and part is offloaded. Try --dtype int8."
        )
    hooks = (hook for module in model.modules() for hook in module._forward_hooks.values())
    if any(isinstance(hook, AdapterHook) for hook in hooks):
        raise LocasError(f"{name} already has a memory attached. Call detach() on that one first.")


@torch.no_grad()
def _incompatibility(backbone: Backbone) -> str | None:
    """Compare cached passes and FFN slots with the stock model. Returns the fault, if any."""
    ids, cache = _check_ids(backbone), backbone.new_cache()
    training = backbone.model.training
    try:
        expected = backbone.model.eval()(input_ids=ids[None], use_cache=False).logits[0]
        hidden = torch.cat([backbone.run(part, cache) for part in ids.tensor_split([7, 8])])
        seen = backbone.probe(ids, backbone.new_cache())
        layers = list(zip(backbone.ffns, seen, strict=True))
        decomposes = all(_equals_its_slots(ffn, a) for ffn, (a, _) in layers)
    except Exception as error:  # the model's code may raise anything
        return f"it can't be run over a window ({type(error).__name__}: {error})"
    finally:
        backbone.model.train(training)
    if not _close(backbone.head.logits(hidden), expected, backbone.dtype):
        return "its logits over a window differ from its own"
    return None if decomposes else "its FFNs compute something other than their slots"


@torch.no_grad()
def keys_shift_by_rotation(backbone: Backbone) -> bool:
    """Whether `shift_keys` gives the keys that the model computes at later positions."""
    if backbone.frequencies is None:
        return False
    ids, steps = _check_ids(backbone), 5
    unshifted, shifted = backbone.new_cache(), backbone.new_cache()
    positions = torch.arange(len(ids), device=ids.device)
    backbone.forward(ids, [(AttentionContext(unshifted, positions), len(ids))])
    backbone.forward(ids, [(AttentionContext(shifted, positions + steps), len(ids))])
    return all(
        _close(
            shift_keys(keys, backbone.frequencies[layer], steps),
            shifted.keys[layer],
            backbone.dtype,
        )
        for layer, keys in unshifted.keys.items()
    )


def _equals_its_slots(ffn: Ffn, a: Tensor) -> bool:
    if ffn.mixture or ffn.module is ffn.layer:  # neither can be called as one FFN
        return True
    return _close(ffn.out_projection(ffn.slots(a).activations), ffn.module(a[None])[0], a.dtype)


def _check_ids(backbone: Backbone) -> Tensor:
    return torch.tensor(backbone.tokens.encode(_CHECK_TEXT)[:16], device=backbone.device)


def _close(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    tolerance = 1e-3 if dtype == torch.float32 else 5e-2
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())
