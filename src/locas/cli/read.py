"""`locas read` and `locas score`: the same loop over the same inputs, with learning on or off."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import locas
from locas.atomic import write_whole
from locas.cli import options, study
from locas.cli.output import first_few, note, note_inputs, note_ram, result, table
from locas.errors import LocasError
from locas.evals.report.tables import figure
from locas.recipe import DEFAULT_MODEL, KINDS, PRESETS, WRITES, Kind, Write
from locas.retrieval.models import DEFAULT_EMBEDDER, checked_embedder
from locas.store.store import Store

if TYPE_CHECKING:
    from locas.backbone.backbone import Backbone
    from locas.loaders.files import TextFile
    from locas.model.read import ReadOptions, ReadPlan, ReadResult

    Reports = list[tuple[str, locas.Report]]

DEFAULT_BATCH = 4  # memories that share a forward pass


@click.command()
@click.argument("name")
@click.argument("files", nargs=-1, metavar="[FILE]...")
@options.model
@click.option("--preset", type=click.Choice(list(PRESETS)), help="The recipe of a new memory.")
@click.option("--width", type=click.IntRange(min=1), help="Slots in each layer of a new memory.")
@click.option(
    "--kind",
    type=click.Choice(KINDS),
    help="The form of a new memory's slots. Default: that of the backbone's FFN.",
)
@click.option(
    "--write",
    type=click.Choice(WRITES),
    help="How a new memory learns. Default: backprop. The other two are for --kind mlp.",
)
@click.option("--date", help="The sources' date, such as 2025-03-14.")
@click.option("--index-only", is_flag=True, help="Make the files searchable, and learn them later.")
@click.option(
    "--embedder",
    metavar="MODEL",
    help=f"A Sentence Transformers model for search, from now on. At first: {DEFAULT_EMBEDDER}.",
)
@click.option("--study", "studies", is_flag=True, help="Then study it, as `locas study` does.")
@options.studying
@click.option(
    "--each", "per_file", is_flag=True, help="A memory, NAME.X, for each file or subfolder X."
)
@click.option(
    "--batch", type=click.IntRange(min=1), help=f"Memories in one pass. Default: {DEFAULT_BATCH}."
)
@options.ray
@options.compiled
@options.window
@options.max_tokens
@options.exclude
@options.encoding
@options.losses
@options.device
@options.dtype
@options.as_json
def read(
    name: str,
    files: tuple[str, ...],
    model: str | None,
    preset: str | None,
    width: int | None,
    kind: Kind | None,
    write: Write | None,
    date: str | None,
    window: int | None,
    max_tokens: int | None,
    exclude: tuple[str, ...],
    encoding: str | None,
    losses: Path | None,
    device: str | None,
    dtype: str | None,
    as_json: bool,
    index_only: bool,
    embedder: str | None,
    studies: bool,
    per_file: bool,
    batch: int | None,
    ray: str | None,
    compile: bool,
    **study_options: Any,
) -> None:
    """Create or continue a memory from documents, text and source code.

    FILE is a file, a folder, or - for standard input. Every file can be asked about before
    any is learned. Text that the memory has read is skipped, and an interrupted read goes on
    from its last checkpoint. What --index-only left is learned too, even with no FILE.
    """
    from locas.cli.progress import waiting

    store = Store()
    store.exists(name)  # refuses a bad name before any slow work
    if not files and (per_file or not store.exists(name)):
        raise click.UsageError("Missing argument 'FILE...'.")
    if not files and max_tokens:
        raise LocasError("--max-tokens counts the tokens of files, so name some.")
    learning = {"--study": studies, "--max-tokens": max_tokens, "--losses": losses, "--ray": ray}
    if index_only and (flag := next(filter(learning.get, learning), None)):
        raise LocasError(f"--index-only learns nothing, so it can't take {flag}.")
    if not studies and (
        given := next((key for key in study_options if study_options[key] is not None), None)
    ):
        raise LocasError(f"--{given.replace('_', '-')} is an option of --study. Add that.")
    if not per_file and (batch or ray):
        raise LocasError(f"--{'ray' if ray else 'batch'} is an option of --each. Add that.")
    if compile and batch and batch > 1:
        raise LocasError("--compile reads one memory at a time. Leave out --batch.")
    study.check_examples(study_options["examples"])
    with _inputs(files, encoding, losses, exclude) as inputs, ExitStack() as lock:
        groups = _group_by_memory(name, files, inputs) if per_file else {name: inputs}
        if not per_file and store.exists(name):  # a busy memory is reported before the model loads
            lock.enter_context(store.writing(name))
        with waiting("Loading the model"):
            from locas.cluster.workers import driver_device
            from locas.learn.compiled import check_compilable
            from locas.learn.footprint import reading_footprint
            from locas.model.arguments import count_tokens, iso_date
            from locas.model.learning import load_examples
            from locas.model.read import ReadOptions, load_for_reading, plan_files
            from locas.study.direct import default_peak_bytes

            date, device = iso_date(date), driver_device(device) if ray else device
            embedder = None if embedder is None else checked_embedder(embedder)
            backbone, new_recipe, recipes = load_for_reading(
                list(groups), model, device, dtype, preset, width=width, kind=kind, write=write
            )
        for recipe in recipes if compile else ():
            check_compilable(backbone, recipe)
        batch = 1 if compile or ray else min(batch or DEFAULT_BATCH, len(groups))
        if not index_only:
            note_ram(reading_footprint(backbone, recipes[0], window, batch).total)
        if studies:
            budget = study_options["budget"] or recipes[0].budget
            note_ram(default_peak_bytes(backbone, budget), "At its full --budget, study takes")
        examples = load_examples(study_options.pop("examples"), backbone)
        arguments = {key: value for key, value in study_options.items() if value is not None}
        studying = arguments if studies else None
        settings = ReadOptions(
            new_recipe, date, window, compile, studying, examples, embedder, index_only
        )
        count = partial(count_tokens, tokens=backbone.tokens)
        plan = {each: plan_files(count, groups[each], max_tokens, note) for each in groups}
        results = _run(backbone, plan, settings, batch, ray)
    for each in groups:
        _note_gone(store, each)
    _save_losses(losses, [each for done in results for each in done.reports])
    if per_file:
        _print_table(results, backbone.name, as_json)
    else:
        result(as_json, *_describe(results[0]))


def _run(
    backbone: "Backbone", plan: "ReadPlan", settings: "ReadOptions", batch: int, ray: str | None
) -> list["ReadResult"]:
    """Read with a progress display: a bar for one memory, and a status line for the rest."""
    from locas.cli.progress import Meter, stage_line, steps
    from locas.cluster.reading import read_on_cluster
    from locas.cluster.workers import joined
    from locas.model.read import read_memories

    with ExitStack() as cluster, ExitStack() as display:
        tokens = sum(planned.tokens for files in plan.values() for planned in files)
        meter = display.enter_context(Meter(tokens)) if len(plan) == 1 and not ray else None

        @cache
        def status() -> Callable[[str], None]:
            display.close()  # the terminal has one live display at a time
            return display.enter_context(steps())

        def on_progress(name: str, offset: int, now: "locas.Progress") -> None:
            if meter is None:
                status()(f"{name}: {offset + now.place:,} tokens")
            else:
                meter.behind = offset
                meter(now)

        def on_study(name: str, now: "locas.StudyProgress") -> None:
            prefix = "" if meter else f"{name}: "
            status()(prefix + stage_line(now))

        def on_leftover(tokens: int) -> None:
            if meter is not None:
                meter.total += tokens

        if ray is None:
            callbacks = on_progress, on_study, on_leftover
            running = read_memories(backbone, plan, settings, batch, *callbacks)
        else:
            running = read_on_cluster(cluster.enter_context(joined(ray, backbone)), plan, settings)
        results = {}
        for done in running:
            results[done.name] = done
            for file in done.changed:
                note(f"{file} has changed, and replaces its old version.")
            if meter is None:
                status()(f"{len(results):,} of {len(plan):,} memories are done")
    return [results[name] for name in plan]


def _note_gone(store: Store, name: str) -> None:
    from locas.store.syncing import gone

    if store.exists(name) and (files := gone(store.folder(name).database)):
        note(f"Not on the disk: {', '.join(first_few(files))}. `locas sync {name}` follows that.")


def _describe(done: "ReadResult") -> tuple[dict[str, Any], str]:
    """One memory's result, as JSON and as text."""
    totals, summary = _totals(done.reports), done.summary
    skipped = [source for source, report in done.reports if not report.tokens]
    lines = [f"Skipped {source}: already read." for source in skipped]
    if done.indexed:
        count = f"{len(done.indexed):,} file{'s' * (len(done.indexed) > 1)}"
        lines.append(f"Indexed {count}. Ask now, and learn later with `locas read {done.name}`.")
    if totals["tokens"]:
        lines.append(f"Read {_sentence(totals)}")
    studied = None
    if done.study:
        studied, study_lines = study.describe(done.study, summary.budget, summary.parameters)
        lines += study_lines
    lines.append(
        f"{done.name} has learned {summary.tokens:,} tokens in {summary.parameters:,} parameters."
    )
    document = {"name": done.name, "model": summary.model, "parameters": summary.parameters}
    document |= {**totals, "skipped": skipped, "indexed": done.indexed, "study": studied}
    return document, "\n".join(lines)


