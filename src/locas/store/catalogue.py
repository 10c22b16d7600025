"""A memory's sources: their text, and how far each has been learned."""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from difflib import get_close_matches
from pathlib import PurePath
from sqlite3 import Connection
from typing import Any

from locas.errors import LocasError
from locas.sources.excerpts import Places
from locas.sources.shelf import GIVEN, Drill
from locas.sources.turns import Turn, sittings
from locas.store import index, shelf
from locas.store.database import Database
from locas.store.snapshots import WHOLE

_PASSAGE = 2**14  # characters in a row of `passages`
_SOURCE = (
    "SELECT id, name, date, added, tokens, loss, goal, finished, active, pinned, queued "
    "FROM sources"
)
_AMONG = "IN (SELECT value FROM json_each(?))"


@dataclass(frozen=True)
class Label:
    """What is known of a text besides its words."""

    name: str
    date: str | None = None
    places: Places = ()
    replaces: bool = False  # whether it is the new version of any source with that name
    queued: bool = False  # whether it waits to be read and studied


@dataclass(frozen=True)
class Source:
    id: int
    name: str
    date: str | None
    added: str
    tokens: int  # learned so far
    loss: float  # summed over those tokens
    goal: int  # the tokens that are owed, counted from its start
    finished: bool
    active: bool  # and not replaced or rolled back
    pinned: bool
    queued: bool

    @property
    def owed(self) -> bool:
        """Whether some of it waits to be read."""
        return not self.finished and self.goal > self.tokens


class Catalogue:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.shelf = shelf.SqlShelf(database)

    def sources(self, inactive: bool = False) -> list[Source]:
        with self.database.connect() as database:
            rows = database.execute(f"{_SOURCE} WHERE active OR ? ORDER BY id", (inactive,))
            return [_source(row) for row in rows]

    def named(self, name: str) -> list[int]:
        """The sources with that name or path, and their earlier versions."""
        sources = self.sources(inactive=True)
        if not sources:
            raise LocasError("The memory has no sources. One that came from a file never has.")
        found = [each.id for each in sources if each.name == name] or [
            each.id for each in sources if name and PurePath(each.name) == PurePath(name)
        ]
        if not found:
            names = list(dict.fromkeys(each.name for each in sources))
            likely = get_close_matches(name, names, 5, 0)
            raise LocasError(
                f"There is no source named {name!r}. The nearest: {', '.join(likely)}."
            )
        return found

    def text(self, source: int) -> Iterator[str]:
        """A source's text. No transaction stays open between pieces."""
        position = 0
        while True:
            with self.database.connect() as database:
                row = database.execute(
                    "SELECT text FROM passages WHERE source = ? AND position = ?",
                    (source, position),
                ).fetchone()
            if row is None:
                return
            yield row[0]
            position += len(row[0])

    def accept(self, pieces: Iterable[str], label: Label) -> Source:
        """Keep a source's text. Text that is already here, under any name, is that source."""
        with self.database.connect("write") as database:
            return _accept(database, pieces, label)

    def accept_turns(self, turns: Sequence[Turn], name: str, queued: bool) -> list[Source]:
        """Keep the turns that are new, as a source for each conversation on each day."""
        with self.database.connect("write") as database:
            database.execute("BEGIN IMMEDIATE")
            seen = (
                "SELECT 1 FROM turns LEFT JOIN sources ON id = source "
                "WHERE turns.digest = ? AND (active OR source IS NULL)"
            )
            new = [
                t for t in turns if t.fresh or not database.execute(seen, (t.digest,)).fetchone()
            ]
            accepted = []
            for sitting in sittings(new):
                label = Label(name, sitting.date, sitting.places, queued=queued)
                accepted.append(source := _accept(database, [sitting.text], label))
                database.execute("UPDATE sources SET goal = ? WHERE id = ?", (WHOLE, source.id))
                # A live turn's digest outlasts its source, or a resent history would undo a forget.
                owners = [(t.digest, None if t.live else source.id) for t in sitting.turns]
                database.executemany("INSERT OR REPLACE INTO turns VALUES (?, ?)", owners)
            return accepted

    def accept_examples(self, drills: Sequence[Drill], label: Label) -> None:
        """The user's own drills are a source too, with nothing to read."""
        digest = hashlib.sha256(json.dumps([(d.messages, d.reply) for d in drills]).encode())
        with self.database.connect("write") as database:
            new = _insert(database, label)
            if (number := _settle(database, new, digest.hexdigest())) == new:
                for count, drill in enumerate(drills, 1):
                    text = f"{drill.messages[-1]['content']}\n{drill.reply}"
                    excerpt = index.add_excerpt(database, new, f"example {count}", text)
                    shelf.add_drills(database, excerpt, 0, GIVEN, [drill])
                database.execute("UPDATE sources SET finished = 1 WHERE id = ?", (new,))
            _supersede(database, number, label)

    def set_pinned(self, sources: Collection[int], pinned: bool) -> None:
        self._set("pinned", pinned, sources)

    def set_queued(self, sources: Collection[int], queued: bool) -> None:
        self._set("queued", queued, sources)

    def _set(self, column: str, value: bool, sources: Collection[int]) -> None:
        with self.database.connect("write") as database:
            among = json.dumps(list(sources))
            database.execute(f"UPDATE sources SET {column} = ? WHERE id {_AMONG}", (value, among))


