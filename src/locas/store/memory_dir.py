"""One memory's folder. Files are written and synced before the catalogue points to them."""

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from locas.atomic import lock, write_whole
from locas.errors import LocasError, StorageError
from locas.store import CATALOGUE, erasure, snapshots
from locas.store.catalogue import Catalogue, Source
from locas.store.database import Database
from locas.store.history import ORIGIN, Change, History, Summary, Version

WORKSHOP = "workshop"  # the subfolder for the staging copy of a forget or rebuild


class MemoryDir:
    """Any process may read the folder or accept a source. Other changes need the write lock."""

    def __init__(self, path: Path, call: str = "") -> None:
        """`call` identifies one command, of whose commits only the last is kept."""
        self.path, self.call = path, call
        self.database = Database(path / CATALOGUE)
        self.catalogue, self.history = Catalogue(self.database), History(self.database)

    def weights(self) -> tuple[Version, bytes]:
        """The current version and its memory file."""
        version = self.history.current()
        while True:
            try:
                return version, self.weights_of(version.id)
            except LocasError:
                # A writer may have moved on between our two reads.
                stale, version = version, self.history.current()
                if version == stale:
                    raise

    def weights_id(self) -> object:
        """Identifies the current weights. Version numbers can't: a recreated memory reuses them."""
        with suppress(FileNotFoundError):
            stat = (path := self.weights_path(self.history.current().id)).stat()
            return path, stat.st_ino, stat.st_mtime_ns
        return object()  # a writer has just replaced the file, so this equals no other value

    def weights_files(self) -> set[Path]:
        """The kept versions' files, found without opening the catalogue."""
        return set(self.path.glob("weights-*.locas"))

    def weights_of(self, number: int) -> bytes:
        try:
            return self.weights_path(number).read_bytes()
        except FileNotFoundError as error:
            raise LocasError(
                f"{self.path.name} is damaged: {error.filename} is missing. "
                f"`locas check {self.path.name}` says how to repair it."
            ) from error

    def resume_state(self, source: Source) -> bytes | None:
        """The resume file of a read of `source`, if that read made the current version."""
        version = self.history.current()
        path = self._resume_path(version.id)
        return path.read_bytes() if version.source == source.id and path.exists() else None

    def initialise(self, weights: bytes, summary: Summary) -> None:
        self.database.create()
        write_whole(self.weights_path(1), weights, private=True)
        self.history.add(Version(1, "", None, "created", summary), ORIGIN, None)

    def commit(
        self,
        weights: bytes,
        summary: Summary,
        event: str,
        change: Change | None = None,
        *,
        source: int | None = None,
        resume: bytes | None = None,
    ) -> None:
        """Write a new version's files, then make it current and apply `change` in one
        transaction."""
        number = self.history.current().id + 1
        try:
            write_whole(self.weights_path(number), weights, private=True)
            if resume is not None:
                write_whole(self._resume_path(number), resume, private=True)
            self.history.add(Version(number, "", source, event, summary), self.call, change)
            shutil.rmtree(self.path / WORKSHOP, ignore_errors=True)  # a staging copy is out of date
        finally:
            with suppress(LocasError):  # the next read sweeps again
                self.sweep()

    def roll_back(self, number: int) -> None:
        """Restore a version as a new version, so that the rollback can itself be undone."""
        state = self.history.state(number)

        def restore(database: Connection) -> None:
            snapshots.renew_latest(database)  # with what was accepted since it was made
            snapshots.restore(database, state)

        summary = next(each.summary for each in self.history.kept() if each.id == number)
        self.commit(self.weights_of(number), summary, f"rollback to {number}", restore)

    def copy_to(self, path: Path) -> list[int]:
        """Fill `path` with the catalogue and its versions, even while a writer is at work. Earlier
        versions whose files are missing are left out, and returned."""
        copy = MemoryDir(path)
        while True:
            copy.database.replace_with(self.database)
            kept = copy.history.kept()
            if copy._take_weights(self) or kept == self.history.kept():  # or else a writer moved on
                break
        if missing := [each.id for each in kept if not copy.weights_path(each.id).exists()]:
            self.weights_of(kept[-1].id)  # raises if the current version is among them
            copy.history.stop_keeping(missing)
        copy.sweep()
        return missing

    def stamp(self) -> str:
        """A value that changes whenever a version is made or a source is accepted."""
        sources = [(each.id, each.active, each.pinned) for each in self.catalogue.sources(True)]
        with self.database.connect() as database:
            rows = database.execute("SELECT id FROM names WHERE current AND NOT unresolved")
            names = "".join(f" {row}" for (row,) in rows)
        return f"{self.history.current().id} {sources}{names}"

    def adopt(self, other: "MemoryDir", stamp: str) -> None:
        """Atomically take the contents of `other`, a changed copy of this folder as of `stamp`."""
        if not self._take_weights(other, after=self.history.current().id):
            raise LocasError(f"The working copy of {self.path.name} has lost a file. Try again.")
        with other.database.connect("write") as database:
            erasure.begin(database, [erasure.SCRUB])
        with self.accepting():
            if self.stamp() != stamp:
                raise LocasError(f"{self.path.name} was given more meanwhile. Try again.")
            self.database.replace_with(other.database)
        self.scrub()

    @contextmanager
    def accepting(self) -> Iterator[None]:
        """The lock for adding a source without the write lock, so that `adopt` can't lose it."""
        with lock(self.path.parent.parent / "locks" / f"{self.path.name}.accepting"):
            yield

    def scrub(self) -> None:
        """Erase every remaining byte of deleted data."""
        shutil.rmtree(self.path / WORKSHOP, ignore_errors=True)
        self.sweep()
        if left := next(iter([*self._unused(), *self.path.glob(WORKSHOP)]), None):
            raise StorageError(f"Can't delete {left}. Close whatever has it open, and try again.")
        self.database.scrub()
        with self.database.connect("write") as database:
            erasure.finish(database, [erasure.SCRUB])

    def needs_scrub(self) -> bool:
        """Whether a forget was killed after its commit."""
        with self.database.connect() as database:
            return erasure.is_unfinished(database, erasure.SCRUB)

    def recover(self) -> None:
        """Delete what a killed writer left, and finish the erasure that it had committed."""
        if self.needs_scrub():
            self.scrub()
        else:
            self.sweep()

    def sweep(self) -> None:
        """Delete the versions that aren't kept, and the files that were never completed."""
        for path in self._unused():
            with suppress(OSError):  # Windows refuses while a reader has it open
                path.unlink()

    def _unused(self) -> set[Path]:
        kept = self.history.kept()
        keep = {self._resume_path(kept[-1].id), *(self.weights_path(each.id) for each in kept)}
        patterns = "weights-*.locas", "resume-*.safetensors", ".*.partial"
        return {path for pattern in patterns for path in self.path.glob(pattern)} - keep

    def weights_path(self, number: int) -> Path:
        return self.path / f"weights-{number}.locas"

    def _take_weights(self, other: "MemoryDir", after: int | None = None) -> bool:
        """Copy `other`'s weights files: its versions past `after`, or else those that we list.
        Return whether it had them all."""
        complete = True
        for version in (self if after is None else other).history.kept():
            if version.id > (after or 0):
                try:
                    weights = other.weights_path(version.id).read_bytes()
                except FileNotFoundError:
                    complete = False
                else:
                    write_whole(self.weights_path(version.id), weights, private=True)
        return complete

    def _resume_path(self, number: int) -> Path:
        return self.path / f"resume-{number}.safetensors"


def describe(folder: MemoryDir) -> dict[str, Any]:
    """A memory's description for `show` and the server, made without opening its weights."""
    version = folder.history.current()
    return {
        "name": folder.path.name,
        **asdict(version.summary),
        "updated": version.created,
        "path": str(folder.path),
        "sources": [describe_source(source) for source in folder.catalogue.sources()],
    }


def describe_source(source: Source) -> dict[str, Any]:
    return {
        "id": source.id,
        "name": source.name,
        "date": source.date,
        "added": source.added,
        "tokens": source.tokens,
        "perplexity": math.exp(source.loss / (source.tokens - 1)) if source.tokens > 1 else None,
        "finished": source.finished,
        "pinned": source.pinned,
        "queued": source.queued,
    }
