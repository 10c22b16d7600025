"""Named memories on disk: a folder each, with a SQLite catalogue and immutable weights."""

CATALOGUE = "catalogue.sqlite"  # a folder is a memory if it holds this file
