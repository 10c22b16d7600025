"""The commands that list, copy, remove, save and load memories."""

import math
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from locas.cli import options
from locas.cli.output import confirm, note, result, table
from locas.durable import write_whole
from locas.errors import LocasError
from locas.report.tables import figure
from locas.store.catalogue import Source
from locas.store.folder import Folder
from locas.store.home import Home

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("list")
@options.as_json
def list_(as_json: bool) -> None:
    """List the stored memories."""
    home, memories = Home(), []
    for name in home.names():
        try:
            memories.append(_describe(home.folder(name)))
        except LocasError as error:  # one damaged memory doesn't hide the rest
            note(str(error))
    rows = [[m["name"], m["model"], f"{m['tokens']:,}", f"{len(m['sources']):,}"] for m in memories]
    text = table(["Name", "Model", "Tokens", "Sources"], rows, left=2)
    empty = "No memories yet. `locas read NAME FILE` starts one."
    result(as_json, {"memories": memories}, text if rows else empty)


@click.command()
@click.argument("name")
@options.as_json
def show(name: str, as_json: bool) -> None:
    """Show a memory's model, size and sources."""
    memory = _describe(Home().folder(name))
    text = (
        "{name}: {tokens:,} tokens learned, last on {updated}\n"
        "Model:  {model}\n"
        "Size:   {parameters:,} parameters "
        "({width} {kind} slots in {layers} layers, {preset} preset)\n"
        "Folder: {path}"
    ).format(**memory)
    rows = [
        [
            source["name"],
            "read" if source["finished"] else "unfinished",
            f"{source['tokens']:,}",
            figure(source["perplexity"], ".2f"),
        ]
        for source in memory["sources"]
    ]
    if rows:
        text += "\n\n" + table(["Source", "State", "Tokens", "Perplexity"], rows, left=2)
    result(as_json, memory, text)


@click.command()
@click.argument("name")
@click.argument("new_name")
@options.as_json
def cp(name: str, new_name: str, as_json: bool) -> None:
    """Copy a memory, with its sources."""
    Home().copy(name, new_name)
    result(as_json, {"name": new_name, "from": name}, f"Copied {name} to {new_name}.")


@click.command()
@click.argument("name")
@options.yes
@options.as_json
def rm(name: str, yes: bool, as_json: bool) -> None:
    """Delete a memory and its copy of the sources."""
    home = Home()
    home.folder(name)
    confirm(f"Delete {name} for good?", yes)
    home.remove(name)
    result(as_json, {"name": name}, f"Deleted {name}.")


@click.command()
@click.argument("name")
@click.argument("file", type=_FILE)
@options.yes
@options.as_json
def save(name: str, file: Path, yes: bool, as_json: bool) -> None:
    """Write a memory's weights to one file, with no source text."""
    _, weights = Home().folder(name).weights()
    if str(file) == "-":
        raise LocasError("A memory is saved to a file, not to standard output. Name one.")
    if file.exists():
        if not file.is_file():
            raise LocasError(f"{file} is not an ordinary file, so it can't be replaced.")
        confirm(f"Replace {file}?", yes)
    write_whole(file, weights)
    document = {"name": name, "file": str(file), "bytes": len(weights)}
    result(as_json, document, f"Saved {name} to {file} ({len(weights) / 1e6:.1f} MB).")


@click.command()
@click.argument("name")
@click.argument("file", type=_FILE)
@options.as_json
def load(name: str, file: Path, as_json: bool) -> None:
    """Store a saved file, or - for standard input, as a new memory."""
    Home().check_free(name)
    from locas.memory.slots import Memory
    from locas.model.stored import StoredMemory

    piped = str(file) == "-"
    memory = Memory.from_bytes(sys.stdin.buffer.read(), "stdin") if piped else Memory.load(file)
    StoredMemory(name).create(memory)
    document = {"name": name, "model": memory.model, "tokens": memory.tokens}
    result(as_json, document, f"Loaded {name}: {memory.tokens:,} tokens, for {memory.model}.")


def _describe(folder: Folder) -> dict[str, Any]:
    version = folder.catalogue.current()
    return {
        "name": folder.path.name,
        **asdict(version.summary),
        "updated": version.created,
        "path": str(folder.path),
        "sources": [_describe_source(source) for source in folder.catalogue.sources()],
    }


def _describe_source(source: Source) -> dict[str, Any]:
    return {
        "name": source.name,
        "date": source.date,
        "added": source.added,
        "tokens": source.tokens,
        "perplexity": math.exp(source.loss / (source.tokens - 1)) if source.tokens else None,
        "finished": source.finished,
    }
