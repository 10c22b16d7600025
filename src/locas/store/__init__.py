"""Named memories on disk: a folder each, with a SQLite catalogue and immutable weights."""
