"""Forward passes without gradients on the W8A8 copy."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import rms_norm
from transformers import PreTrainedModel

from locas.backbone.kv_cache import KVCache, max_context_length
from locas.backbone.w8a8.pool import KVPool
from locas.backbone.w8a8.slots import Slotted, slot_inputs
from locas.backbone.w8a8.weights import Weights

_KINDS = ("keys", "values")
_AMX_TOKENS = 128
_Result = TypeVar("_Result")


class Stream(Protocol):
    """The next tokens of one sequence, with its KV cache and its memory."""

    @property
    def ids(self) -> Tensor: ...

    @property
    def cache(self) -> KVCache: ...

    @property
    def adapter(self) -> Callable[[int, Tensor], Tensor | None] | None: ...


@dataclass
class _Bindings:
    """Each session's bound slots and cache rows, which stay the same from token to token."""

    key: object
    of_sessions: list[Any]
    tensors: list[Tensor]  # ONNX Runtime holds only their addresses


class Decoder:
    """Runs `weights` for one thread, in place of the model's own layers."""

    def __init__(self, model: PreTrainedModel, weights: Weights) -> None:
        self.weights, self._model, self._base = weights, model, model.base_model
        attention: Any = self._base.get_submodule("layers.0.self_attn")
        self._heads, self._size = model.config.num_key_value_heads, attention.head_dim
        self._pool = KVPool(
            weights.depth, self._heads, self._size, max_context_length(model.config)
        )
        self._tables = lru_cache(2)(partial(_rope_tables, self._base.get_submodule("rotary_emb")))
        self._bound: _Bindings | None = None
        self._thread: ThreadPoolExecutor | None = None

    @staticmethod
    def supports(adapter: object) -> bool:
        return adapter is None or (isinstance(adapter, Slotted) and adapter.is_swiglu)

    def is_faster_for(self, tokens: int) -> bool:
        """With AMX, the model's own bfloat16 layers are the faster on a long chunk of a prompt."""
        return not self.weights.blockwise or tokens < _AMX_TOKENS

    def single_threaded(self, work: Callable[[], _Result]) -> _Result:
        """Run `work` on a thread where torch starts no others.

        After a parallel operation, torch's workers spin for milliseconds, on the cores that ONNX
        Runtime's workers need next.
        """
        if (threads := torch.get_num_threads()) == 1:
            return work()
        if self._thread is None:
            _ = self.weights.sessions  # which take their number of threads from the caller
            self._thread = ThreadPoolExecutor(1, "locas-w8a8")
            self._thread.submit(_use_one_thread).result()
            torch.set_num_threads(threads)  # that also changed the default of new threads
        future = self._thread.submit(work)
        try:
            return future.result()
        finally:
            wait([future])  # after Ctrl-C, so that the caller gets its caches back whole

    @torch.no_grad()
    def run_batch(self, streams: Sequence[Stream]) -> list[Tensor]:
        """Each stream's final states, in float32. Its cache must have room for its tokens.

        Streams of one token share a pass, and any other has its own.
        """
        order = sorted(range(len(streams)), key=lambda index: len(streams[index].ids) > 1)
        together = sum(len(stream.ids) == 1 for stream in streams)
        longest = max(len(stream.cache) + len(stream.ids) for stream in streams)
        rows = self._pool.arrange([streams[index].cache for index in order], together, longest)
        by_row = [index for _, index in sorted(zip(rows, order, strict=True))]
        groups = [range(together), *(range(row, row + 1) for row in range(together, len(rows)))]
        states: dict[int, Tensor] = {}
        for group in filter(None, groups):
            members = by_row[group.start : group.stop]
            results = self._forward([streams[index] for index in members], group)
            states.update(zip(members, results, strict=True))
        return [states[index] for index in range(len(streams))]

    def logits(self, hidden: Tensor) -> Tensor:
        (logits,) = self.weights.sessions.head.run(None, {"hidden": hidden.numpy()})
        return torch.from_numpy(logits)

    @torch.no_grad()
    def run_lower(self, ids: Tensor, cache: KVCache) -> Tensor:
        """Extend the cache's layers under `weights.split`, with no memory in them, and return the
        residual that follows: (tokens, hidden). The cache's old tensors are not changed."""
        cache.own()
        layers, end = range(self.weights.split), len(cache) + len(ids)
        inputs = slot_inputs([None], layers, self._model.config.hidden_size)
        inputs |= self._tables(min(cache.size, max_context_length(self._model.config)))
        empty = torch.empty(1, self._heads, 0, self._size)
        cached = [(kind, layer) for kind in _KINDS for layer in layers]
        for kind, layer in cached:
            inputs[f"cached_{kind}.{layer}"] = getattr(cache, kind).get(layer, empty).float()
        arrays = {name: tensor.contiguous().numpy() for name, tensor in inputs.items()}
        arrays |= {"residual": self._embed(ids), **_positions(len(ids), [end])}
        names = [f"new_{kind}.{layer}" for kind, layer in cached]
        residual, *extended = self.weights.sessions.lower.run(["output", *names], arrays)
        for (kind, layer), array in zip(cached, extended, strict=True):
            getattr(cache, kind)[layer] = torch.from_numpy(array)
        return torch.from_numpy(residual)

    def _forward(self, streams: Sequence[Stream], rows: range) -> Sequence[Tensor]:
        ends = [len(stream.cache) + len(stream.ids) for stream in streams]
        positions = _positions(len(streams[0].ids), ends)
        residual = self._embed(torch.cat([stream.ids for stream in streams]))
        bindings = self._bind([stream.adapter for stream in streams], rows)
        for session, binding in zip(self.weights.sessions, bindings, strict=False):
            for name, array in (positions | {"residual": residual}).items():
                binding.bind_cpu_input(name, array)
            output, ffn_input = torch.empty(2, *residual.shape, dtype=torch.float32)
            _bind_all(binding.bind_output, {"output": output, "ffn_input": ffn_input})
            session.run_with_iobinding(binding)
            residual = output.numpy()
        for stream, row, end in zip(streams, rows, ends, strict=True):
            self._pool.lend(stream.cache, row, end)
        # The last layer may have many slots, and the adapter skips those that can't fire.
        for adapter in dict.fromkeys(stream.adapter for stream in streams if stream.adapter):
            own = [stream.adapter is adapter for stream in streams]
            at = slice(None) if all(own) else torch.tensor(own)
            if (added := adapter(self.weights.depth - 1, ffn_input[at])) is not None:
                output[at] += added
        norm: Any = self._base.norm
        hidden = rms_norm(output, norm.weight.shape, norm.weight.float(), norm.variance_epsilon)
        return hidden.chunk(len(streams))

    def _embed(self, ids: Tensor) -> Any:
        return self._model.get_input_embeddings()(ids).float().numpy()

    def _bind(self, adapters: Sequence[Any], rows: range) -> list[Any]:
        buffer = self._pool.buffer
        versions = [adapter and adapter.version for adapter in adapters]
        key = (versions, rows, buffer.data_ptr(), buffer.shape)
        if self._bound and self._bound.key == key:
            return self._bound.of_sessions
        inputs = slot_inputs(
            adapters, range(self.weights.depth - 1), self._model.config.hidden_size
        )
        inputs |= self._tables(self._pool.capacity)
        outputs = {}
        for kind, layers in zip(_KINDS, buffer[:, :, rows.start : rows.stop], strict=True):
            for layer, tensor in enumerate(layers):
                inputs[f"cached_{kind}.{layer}"] = outputs[f"new_{kind}.{layer}"] = tensor
        bindings = []
        for session in self.weights.sessions[:2]:
            bindings.append(binding := session.io_binding())
            for bind, tensors, wanted in (
                (binding.bind_input, inputs, session.get_inputs()),
                (binding.bind_output, outputs, session.get_outputs()),
            ):
                _bind_all(bind, {e.name: tensors[e.name] for e in wanted if e.name in tensors})
        self._bound = _Bindings(key, bindings, list(inputs.values()))
        return bindings


def _use_one_thread() -> None:
    torch.get_num_threads()  # a thread's first call sets its count, and would undo the next line
    torch.set_num_threads(1)


def _rope_tables(rotary: torch.nn.Module, positions: int) -> dict[str, Tensor]:
    tables = rotary(torch.zeros(1, dtype=torch.float32), torch.arange(positions)[None])
    cos, sin = (table[0].chunk(2, dim=1)[0].contiguous() for table in tables)
    return {"cos": cos, "sin": sin}


def _positions(tokens: int, ends: Sequence[int]) -> dict[str, Any]:
    return {
        "shape": np.array([len(ends), tokens, -1], np.int64),
        "last": np.array(ends, np.int32) - 1,
        "length": np.array(max(ends), np.int32),
    }


def _bind_all(bind: Any, tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        bind(name, "cpu", 0, np.float32, tuple(tensor.shape), tensor.data_ptr())
