"""A memory's SQLite file: its sources, their text, and which version of the weights is current."""

import hashlib
import json
import sqlite3
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from locas.errors import LocasError
from locas.sources.excerpts import Places
from locas.store import shelf

FORMAT_VERSION = 2
_PASSAGE = 2**14  # characters in a row of `passages`

# As in version 1. A new catalogue gets the rest as an old one does, from `_upgrade`.
_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE sources (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    name TEXT NOT NULL,
    date TEXT,
    added TEXT NOT NULL,
    digest TEXT UNIQUE,
    tokens INTEGER NOT NULL DEFAULT 0,
    loss REAL NOT NULL DEFAULT 0,
    finished INTEGER NOT NULL DEFAULT 0
);
CREATE TABLE passages (
    source INTEGER NOT NULL REFERENCES sources,
    position INTEGER NOT NULL,
    text TEXT NOT NULL,
    PRIMARY KEY (source, position)
);
CREATE TABLE versions (
    id INTEGER PRIMARY KEY,
    created TEXT NOT NULL,
    source INTEGER REFERENCES sources,
    summary TEXT NOT NULL
);
PRAGMA user_version = 1;
"""
_SOURCE = "SELECT id, name, date, added, tokens, loss, finished FROM sources"


@dataclass(frozen=True)
class Summary:
    """What `list` and `show` say of a version, without opening its weights."""

    model: str
    preset: str
    width: int
    layers: int
    parameters: int
    tokens: int
    kind: str = "glu"


@dataclass(frozen=True)
class Version:
    id: int
    created: str
    source: int | None  # the source whose reading made it
    summary: Summary


@dataclass(frozen=True)
class Source:
    id: int
    name: str
    date: str | None
    added: str
    tokens: int  # learned so far
    loss: float  # summed over those tokens
    finished: bool


class Catalogue:
    """Each method is one transaction on a connection of its own."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.shelf = shelf.SqlShelf(self._connect)

    def create(self) -> None:
        with self._connect("create") as database:
            database.executescript(_SCHEMA)
            _upgrade(database)

    def copy_to(self, path: Path) -> None:
        with self._connect() as database, closing(sqlite3.connect(path)) as copy:
            database.backup(copy)

    def current(self) -> Version:
        with self._connect() as database:
            *fields, summary = database.execute(
                "SELECT id, created, source, summary FROM versions ORDER BY id DESC LIMIT 1"
            ).fetchone()
        number, created, source = fields
        return Version(number, created, source, Summary(**json.loads(summary)))

    def last_read(self) -> int | None:
        """The source that the memory learned from last."""
        with self._connect() as database:
            row = database.execute(
                "SELECT source FROM versions WHERE source IS NOT NULL ORDER BY id DESC LIMIT 1"
            ).fetchone()
        return row[0] if row else None

    def sources(self) -> list[Source]:
        with self._connect() as database:
            return [_source(row) for row in database.execute(f"{_SOURCE} ORDER BY id")]

    def text(self, source: int) -> Iterator[str]:
        """A source's text. No transaction stays open between pieces."""
        position = 0
        while True:
            with self._connect() as database:
                row = database.execute(
                    "SELECT text FROM passages WHERE source = ? AND position = ?",
                    (source, position),
                ).fetchone()
            if row is None:
                return
            yield row[0]
            position += len(row[0])

    def accept(
        self, pieces: Iterable[str], name: str, date: str | None, places: Places = ()
    ) -> Source:
        """Keep a source's text. Text that is already here, under any name, is that source."""
        with self._connect("write") as database:
            new = database.execute(
                "INSERT INTO sources (name, date, added) VALUES (?, ?, ?)", (name, date, _now())
            ).lastrowid
            hashed, position = hashlib.sha256(), 0
            for passage in _passages(pieces):
                database.execute("INSERT INTO passages VALUES (?, ?, ?)", (new, position, passage))
                hashed.update(passage.encode())
                position += len(passage)
            digest = hashed.hexdigest()
            if database.execute("SELECT 1 FROM sources WHERE digest = ?", (digest,)).fetchone():
                database.rollback()
            else:
                database.execute("UPDATE sources SET digest = ? WHERE id = ?", (digest, new))
                _index(database, new, places)
            return _source(database.execute(f"{_SOURCE} WHERE digest = ?", (digest,)).fetchone())

    def add_version(
        self, number: int, summary: Summary, source: Source | None, drilled: Sequence[int] = ()
    ) -> None:
        """Make a version current, with what it learned: `source` so far, or passes over drills."""
        with self._connect("write") as database:
            _record(database, source, drilled)
            database.execute(
                "INSERT INTO versions VALUES (?, ?, ?, ?)",
                (number, _now(), source.id if source else None, json.dumps(asdict(summary))),
            )

    def _open(self, mode: str) -> sqlite3.Connection:
        """Even a reader makes files beside a WAL database, which a full disk refuses. With no
        log to replay, the database alone is whole, so a reader then takes it as it is."""
        uri = self.path.absolute().as_uri()
        address = f"{uri}?mode={'rwc' if mode == 'create' else 'rw'}"
        database = sqlite3.connect(address, uri=True, timeout=30)
        try:
            database.execute("PRAGMA user_version")
        except sqlite3.Error as error:
            database.close()
            log = Path(f"{self.path}-wal")
            if mode != "read" or not _no_room(error) or (log.exists() and log.stat().st_size):
                raise
            return sqlite3.connect(f"{uri}?immutable=1", uri=True)
        return database

    @contextmanager
    def _connect(
        self, mode: Literal["read", "write", "create"] = "read"
    ) -> Iterator[sqlite3.Connection]:
        try:
            with closing(self._open(mode)) as database, database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if version > FORMAT_VERSION:
                    raise LocasError(
                        f"{self.path.parent.name} was stored by a newer Locas (store format "
                        f"{version}; this one reads up to {FORMAT_VERSION}). Upgrade Locas."
                    )
                database.execute("PRAGMA synchronous = FULL")
                if 0 < version < FORMAT_VERSION:
                    _upgrade(database)
                yield database
        except sqlite3.Error as error:
            advice = " Check that the disk has room. Nothing was lost." if _no_room(error) else ""
            raise LocasError(f"Can't use {self.path}: {error}.{advice}") from error


