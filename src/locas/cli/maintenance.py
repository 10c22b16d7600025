"""The commands that maintain a memory: history, forgetting, merging and compression."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

import locas
from locas.cli import options
from locas.cli.output import confirm, note, result, table
from locas.cli.progress import stages
from locas.errors import LocasError
from locas.store.history import KEPT
from locas.store.store import Store


@click.command()
@click.argument("name")
@options.as_json
def history(name: str, as_json: bool) -> None:
    """List the versions that a memory can be rolled back to."""
    memory_dir = Store().folder(name)
    kept = memory_dir.history.kept()
    versions, rows = [], []
    for version in kept:
        path, summary = memory_dir.weights_path(version.id), version.summary
        size = path.stat().st_size if path.exists() else 0
        origin = {"version": version.id, "created": version.created, "event": version.event}
        versions.append({**origin, **asdict(summary), "bytes": size})
        sizes = f"{summary.tokens:,}", f"{summary.width:,}", f"{size / 1e6:.1f}"
        rows.append([*map(str, origin.values()), *sizes])
    text = table(["Version", "Made", "By", "Tokens", "Width", "MB"], rows, left=3)
    document = {"name": name, "current": kept[-1].id, "versions": versions}
    result(as_json, document, f"{text}\n\nThe first version and the last {KEPT} are kept.")


@click.command()
@click.argument("name")
@click.argument("version", type=click.IntRange(min=1), required=False)
@options.yes
@options.as_json
def rollback(name: str, version: int | None, yes: bool, as_json: bool) -> None:
    """Put a memory's weights and sources back as they were. Default: one version back.

    That makes a new version, so it can be undone until that leaves the history.
    """
    store = Store()
    store.folder(name)
    with store.writing(name):
        memory_dir = store.folder(name)
        if (version := version or memory_dir.history.previous()) is None:
            raise LocasError(f"{name} has no earlier version. `locas history {name}` lists them.")
        memory_dir.history.state(version)  # refuses a version that isn't kept
        from locas.memory.slots import Memory

        Memory.from_bytes(memory_dir.weights_of(version), f"Version {version} of {name}")
        confirm(f"Roll {name} back to version {version}?", yes)
        memory_dir.roll_back(version)
        document = {"name": name, "to": version, "current": memory_dir.history.current().id}
    result(as_json, document, f"Rolled {name} back to version {version}.")


@click.command()
@click.argument("name")
@click.option("--repair", is_flag=True, help="Drop damaged earlier versions, and mend the index.")
@options.as_json
def check(name: str, repair: bool, as_json: bool) -> None:
    """Verify a memory's catalogue, text and weights, and say how to repair any damage."""
    store = Store()
    memory_dir = store.folder(name)
    from locas.memory.slots import Memory
    from locas.store import checking

    if repair:
        with store.writing(name):
            checking.repair(memory_dir, Memory.from_bytes)
    found = checking.problems(memory_dir, Memory.from_bytes)
    document = {"name": name, "ok": not found, "problems": list(map(asdict, found))}
    text = "\n".join(f"{problem.what}\n  {problem.repair}" for problem in found)
    result(as_json, document, text or f"{name} is sound.")
    if found:
        sys.exit(1)


@click.command()
@click.argument("name")
@click.argument("source")
@options.yes
@options.loading
@options.as_json
def forget(name: str, source: str, yes: bool, as_json: bool, **loading: Any) -> None:
    """Remove a source from a memory's text, drills, history and weights.

    What was read after it is read again. Nothing changes until that is done, and an
    interrupted forget goes on from where it was.
    """
    store = Store()
    store.folder(name)
    with store.writing(name):
        from locas.model import forgetting
        from locas.model.disk_storage import DiskStorage

        storage = DiskStorage(name)
        sources = forgetting.sources_of(storage, source)
        pending = forgetting.cost(storage, storage.current(), sources)
        shared, namesakes = (
            storage.catalogue.also_named(source),
            storage.catalogue.namesakes(source),
        )
        if sources:
            note(
                f"The other sources will be learned again: {pending.tokens:,} tokens to read, "
                f"and {pending.drills:,} drills to study."
                if pending.tokens or pending.drills
                else "Nothing has to be learned again."
            )
            if shared:
                note(
                    f"It has text in common with {', '.join(shared)}. That text goes from them too."
                )
            confirm(f"Forget {source}, and delete every version that saw it?", yes)
        with stages() as progress:
            width = (model := locas.open(name, **loading)).memory.width
            model.forget(source, progress)
    if model.memory.width > width:
        note(f"It has grown back to {model.memory.width:,} slots. Compress it again if you wish.")
    for other in namesakes:
        note(f"{other} has a like name, and is kept. Forget it too if it is the same file.")
    note("Copies, merges, saved files and exports are out of reach, and still hold it.")
    result(
        as_json,
        {"name": name, "source": source, "shared_with": shared, "relearned": asdict(pending)},
        f"{name} has forgotten {source}.",
    )


