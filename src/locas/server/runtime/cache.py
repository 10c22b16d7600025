"""An LRU cache of stored memories, bounded in bytes."""

import threading
import time
from collections import OrderedDict
from dataclasses import dataclass

from locas.backbone.backbone import Backbone
from locas.memory.slots import Memory
from locas.model.arguments import check_fits
from locas.model.disk_storage import DiskStorage
from locas.store.store import Store


@dataclass
class _Entry:
    file_id: object
    memory: Memory
    last_used: float


class MemoryCache:
    """Cached memories are never modified, so a running reply keeps consistent weights."""

    def __init__(self, backbone: Backbone, store: Store, max_bytes: int) -> None:
        self._backbone, self._store, self._max_bytes = backbone, store, max_bytes
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._lock, self._loading = threading.Lock(), threading.Lock()

    @property
    def bytes(self) -> int:
        return sum(4 * entry.memory.parameters for entry in list(self._entries.values()))

    def get(self, name: str) -> Memory:
        """The memory's current version, reloaded if any process has written a newer one."""
        file_id = self._store.folder(name).weights_id()
        entry = self._entries.get(name)
        if entry is None or entry.file_id != file_id:
            with self._loading:  # one load at a time, without blocking cache hits
                memory = DiskStorage(name, self._store).current()
            check_fits(memory, self._backbone, name, "Serve it with its own model.")
            entry = _Entry(file_id, memory.to(self._backbone.device), 0)
        with self._lock:
            entry.last_used, self._entries[name] = time.monotonic(), entry
            self._entries.move_to_end(name)
            while self.bytes > self._max_bytes:
                self._entries.popitem(last=False)
            return entry.memory

    def evict(self, name: str) -> None:
        with self._lock:
            self._entries.pop(name, None)

    def evict_idle(self, seconds: float) -> None:
        for name, entry in list(self._entries.items()):
            if time.monotonic() - entry.last_used > seconds:
                self.evict(name)
