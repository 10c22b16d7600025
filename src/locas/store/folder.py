"""One memory's folder. Files are written and synced before the catalogue points to them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from locas.durable import write_whole
from locas.errors import LocasError
from locas.store.catalogue import Catalogue, Source, Summary, Version

CATALOGUE = "catalogue.sqlite"


class Folder:
    """Anyone may read it at any time. `commit` and `sweep` are for the lock's holder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.catalogue = Catalogue(path / CATALOGUE)

    def weights(self) -> tuple[Version, bytes]:
        """The current version and its memory file."""
        version = self.catalogue.current()
        while True:
            try:
                return version, self._weights_path(version.id).read_bytes()
            except FileNotFoundError as error:
                # A writer may have moved on between our two reads.
                stale, version = version, self.catalogue.current()
                if version == stale:
                    raise LocasError(
                        f"{self.path.name} is damaged: {error.filename} is missing. "
                        "Remove it, then load a saved copy or read its sources again."
                    ) from error

    def resume_state(self, source: Source) -> bytes | None:
        """What the reading of `source` had in hand, if it made the current version."""
        version = self.catalogue.current()
        path = self._resume_path(version.id)
        return path.read_bytes() if version.source == source.id and path.exists() else None

    def initialise(self, weights: bytes, summary: Summary) -> None:
        self.catalogue.create()
        write_whole(self._weights_path(1), weights)
        self.catalogue.add_version(1, summary, None)

    def commit(
        self,
        weights: bytes,
        summary: Summary,
        source: Source | None = None,
        resume: bytes | None = None,
        drilled: Sequence[int] = (),
    ) -> None:
        """Move the weights on together with the place in `source`, or with the drills' passes."""
        number = self.catalogue.current().id + 1
        try:
            write_whole(self._weights_path(number), weights)
            if resume is not None:
                write_whole(self._resume_path(number), resume)
            self.catalogue.add_version(number, summary, source, drilled)
        finally:
            with suppress(LocasError):  # the next read sweeps again
                self.sweep()

    def copy_to(self, path: Path) -> None:
        """Fill `path` with one whole version, even while a writer is at work."""
        copy = Folder(path)
        while True:
            version, weights = self.weights()
            self.catalogue.copy_to(copy.catalogue.path)
            if copy.catalogue.current() == version:
                write_whole(copy._weights_path(version.id), weights)
                return

    def sweep(self) -> None:
        """Delete older versions, and whatever a killed writer left."""
        number = self.catalogue.current().id
        keep = {self._weights_path(number), self._resume_path(number)}
        for pattern in ("weights-*.locas", "resume-*.safetensors", ".*.partial"):
            for path in set(self.path.glob(pattern)) - keep:
                with suppress(OSError):  # Windows refuses while a reader has it open
                    path.unlink()

    def _weights_path(self, number: int) -> Path:
        return self.path / f"weights-{number}.locas"

    def _resume_path(self, number: int) -> Path:
        return self.path / f"resume-{number}.safetensors"