@click.command()
@click.argument("name")
@click.argument("source")
@click.option("--off", is_flag=True, help="Take the pin away.")
@options.as_json
def pin(name: str, source: str, off: bool, as_json: bool) -> None:
    """Keep a source from being retired when the memory is at its budget."""
    catalogue = Store().folder(name).catalogue
    catalogue.set_pinned(catalogue.named(source), not off)
    document = {"name": name, "source": source, "pinned": not off}
    result(as_json, document, f"{'Unpinned' if off else 'Pinned'} {source}.")


@click.command()
@click.argument("new_name")
@click.argument("names", nargs=-1, required=True, metavar="NAME NAME...")
@options.loading
@options.as_json
def merge(new_name: str, names: tuple[str, ...], as_json: bool, **loading: Any) -> None:
    """Combine memories of one backbone, and their sources, into a new one."""
    store = Store()
    store.check_free(new_name)
    if len(names) < 2 or len(set(names)) < len(names):
        raise LocasError("Name the new memory, and then two or more different ones to merge.")
    for name in names:
        store.folder(name)

    with stages() as progress:
        from locas.model.load import backbone_for
        from locas.model.maintenance import merge_stored

        memory = merge_stored(store, new_name, names, backbone_for(names, **loading), progress)
    _print_size(as_json, new_name, memory, f"Merged {', '.join(names)} into {new_name}")


@click.command()
@click.argument("name")
@click.option("--width", type=click.IntRange(min=1), help="Slots in each layer. Default: half.")
@click.option(
    "--method",
    type=click.Choice(["refit", "nl-svd"]),
    default="refit",
    show_default=True,
    help="nl-svd needs no data, and is for ReLU memories.",
)
@click.option("--text", metavar="FILE", help="Text to refit on. Needed if there are no sources.")
@options.loading
@options.as_json
def compress(
    name: str, width: int | None, method: str, text: str | None, as_json: bool, **loading: Any
) -> None:
    """Make a memory narrower. The wider one stays in its history."""
    store = Store()
    width = width or max(1, store.folder(name).history.current().summary.width // 2)

    if text is not None:
        with locas.documents(Path(text)) as files:
            text = "\n\n".join("".join(file) for file in files)
    with store.writing(name), stages() as progress:
        model = locas.open(name, **loading)
        model.compress(width, method=method, text=text, progress=progress)
    _print_size(as_json, name, model.memory, f"Compressed {name}")


@click.command()
@click.argument("name")
@click.option("-m", "--model", required=True, help="The new backbone: a hub name or a folder.")
@options.device
@options.dtype
@options.as_json
def rebuild(name: str, model: str, device: str | None, dtype: str | None, as_json: bool) -> None:
    """Move a memory to another backbone, from its stored text and drills.

    Nothing changes until that is done, and an interrupted rebuild goes on from where it was.
    """
    if Store().folder(name).history.kept()[0].summary.tokens:
        note(f"If {name} began as a file, what that file had learned can't be moved.")

    with stages() as progress:
        from locas.backbone.backbone import Backbone
        from locas.model import maintenance
        from locas.model.disk_storage import DiskStorage

        backbone = Backbone.load(model, device, dtype)
        memory = maintenance.rebuild(DiskStorage(name), backbone, progress)
    _print_size(as_json, name, memory, f"Rebuilt {name} on {memory.model}")


def _print_size(as_json: bool, name: str, memory: "locas.Memory", done: str) -> None:
    document = {key: getattr(memory, key) for key in ("model", "width", "parameters", "tokens")}
    size = f"{memory.width:,} slots in a layer, and {memory.parameters:,} parameters"
    result(as_json, {"name": name, **document}, f"{done}: {size}.")
