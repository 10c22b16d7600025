"""Copies one catalogue's sources into another, with all that was learned and written of them."""

from sqlite3 import Connection
from typing import Any

from locas.store import index
from locas.store.database import Database

_COLUMNS = "name, date, added, digest, tokens, loss, finished, active, pinned, goal, queued"
_DRILL = "messages, reply, key, held_out, passes"


def absorb(ours: Connection, other: Database) -> None:
    """A text that both have stays one source. Inactive ones come too, so as to be forgotten."""
    with other.connect() as theirs:
        for old, *row in theirs.execute(f"SELECT id, {_COLUMNS} FROM sources").fetchall():
            if not ours.execute("SELECT 1 FROM sources WHERE digest = ?", (row[3],)).fetchone():
                new = _insert(ours, "sources", _COLUMNS, row)
                _copy_parts(theirs, old, ours, new)
        live = theirs.execute("SELECT digest FROM turns WHERE source IS NULL")
        ours.executemany("INSERT OR IGNORE INTO turns VALUES (?, NULL)", live)
    index.rebuild(ours)


def _copy_parts(theirs: Connection, old: int, ours: Connection, new: int) -> None:
    passages = theirs.execute("SELECT ?, position, text FROM passages WHERE source = ?", (new, old))
    ours.executemany("INSERT INTO passages VALUES (?, ?, ?)", passages)
    turns = theirs.execute("SELECT digest, ? FROM turns WHERE source = ?", (new, old))
    ours.executemany("INSERT OR IGNORE INTO turns VALUES (?, ?)", turns)
    columns = "place, text, effort, writer"
    excerpts = theirs.execute(f"SELECT id, {columns} FROM excerpts WHERE source = ?", (old,))
    for number, *row in excerpts.fetchall():
        excerpt = _insert(ours, "excerpts", f"source, {columns}", [new, *row])
        for drill in theirs.execute(f"SELECT {_DRILL} FROM drills WHERE excerpt = ?", (number,)):
            _insert(ours, "drills", f"excerpt, {_DRILL}", [excerpt, *drill])


def _insert(database: Connection, table: str, columns: str, row: list[Any]) -> int:
    marks = ", ".join("?" * len(row))
    number: Any = database.execute(
        f"INSERT INTO {table} ({columns}) VALUES ({marks})", row
    ).lastrowid
    return int(number)
