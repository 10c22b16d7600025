"""The sources of a memory that is not stored, kept in RAM for retrieval and study."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from locas.learn.reading import Progress, Reading, Report
from locas.sources.excerpts import Places
from locas.sources.shelf import Shelf
from locas.store.catalogue import RamCatalogue


class Unstored:
    def __init__(self) -> None:
        self._catalogue = RamCatalogue()
        self.shelf: Shelf = self._catalogue.shelf

    def read(
        self,
        pieces: Iterable[str],
        about: tuple[str, str | None, Places],
        reading: Reading,
        limit: int | None,
        progress: Callable[[Progress], None] | None,
    ) -> Report:
        """Text is kept as it is taken, since `pieces` may never end. `about` is its name, its
        date and its places."""
        taken: list[str] = []

        def noted() -> Iterator[str]:
            for piece in pieces:
                taken.append(piece)
                yield piece

        finished = False
        try:
            report = reading.run(reading.backbone.tokens.stream(noted()), limit, progress)
            finished = reading.place != limit
        finally:
            if reading.place:
                source = self._catalogue.accept(taken, *about)
                if reading.place >= source.tokens:
                    self._catalogue.record(replace(source, tokens=reading.place, finished=finished))
        return report

    def learned(self, drilled: Sequence[int]) -> None:
        self._catalogue.record(None, drilled)