def _print_table(results: Sequence["ReadResult"], model: str, as_json: bool) -> None:
    memories = [_describe(done)[0] for done in results]
    rows = [[m["name"], f"{m['tokens']:,}", figure(m["perplexity"], ".2f")] for m in memories]
    document = {"model": model, "tokens": sum(m["tokens"] for m in memories), "memories": memories}
    result(as_json, document, table(["Memory", "Tokens read", "Perplexity"], rows))


@click.command()
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--memory", "name", metavar="NAME", help="Score with this memory on.")
@options.model
@options.window
@options.max_tokens
@options.encoding
@options.losses
@options.device
@options.dtype
@options.as_json
def score(
    files: tuple[str, ...],
    name: str | None,
    model: str | None,
    window: int | None,
    max_tokens: int | None,
    encoding: str | None,
    losses: Path | None,
    device: str | None,
    dtype: str | None,
    as_json: bool,
) -> None:
    """Measure perplexity, without learning."""
    from locas.cli.progress import Meter, waiting

    if name is not None:
        Store().folder(name)  # refuses an unknown name before any slow work
    with _inputs(files, encoding, losses) as sources:
        with waiting("Loading the model"):
            if name is None:
                scorer = locas.load(model or DEFAULT_MODEL, device=device, dtype=dtype)
            else:
                scorer = locas.open(name, model=model, device=device, dtype=dtype)
        from locas.model.read import plan_files

        plan, reports = plan_files(scorer.count_tokens, sources, max_tokens, note), []
        with Meter(sum(planned.tokens for planned in plan)) as meter:
            for planned in plan:
                report = scorer.score(
                    planned.file, window, max_tokens=planned.limit, progress=meter
                )
                reports.append((planned.file.name, report))
                meter.behind += planned.tokens
    _save_losses(losses, reports)
    totals = _totals(reports)
    document = {"memory": name, "model": scorer.memory.model, **totals}
    result(as_json, document, f"Scored {_sentence(totals)}")


