"""One preallocated buffer for a batch's KV caches, to which attention appends in place."""

import weakref
from collections.abc import Sequence

import torch

from locas.backbone.kv_cache import KVCache

_MIN_TOKENS = 512


class KVPool:
    """Each row of `buffer` holds one sequence, whose `KVCache` has views of that row.

    A cache is copied into a row when it first runs, and out only if its row is needed.
    """

    def __init__(self, layers: int, heads: int, head_size: int, context_length: int) -> None:
        # (keys and values, layers, rows, KV heads, tokens, head size)
        self.buffer = torch.empty(2, layers, 0, heads, 0, head_size)
        self._context_length = context_length
        self._owners: dict[int, weakref.ref[KVCache]] = {}

    @property
    def capacity(self) -> int:
        return self.buffer.shape[4]

    def arrange(self, caches: Sequence[KVCache], together: int, tokens: int) -> list[int]:
        """Give each cache a row with room for `tokens` in all, and return the rows.

        The first `together` caches get the first rows, in any order.
        """
        self._resize(len(caches), tokens)
        rows = [self._row_of(cache) for cache in caches]
        for group in (range(together), range(together, len(caches))):
            free = [row for row in group if row not in (rows[index] for index in group)]
            for index in group:
                if rows[index] not in group:
                    rows[index] = free.pop()
                    self._move(caches[index], rows[index])
        return rows

    def lend(self, cache: KVCache, row: int, tokens: int) -> None:
        """Make the first `tokens` of a row the cache's content."""
        cache.borrow(self.buffer[:, :, row : row + 1, :, :tokens])
        self._owners[row] = weakref.ref(cache)

    def _owner(self, row: int) -> KVCache | None:
        cache = self._owners[row]() if row in self._owners else None
        return cache if cache is not None and cache.borrowed else None

    def _row_of(self, cache: KVCache) -> int:
        return next((row for row in self._owners if self._owner(row) is cache), -1)

    def _vacate(self, row: int) -> None:
        if (owner := self._owner(row)) is not None:
            owner.own()

    def _move(self, cache: KVCache, row: int) -> None:
        self._vacate(row)
        self._owners = {each: ref for each, ref in self._owners.items() if ref() is not cache}
        for target, tensors in zip(self.buffer, (cache.keys, cache.values), strict=True):
            for layer, tensor in tensors.items():
                target[layer, row, :, : len(cache)] = tensor[0]
        self.lend(cache, row, len(cache))

    def _resize(self, rows: int, tokens: int) -> None:
        """Pages are mapped as they are written, so unused room costs no RAM."""
        tokens = min(max(_MIN_TOKENS, _power_of_two(tokens)), self._context_length)
        _, layers, old_rows, heads, _, size = self.buffer.shape
        if rows > old_rows or not tokens <= self.capacity <= 4 * tokens:
            for row in self._owners:
                self._vacate(row)
            shape = 2, layers, max(old_rows, _power_of_two(rows)), heads, tokens, size
            self.buffer = torch.empty(shape, dtype=torch.float32, device="cpu")
            self._owners = {}


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
