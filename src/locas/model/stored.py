"""Reading into a named memory, with checkpoints that the same call resumes from."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import islice

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from locas.errors import LocasError
from locas.learn.reading import Progress, Reading, Report
from locas.memory.file import serialise
from locas.memory.slots import Memory
from locas.sources.excerpts import Places
from locas.sources.shelf import Shelf
from locas.store.catalogue import Source, Summary
from locas.store.home import Home

CHECKPOINT_SECONDS = 20.0


class StoredMemory:
    """A name in the store. Its folder appears when the first source is accepted."""

    def __init__(self, name: str, home: Home | None = None) -> None:
        self.name = name
        self._home = home or Home()
        self._found = False

    def exists(self) -> bool:
        """A memory that was there and is gone is an error: writing would bring it back."""
        found = self._home.exists(self.name)
        if self._found and not found:
            raise LocasError(f"{self.name} was removed after it was opened.")
        self._found = found
        return found

    def writing(self) -> AbstractContextManager[None]:
        return self._home.writing(self.name)

    def current(self) -> Memory:
        _, content = self._home.folder(self.name).weights()
        return Memory.from_bytes(content, f"The memory {self.name}")

    def create(self, memory: Memory) -> None:
        self._home.create(self.name, memory.to_bytes(), _summary(memory))

    @property
    def shelf(self) -> Shelf | None:
        return self._home.folder(self.name).catalogue.shelf if self.exists() else None

    def accept(
        self, memory: Memory, pieces: Iterable[str], about: tuple[str, str | None, Places]
    ) -> Source:
        """Keep a source's text, under its name, date and places."""
        if self.exists():
            return self._home.folder(self.name).catalogue.accept(pieces, *about)
        with self._home.creating(self.name, memory.to_bytes(), _summary(memory)) as folder:
            source = folder.catalogue.accept(pieces, *about)
        self._found = True
        return source

    @contextmanager
    def studying(self, memory: Memory) -> Iterator[Callable[[Sequence[int]], None]]:
        """A function to give each step's drills to. The caller holds `writing`."""
        folder, saved = self._home.folder(self.name), time.monotonic()
        unsaved: list[int] = []

        def commit() -> None:
            nonlocal saved
            if unsaved:
                folder.commit(memory.to_bytes(), _summary(memory), drilled=unsaved)
            unsaved.clear()
            saved = time.monotonic()

        def learned(drilled: Sequence[int]) -> None:
            unsaved.extend(drilled)
            if time.monotonic() - saved >= CHECKPOINT_SECONDS:
                commit()

        yield learned
        commit()

    def read(
        self,
        memory: Memory,
        source: Source,
        reading: Reading,
        limit: int | None,
        progress: Callable[[Progress], None] | None,
    ) -> Report:
        """Read what is left of an accepted source. The caller holds `writing`."""
        folder = self._home.folder(self.name)
        folder.sweep()
        if source.finished or (limit is not None and limit < source.tokens):
            return Report(0, 0.0, [])
        ids = reading.backbone.tokens.stream(folder.catalogue.text(source.id))
        if limit == source.tokens:  # nothing to learn, but a kill may have kept it from ending
            if next(islice(ids, limit, None), None) is None:
                folder.commit(
                    memory.to_bytes(), _summary(memory), replace(source, finished=True), None
                )
            return Report(0, 0.0, [])
        if source.tokens:
            reading.resume(ids, source.tokens, _tensors(folder.resume_state(source)))
        saved = stepped = time.monotonic()

        def commit(finished: bool, resume: bytes | None) -> None:
            so_far = replace(
                source, tokens=reading.place, loss=source.loss + reading.loss, finished=finished
            )
            folder.commit(memory.to_bytes(), _summary(memory), so_far, resume)

        def after_chunk(now: Progress) -> None:
            nonlocal saved, stepped
            clock = time.monotonic()
            if clock + (clock - stepped) - saved >= CHECKPOINT_SECONDS:  # by the next chunk's end
                commit(False, serialise(reading.state()))
                saved = time.monotonic()
            if progress is not None:
                progress(now)
            stepped = time.monotonic()

        report = reading.run(ids, limit, after_chunk)
        commit(next(ids, None) is None, None)
        return report

    def return_to_end(self, reading: Reading) -> None:
        """Put a new `reading` where the memory's last one stopped, if it had one."""
        if not self.exists():
            return
        catalogue = self._home.folder(self.name).catalogue
        last = catalogue.last_read()
        for source in catalogue.sources():
            if source.id == last:
                ids = reading.backbone.tokens.stream(catalogue.text(source.id))
                reading.resume(ids, source.tokens, None)


def _summary(memory: Memory) -> Summary:
    return Summary(
        model=memory.model,
        preset=memory.recipe.name,
        kind=memory.kind,
        width=memory.width,
        layers=len(memory.layers),
        parameters=memory.parameters,
        tokens=memory.tokens,
    )


def _tensors(content: bytes | None) -> dict[str, Tensor] | None:
    """A damaged resume file costs only exactness: the place is in the catalogue."""
    try:
        return None if content is None else safetensors.torch.load(content)
    except SafetensorError:
        return None