class RamCatalogue(Catalogue):
    """That of a memory which is not stored. It has no versions, and lasts as long as its model."""

    def __init__(self) -> None:
        super().__init__(Path())
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self.create()

    def record(self, source: Source | None, drilled: Sequence[int] = ()) -> None:
        with self._database:
            _record(self._database, source, drilled)

    @contextmanager
    def _connect(self, mode: str = "read") -> Iterator[sqlite3.Connection]:
        with self._database:
            yield self._database


def _upgrade(database: sqlite3.Connection) -> None:
    """From version 1, in one transaction: index the text that is there."""
    database.execute("BEGIN IMMEDIATE")
    if database.execute("PRAGMA user_version").fetchone() == (1,):  # or another process just has
        for statement in shelf.TABLES:
            database.execute(statement)
        for (source,) in database.execute("SELECT id FROM sources").fetchall():
            _index(database, source, ())
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    database.commit()


def _index(database: sqlite3.Connection, source: Any, places: Places) -> None:
    rows = database.execute(
        "SELECT text FROM passages WHERE source = ? ORDER BY position", (source,)
    )
    shelf.index(database, source, (text for (text,) in rows), places)


def _record(database: sqlite3.Connection, source: Source | None, drilled: Sequence[int]) -> None:
    if source is not None:
        database.execute(
            "UPDATE sources SET tokens = ?, loss = ?, finished = ? WHERE id = ?",
            (source.tokens, source.loss, source.finished, source.id),
        )
    database.executemany("UPDATE drills SET passes = passes + 1 WHERE id = ?", zip(drilled))


def _no_room(error: sqlite3.Error) -> bool:
    name: str = getattr(error, "sqlite_errorname", "")
    return name.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN"))


def _source(row: tuple[int, str, str | None, str, int, float, int]) -> Source:
    return Source(*row[:-1], finished=bool(row[-1]))


def _passages(pieces: Iterable[str]) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        text = rest + piece
        whole = len(text) - len(text) % _PASSAGE
        yield from (text[start : start + _PASSAGE] for start in range(0, whole, _PASSAGE))
        rest = text[whole:]
    if rest:
        yield rest


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