def record(database: Connection, source: Source | None, drilled: Sequence[int]) -> None:
    """What a new version has learned: `source` so far, or one more pass over each drill."""
    if source is not None:
        database.execute(
            "UPDATE sources SET tokens = ?, loss = ?, finished = ? WHERE id = ?",
            (source.tokens, source.loss, source.finished, source.id),
        )
    database.executemany("UPDATE drills SET passes = passes + 1 WHERE id = ?", zip(drilled))


def delete(database: Connection, sources: Collection[int]) -> None:
    among = (json.dumps(list(sources)),)
    excerpts = f"SELECT id FROM excerpts WHERE source {_AMONG}"
    database.execute(f"DELETE FROM drills WHERE excerpt IN ({excerpts})", among)
    for table in ("excerpts", "passages", "turns"):
        database.execute(f"DELETE FROM {table} WHERE source {_AMONG}", among)
    database.execute(f"DELETE FROM sources WHERE id {_AMONG}", among)
    index.rebuild(database)


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _accept(database: Connection, pieces: Iterable[str], label: Label) -> Source:
    new, hashed, position = _insert(database, label), hashlib.sha256(), 0
    for passage in _passages(pieces):
        database.execute("INSERT INTO passages VALUES (?, ?, ?)", (new, position, passage))
        hashed.update(passage.encode())
        position += len(passage)
    if (number := _settle(database, new, hashed.hexdigest())) == new:
        index.add_source(database, new, label.places)
    _supersede(database, number, label)
    if label.queued:
        queue = "UPDATE sources SET queued = 1, goal = ? WHERE id = ? AND NOT finished"
        database.execute(queue, (WHOLE, number))
    return _source(database.execute(f"{_SOURCE} WHERE id = ?", (number,)).fetchone())


def _insert(database: Connection, label: Label) -> int:
    number: Any = database.execute(
        "INSERT INTO sources (name, date, added) VALUES (?, ?, ?)", (label.name, label.date, now())
    ).lastrowid
    return int(number)


def _settle(database: Connection, new: int, digest: str) -> int:
    """The source with that digest: one that was already here, or else the new one."""
    known = database.execute(
        "SELECT id, active FROM sources WHERE digest = ?", (digest,)
    ).fetchone()
    if known is None:
        database.execute("UPDATE sources SET digest = ? WHERE id = ?", (digest, new))
        return new
    database.execute("DELETE FROM passages WHERE source = ?", (new,))
    database.execute("DELETE FROM sources WHERE id = ?", (new,))
    number, active = known
    if not active:  # what replaced it has been trained over it since
        index.set_active(database, number, True)
        database.execute(
            "UPDATE drills SET passes = min(passes, 1) "
            "WHERE excerpt IN (SELECT id FROM excerpts WHERE source = ?)",
            (number,),
        )
    return int(number)


def _supersede(database: Connection, number: int, label: Label) -> None:
    """Older versions give way, and hand on their pin and the drills of unchanged excerpts."""
    older = "SELECT id, pinned FROM sources WHERE name = ? AND active AND id != ? AND ?"
    for old, pinned in database.execute(older, (label.name, number, label.replaces)).fetchall():
        index.set_active(database, old, False)
        database.execute("UPDATE sources SET pinned = pinned OR ? WHERE id = ?", (pinned, number))
        shelf.hand_on(database, old, number)


def _source(row: Any) -> Source:
    fields: list[Any] = [*row[:7], *map(bool, row[7:])]
    return Source(*fields)


def _passages(pieces: Iterable[str]) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        text = rest + piece
        whole = len(text) - len(text) % _PASSAGE
        yield from (text[start : start + _PASSAGE] for start in range(0, whole, _PASSAGE))
        rest = text[whole:]
    if rest:
        yield rest
