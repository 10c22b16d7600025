"""All of a user's memories: their names, their locks, and making and removing their folders."""

import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from locas import scratch
from locas.atomic import PRIVATE_FOLDER, lock, make_private, replace, sync_folder
from locas.errors import BusyError, LocasError, StorageError
from locas.store import CATALOGUE

if TYPE_CHECKING:
    from filelock import AcquireReturnProxy, BaseFileLock

    from locas.store.history import Summary
    from locas.store.memory_dir import MemoryDir

_PRIVATE = ("memories", "locks", "keys.json", "results", "bench")
_GIVE_WAY_SECONDS = 60.0  # the longest wait for a background writer to stop
_POLL_SECONDS = 0.05
_NAME = re.compile(r"\w(?:[\w.-]{0,58}[\w-])?")  # 60 characters fit a file name in any script
_calls: dict[Path, str] = {}  # by folder, a random id for its outermost `writing` block


class Store:
    """The store at `LOCAS_HOME`, or in the platform's data folder."""

    def __init__(self, path: Path | None = None) -> None:
        chosen = path or os.environ.get("LOCAS_HOME") or platformdirs.user_data_dir("locas", False)
        self.path = Path(chosen).expanduser().absolute()
        self._memories = self.path / "memories"

    def names(self) -> list[str]:
        found = (path.parent.name for path in self._memories.glob(f"*/{CATALOGUE}"))
        return sorted(name for name in found if _NAME.fullmatch(name))

    def exists(self, name: str) -> bool:
        return (self._path(name) / CATALOGUE).exists()

    def folder(self, name: str) -> "MemoryDir":
        if not self.exists(name):
            raise LocasError(
                f"There is no memory named {name}. `locas list` shows those there are, "
                f"and `locas read {name} FILE` starts one."
            )
        make_private(self._memories)
        return _memory_dir(self._path(name), _calls.get(self._path(name), ""))

    def has_work(self, name: str) -> bool:
        """Whether a source is waiting to be learned, or a forget to be finished. A damaged or
        missing memory has no work."""
        with suppress(LocasError):
            folder = self.folder(name)
            waiting = (each.queued or each.pending for each in folder.catalogue.sources())
            return any(waiting) or folder.needs_scrub()
        return False

    @contextmanager
    def writing(self, name: str) -> Iterator[None]:
        """Hold the write lock of `name`. It is reentrant, and is freed if the process dies."""
        try:
            self.make_private(name)
            held = self._acquire(name)
        except TimeoutError as error:
            raise BusyError(
                f"{name} is being written by another process. Try again when that has finished."
            ) from error
        except OSError as error:
            raise StorageError(f"Can't write to {self.path}: {error.strerror}.") from error
        with held as own:
            if own.lock_counter == 1:
                _calls[self._path(name)] = secrets.token_hex(8)
                for marker in ("background", "wanted"):
                    self._lock_path(name, marker).unlink(missing_ok=True)
            yield

    @contextmanager
    def giving_way(self, name: str) -> Iterator[Callable[[], bool]]:
        """Inside `writing`, have other writers wait for the lock, where they would be refused.
        Yield a function that says whether one is waiting, in which case the block should end."""
        wanted, checked = self._lock_path(name, "wanted"), time.monotonic()

        def is_wanted() -> bool:
            nonlocal checked
            if time.monotonic() - checked < _POLL_SECONDS:
                return False
            checked = time.monotonic()
            return wanted.exists()

        (marker := self._lock_path(name, "background")).touch()
        try:
            yield is_wanted
        finally:
            marker.unlink(missing_ok=True)

    def make_private(self, name: str) -> None:
        """Create the store if need be, and close a memory to other users. `LOCAS_HOME` itself may
        be a folder that holds more, so its mode is left as it is."""
        folder = self._path(name)
        self.path.mkdir(mode=PRIVATE_FOLDER, parents=True, exist_ok=True)
        for path in (self._memories, self.path / "locks"):
            path.mkdir(mode=PRIVATE_FOLDER, exist_ok=True)
        for path in (*map(self.path.joinpath, _PRIVATE), folder, *folder.glob("*")):
            make_private(path)

    def _acquire(self, name: str) -> "AcquireReturnProxy[BaseFileLock]":
        own, began = lock(self._lock_path(name, "lock"), wait=False), time.monotonic()
        deadline = began
        while True:
            try:
                return own.acquire()
            except TimeoutError:
                if self._lock_path(name, "background").exists():
                    self._lock_path(name, "wanted").touch()
                    deadline = began + _GIVE_WAY_SECONDS
                if time.monotonic() >= deadline:
                    raise
            time.sleep(_POLL_SECONDS)

    def _lock_path(self, name: str, suffix: str) -> Path:
        return self.path / "locks" / f"{self._path(name).name}.{suffix}"

    def create(self, name: str, weights: bytes, summary: "Summary") -> None:
        with self.creating(name, weights, summary):
            pass

    @contextmanager
    def creating(self, name: str, weights: bytes, summary: "Summary") -> Iterator["MemoryDir"]:
        """Yield a new memory's folder. The memory exists only if the block succeeds."""
        with self.building(name) as path:
            folder = _memory_dir(path, _calls[self._path(name)])
            folder.initialise(weights, summary)
            yield folder

    def copy(self, name: str, new_name: str) -> None:
        original = self.folder(name)
        with self.building(new_name) as path:
            original.copy_to(path)

    def remove(self, name: str) -> None:
        folder = self.folder(name)
        with self.writing(name), self._scratch(name) as path:
            replace(folder.path, path)

    def clear_leftovers(self) -> None:
        """Delete the hidden folders that interrupted copies and removals left, and the temporary
        files of every process that was killed."""
        scratch.sweep()
        for path in self._memories.glob(".*"):
            with suppress(LocasError), self.writing(path.name[1:]):
                shutil.rmtree(path, ignore_errors=True)

    def check_free(self, name: str) -> None:
        if self.exists(name):
            raise LocasError(
                f"A memory named {name} already exists. Choose another name, "
                f"or remove it first with `locas rm {name}`."
            )

    @contextmanager
    def building(self, name: str) -> Iterator[Path]:
        """Yield a hidden folder, which is renamed to `name` if the block succeeds."""
        with self.writing(name), self._scratch(name) as path:
            self.check_free(name)
            path.mkdir(mode=PRIVATE_FOLDER)
            yield path
            replace(path, self._path(name))
            sync_folder(self._memories)

    @contextmanager
    def _scratch(self, name: str) -> Iterator[Path]:
        path = self._memories / f".{name}"
        shutil.rmtree(path, ignore_errors=True)
        try:
            yield path
        except OSError as error:
            raise StorageError(f"Can't write to {self._memories}: {error.strerror}.") from error
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def _path(self, name: str) -> Path:
        if not _NAME.fullmatch(name):
            raise LocasError(
                f"{name!r} can't be a memory's name. Use up to 60 letters, digits, '_', '-' "
                "and '.', and start with a letter or digit."
            )
        return self._memories / name


def _memory_dir(path: Path, call: str) -> "MemoryDir":
    from locas.store.memory_dir import MemoryDir  # here, since `locas ask` starts faster without it

    return MemoryDir(path, call)
