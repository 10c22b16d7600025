"""How retrieval and study see what a memory has read, whether that is in RAM or in the store."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from locas.sources.excerpts import Excerpt
from locas.sources.words import size

LETTERS_PER_SLOT = 20  # what a study slot in each layer is taken to hold

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Drill:
    """One thing to rehearse."""

    messages: Messages
    reply: str
    key: str = ""  # the words that a right answer contains
    held_out: bool = False  # for the self-test, and never trained on
    id: int = 0
    passes: int = 0  # times trained on


def load(drills: Iterable[Drill]) -> int:
    """What there is to hold: the letters in their distinct replies."""
    return sum(map(size, {drill.reply for drill in drills}))


@dataclass(frozen=True)
class Topic:
    """An excerpt that was read, and the effort that has gone into writing drills for it."""

    id: int
    excerpt: Excerpt
    effort: float
    writer: str


class Shelf(Protocol):
    def search(self, question: str, limit: int) -> list[Excerpt]:
        """The excerpts that bear on a question, best first. Often there are none."""

    def topics(self) -> list[Topic]: ...

    def drills(self) -> list[Drill]: ...

    def add_drills(self, topic: Topic | None, drills: Sequence[Drill]) -> None:
        """Keep those that are new, and record the topic's effort and writer. None is the user's."""