def _group_by_memory(
    prefix: str, arguments: Sequence[str], files: Sequence["TextFile"]
) -> dict[str, list["TextFile"]]:
    """Assign the memory PREFIX.X to each file argument X, and to each entry X of a folder."""
    from locas.loaders.ignoring import all_but

    folders = [Path(argument) for argument in arguments if Path(argument).is_dir()]
    groups, owners = defaultdict(list), dict[str, Path]()
    for file in files:
        path = Path(file.name)
        folder = next((each for each in folders if path.is_relative_to(each)), path.parent)
        entry = folder / path.relative_to(folder).parts[0]
        label = re.sub(r"[^\w.-]+", "-", entry.name if entry.is_dir() else entry.stem)
        name = f"{prefix}.{label}"[:60].rstrip(".")
        if (owner := owners.setdefault(name.casefold(), entry)) != entry:
            raise LocasError(f"{owner} and {entry} would both be the memory {name}. Rename one.")
        Store().exists(name)  # refuses a bad name before any slow work
        if (origin := file.origin) and origin.root and origin.root.folder:
            root = replace(origin.root, exclude=(*all_but(entry.name), *origin.root.exclude))
            file = replace(file, origin=replace(origin, root=root))  # sync keeps to that entry
        groups[name].append(file)
    return groups


@contextmanager
def _inputs(
    arguments: Sequence[str], encoding: str | None, losses: Path | None, exclude: Sequence[str] = ()
) -> Iterator[list["TextFile"]]:
    from locas.loaders.files import checked_inputs

    if losses is not None and (losses.exists() or not losses.parent.is_dir()):
        raise LocasError(f"--losses needs a new file in a folder that exists, not {losses}.")
    with checked_inputs(arguments, encoding, exclude) as inputs:
        note_inputs(inputs)
        yield inputs.files


def _save_losses(path: Path | None, reports: "Reports") -> None:
    if path is not None:
        lines = (f"{loss:.6f}\n" for _, report in reports for loss in report.losses)
        write_whole(path, "".join(lines).encode())


def _totals(reports: "Reports") -> dict[str, Any]:
    from locas.learn.loop import total

    whole = total([report for _, report in reports])
    sources = [{"name": source, **_figures(report)} for source, report in reports]
    return {**_figures(whole), "sources": sources}


def _figures(report: "locas.Report") -> dict[str, Any]:
    perplexity = report.perplexity if report.losses else None
    return {"tokens": report.tokens, "perplexity": perplexity, "seconds": report.seconds}


def _sentence(totals: dict[str, Any]) -> str:
    return "{tokens:,} tokens in {seconds:.1f} s, at perplexity {perplexity:.2f}.".format(**totals)
