"""Prefix caching: a chat's next turn starts from the KV cache of its earlier ones."""

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import torch

from locas.backbone.backbone import Adapter, Backbone
from locas.backbone.kv_cache import KVCache
from locas.backbone.shared_prefix import common_prefix_length
from locas.generate.generation import DecodeState, Sampling, step
from locas.generate.turns import probe_positions, without_direct
from locas.memory.slots import Memory

MAX_BYTES = 2**29  # of all the kept caches. The latest is kept whatever its size.
_MAX_RERUN_TOKENS = 256  # of a reply, so that running it again doesn't stall other replies


@dataclass(eq=False)
class ChatCache:
    """The KV cache of one turn, with all that its content depends on."""

    owner: Hashable
    version: Hashable
    ids: list[int]  # the prompt, and once it is kept, the cached tokens
    cache: KVCache
    earlier: int  # the tokens of the turns before the last
    kept_at: float = field(default=0.0, init=False)


class PrefixCache:
    """Keeps finished turns' KV caches, each for one owner and one version of one memory.

    A chat's first turn never reuses one, so its answer doesn't depend on earlier requests.
    `begin` and `keep` run the backbone, and belong to one thread. Any thread may `drop`.
    """

    def __init__(self, backbone: Backbone, max_bytes: int = MAX_BYTES) -> None:
        self._backbone, self._max_bytes = backbone, max_bytes
        self._kept: list[ChatCache] = []  # the least recently used first
        self._lock = threading.Lock()

    def begin(self, owner: Hashable, adapter: Adapter | None, prompt: list[int]) -> ChatCache:
        """A cache for this prompt, which already holds its first `len(cache)` tokens."""
        backbone, probes = self._backbone, probe_positions(self._backbone.tokens, prompt)
        cache, earlier = backbone.new_cache(backbone.context_length), sum(probes[-2:-1])
        turn = ChatCache(owner, _version(adapter), prompt, cache, earlier)
        if not earlier or owner is None or not backbone.snapshot.matches():
            return turn
        with self._lock:
            own = [k for k in self._kept if (k.owner, k.version) == (owner, turn.version)]
            # The last probe is where direct slots fire, so it is always run.
            shared = {kept: _shared(kept, prompt[: probes[-1]]) for kept in own}
            best = max(shared, key=shared.__getitem__, default=None)
            if best is None or not shared[best]:
                return turn
            if shared[best] > best.earlier:  # it is this chat's, and not one that starts alike
                self._kept.remove(best)
                turn.cache = best.cache
                turn.cache.truncate(shared[best])
            else:
                turn.cache = best.cache.prefix(shared[best])
        return turn

    @torch.no_grad()
    def keep(self, turn: ChatCache, adapter: Adapter | None, reply: Sequence[int]) -> None:
        """Keep the cache of a turn that has ended, unless its memory changed meanwhile."""
        ids, cache, backbone = [*turn.ids, *reply], turn.cache, self._backbone
        probes = probe_positions(backbone.tokens, turn.ids)
        if turn.owner is None or not probes or len(ids) > cache.size:
            return
        if _version(adapter) != turn.version or not backbone.snapshot.matches():
            return
        if (plain := without_direct(adapter)) is not adapter and len(cache) > probes[-1]:
            # The next turn needs this reply without direct slots. If the chat has gone on before,
            # it is run now, while the user reads.
            cache.truncate(probes[-1])
            if turn.earlier:
                rerun = DecodeState(ids[len(cache) :], Sampling(0), ())
                step(backbone, {rerun: (cache, plain)}, _MAX_RERUN_TOKENS)
        turn.ids, turn.kept_at = ids[: len(cache)], time.monotonic()
        with self._lock:
            self._kept.append(turn)
            while len(self._kept) > 1 and sum(k.cache.bytes for k in self._kept) > self._max_bytes:
                del self._kept[0]

    def drop(self, unwanted: Callable[[ChatCache], bool] = lambda _: True) -> None:
        with self._lock:
            self._kept = [kept for kept in self._kept if not unwanted(kept)]


def _version(adapter: Adapter | None) -> Hashable:
    """Direct slots are left out, as they are from every token that is kept."""
    plain = without_direct(adapter)
    return plain.version if isinstance(plain, Memory) else plain and object()


def _shared(kept: ChatCache, ids: list[int]) -> int:
    """How many of the kept tokens can be used. A recurrent state is used whole, or not at all."""
    count = common_prefix_length([[*kept.ids, -1], [*ids, -1]])
    return 0 if kept.cache.recurrent and count < len(kept.ids) else count
