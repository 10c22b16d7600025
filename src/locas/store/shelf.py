"""A catalogue's excerpts, their search index, and the drills that were written from them."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

from locas.sources.excerpts import Excerpt, Places, cut
from locas.sources.relevance import bearing
from locas.sources.shelf import Drill, Topic
from locas.sources.words import content_words, words

TABLES = (
    """CREATE TABLE excerpts (
        id INTEGER PRIMARY KEY,
        source INTEGER NOT NULL REFERENCES sources,
        place TEXT NOT NULL,
        text TEXT NOT NULL,
        effort REAL NOT NULL DEFAULT 0,
        writer TEXT NOT NULL DEFAULT ''
    )""",
    "CREATE VIRTUAL TABLE search USING fts5(words, content='', tokenize='porter unicode61')",
    """CREATE TABLE drills (
        id INTEGER PRIMARY KEY,
        excerpt INTEGER REFERENCES excerpts,
        digest TEXT NOT NULL UNIQUE,
        messages TEXT NOT NULL,
        reply TEXT NOT NULL,
        key TEXT NOT NULL,
        held_out INTEGER NOT NULL,
        passes INTEGER NOT NULL DEFAULT 0
    )""",
)
_EXCERPT = """SELECT excerpts.id, effort, writer, name, place, text, date
    FROM excerpts JOIN sources ON sources.id = source"""
# Of a source that was read in part. Places are kept in tokens, so this is an estimate.
_READ_SO_FAR = """SELECT id FROM (
    SELECT id, source, sum(length(text)) OVER (PARTITION BY source ORDER BY id) - length(text) AS at
    FROM excerpts
) AS each WHERE at < 4 * (SELECT tokens FROM sources WHERE sources.id = each.source)"""

_CANDIDATES = 30
_QUESTION_WORDS = 48  # the most that are looked up, from the question's end

Connect = Callable[..., AbstractContextManager[sqlite3.Connection]]


def index(database: sqlite3.Connection, source: int, pieces: Iterable[str], places: Places) -> None:
    for place, text in cut(pieces, places):
        row = (source, place, text)
        number = database.execute(
            "INSERT INTO excerpts (source, place, text) VALUES (?, ?, ?)", row
        ).lastrowid
        indexed = " ".join(words(text))
        database.execute("INSERT INTO search (rowid, words) VALUES (?, ?)", (number, indexed))


class SqlShelf:
    def __init__(self, connect: Connect) -> None:
        self._connect = connect

    def search(self, question: str, limit: int) -> list[Excerpt]:
        """BM25 finds candidates. Its score means nothing alone, so `bearing` then judges them."""
        # Each word is quoted, and holds only letters and digits, so none is query syntax.
        terms = {word: f'"{word}"' for word in content_words(question)[-_QUESTION_WORDS:]}
        if not terms:
            return []
        with self._connect() as database:

            def matching(query: str, rest: str = "") -> list[int]:
                found = database.execute(f"SELECT rowid FROM search(?) {rest}", (query,))
                return [number for (number,) in found]

            (total,) = database.execute("SELECT count(*) FROM excerpts").fetchone()
            ranked = matching(" OR ".join(terms.values()), f"ORDER BY rank LIMIT {_CANDIDATES}")
            holders = {word: set(matching(term)) for word, term in terms.items()}
            best = bearing(question, ranked, holders, total)[:limit]
            rows = (database.execute(f"{_EXCERPT} WHERE excerpts.id = ?", (n,)) for n in best)
            return [Excerpt(*row.fetchone()[3:]) for row in rows]

    def topics(self) -> list[Topic]:
        with self._connect() as database:
            rows = database.execute(
                f"{_EXCERPT} WHERE finished OR excerpts.id IN ({_READ_SO_FAR}) ORDER BY excerpts.id"
            )
            return [Topic(row[0], Excerpt(*row[3:]), row[1], row[2]) for row in rows]

    def drills(self) -> list[Drill]:
        with self._connect() as database:
            rows = database.execute(
                "SELECT messages, reply, key, held_out, id, passes FROM drills ORDER BY id"
            )
            return [
                Drill(json.loads(messages), reply, key, bool(held_out), number, passes)
                for messages, reply, key, held_out, number, passes in rows
            ]

    def add_drills(self, topic: Topic | None, drills: Sequence[Drill]) -> None:
        with self._connect("write") as database:
            for drill in drills:
                messages = json.dumps(drill.messages, ensure_ascii=False)
                # A question has one reply for each excerpt; the user's own may have several.
                identity = f"{messages}{topic.id if topic else drill.reply}"
                digest = hashlib.sha256(identity.encode()).hexdigest()
                database.execute(
                    "INSERT OR IGNORE INTO drills (excerpt, digest, messages, reply, key, held_out)"
                    " VALUES (?, ?, ?, ?, ?, ?)",
                    (topic and topic.id, digest, messages, drill.reply, drill.key, drill.held_out),
                )
            if topic is not None:
                database.execute(
                    "UPDATE excerpts SET effort = ?, writer = ? WHERE id = ?",
                    (topic.effort, topic.writer, topic.id),
                )
