"""Reads files into one or many stored memories on one backbone: the work of `locas read`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from locas.backbone.backbone import Backbone
from locas.errors import LocasError
from locas.learn.batched import run_batched
from locas.learn.initialisers import new_memory
from locas.learn.loop import Progress, ReadCoroutine, Report, total
from locas.loaders.files import TextFile
from locas.model.arguments import check_fits, check_same_recipe
from locas.model.disk_storage import DiskStorage, summary
from locas.model.learning import ExampleSet, ModelState, set_embedder, source_meta
from locas.model.load import mismatch_advice
from locas.model.model import Model
from locas.model.storage import accept_text
from locas.recipe import DEFAULT_MODEL, Recipe, choose_recipe
from locas.retrieval.embeddings import embed_missing
from locas.store.catalogue import mark_pending
from locas.store.history import Summary
from locas.store.snapshots import WHOLE
from locas.study.base import StudyProgress, new_method
from locas.study.session import StudyReport, check_method


@dataclass(frozen=True)
class PlannedFile:
    """A file, and how much of it to read."""

    file: TextFile
    tokens: int  # counted from its start, and including any that were read before
    limited: bool  # whether a token limit applies to the read

    @property
    def limit(self) -> int | None:
        return self.tokens if self.limited else None


ReadPlan = Mapping[str, Sequence[PlannedFile]]
"""The files to read into each memory, by the memory's name."""


@dataclass(frozen=True)
class ReadOptions:
    """The options that apply to every memory."""

    recipe: Recipe  # for the memories that don't exist yet
    date: str | None = None
    window: int | None = None
    compile: bool = False
    study: Mapping[str, Any] | None = None  # arguments of `Model.study`, to study after reading
    examples: ExampleSet | None = None  # added to every memory before it studies
    embedder: str | None = None  # the memories' embedder from now on
    index_only: bool = False  # whether to leave the learning to a later read


@dataclass
class ReadResult:
    """What happened to one memory."""

    name: str
    summary: Summary = field(init=False)
    reports: list[tuple[str, Report]] = field(default_factory=list)  # with each file's name
    changed: list[str] = field(default_factory=list)  # files that replaced their old versions
    indexed: list[str] = field(default_factory=list)  # files that are left to a later read
    study: StudyReport | None = None


@dataclass(frozen=True)
class _IndexedText:
    name: str
    sources: Sequence[int]  # those that are not yet read in full. A chat history has several
    tokens: int
    limit: int | None


def load_for_reading(
    names: Sequence[str],
    model: str | None,
    device: str | None,
    dtype: str | None,
    preset: str | None,
    **recipe_options: Any,
) -> tuple[Backbone, Recipe, list[Recipe]]:
    """Load the backbone, and check that the memories which exist agree with it and the options.

    Returns:
        The backbone, the recipe for new memories, and the recipe that each memory will use.
    """
    stored = [storage for storage in map(DiskStorage, names) if storage.exists()]
    recipe = (
        choose_recipe(preset or "default", **recipe_options)
        if len(stored) < len(names)
        else Recipe()
    )
    own_model, recipes = None, []
    for storage in stored:
        memory = storage.current()
        check_same_recipe(storage.name, memory, preset, **recipe_options)
        own_model = own_model or memory.model
        recipes.append(memory.recipe)
    backbone = Backbone.load(model or own_model or DEFAULT_MODEL, device, dtype)
    for storage in stored:
        check_fits(storage.current(), backbone, storage.name, mismatch_advice(model))
    if len(stored) < len(names):  # `new_memory` refuses a width that the backbone lacks
        recipes.append(new_memory(backbone, recipe, recipe_options["width"] is not None).recipe)
    return backbone, recipe, recipes


def plan_files(
    count_tokens: Callable[[TextFile], int],
    files: Sequence[TextFile],
    max_tokens: int | None,
    warn: Callable[[str], None],
) -> list[PlannedFile]:
    """Check every file, and share `max_tokens` among the files in order."""
    planned, used = [], 0
    for file in files:
        try:
            count = count_tokens(file)
        except LocasError as error:
            raise LocasError(f"{file.name}: {error}") from error
        if max_tokens is not None and count > max_tokens - used:
            warn(f"--max-tokens leaves out {count - max_tokens + used:,} tokens of {file.name}.")
            count = max_tokens - used
        if count >= 2:
            planned.append(PlannedFile(file, count, max_tokens is not None))
        used += count
    return planned


def read_memories(
    backbone: Backbone,
    plan: ReadPlan,
    options: ReadOptions,
    batch: int = 1,
    on_progress: Callable[[str, int, Progress], None] = lambda *_: None,
    on_study: Callable[[str, StudyProgress], None] = lambda *_: None,
    on_leftover: Callable[[int], None] = lambda _: None,
) -> Iterator[ReadResult]:
    """Index every file. Then read, and optionally study, each memory, and yield its result.

    Up to `batch` memories share each forward pass. `on_progress` and `on_study` are given the
    memory's name, and the former also the tokens in that memory's earlier files. `on_leftover` is
    given the tokens that an earlier, index-only read adds to the plan.
    """
    results = [ReadResult(name) for name in plan]
    indexed = {each.name: _index(backbone, plan[each.name], options, each) for each in results}
    if options.index_only:
        return iter(results)

    def steps(result: ReadResult) -> ReadCoroutine:
        storage, memory, offset = DiskStorage(result.name), new_memory(backbone, options.recipe), 0
        state, texts = ModelState(backbone, memory, storage), indexed[result.name]
        new_loop = partial(state.new_read_loop, options.window, options.compile)
        with state.writing():
            leftover = _leftover(state, texts)
            on_leftover(sum(text.tokens for text in leftover))
            with storage.reading(memory):
                for text in texts + leftover:
                    sources = storage.catalogue.sources_among(text.sources)
                    progress = partial(on_progress, result.name, offset)
                    report = yield from storage.read_sources(
                        memory, sources, new_loop, text.limit, progress
                    )
                    result.reports.append((text.name, report))
                    offset += text.tokens
            if options.study is not None:
                method = options.study.get("method")
                check_method(backbone, memory, None if method is None else new_method(method))
                if options.examples:
                    options.examples.add_to(state)
                with backbone.use_adapter(memory):
                    result.study = Model(backbone, memory, storage).study(
                        **options.study, progress=partial(on_study, result.name)
                    )
        result.summary = summary(memory)
        return total([report for _, report in result.reports])

    return (results[number] for number, _ in run_batched(map(steps, results), batch))


def _index(
    backbone: Backbone, files: Sequence[PlannedFile], options: ReadOptions, result: ReadResult
) -> list[_IndexedText]:
    """Store, index and embed one memory's files, so that they can be searched at once."""
    storage, memory, texts = DiskStorage(result.name), new_memory(backbone, options.recipe), []
    with ModelState(backbone, memory, storage).writing():
        if options.embedder:
            set_embedder(storage, memory, options.embedder)
        for planned in files:
            file, meta = planned.file, source_meta(planned.file, None, options.date)
            before = {*storage.catalogue.held(meta)}
            sources = storage.accept(memory, partial(accept_text, text=file, meta=meta))
            if before and before - {*storage.catalogue.held(meta)}:
                result.changed.append(file.name)
            unread = [source.id for source in sources if not source.finished]
            texts.append(_IndexedText(file.name, unread, planned.tokens, planned.limit))
        if options.index_only:
            result.indexed = [text.name for text in texts if text.sources]
            result.reports = [(text.name, total([])) for text in texts if not text.sources]
            if unread := [id for text in texts for id in text.sources]:
                storage.commit(memory, "indexed", partial(mark_pending, sources=unread))
        embed_missing(storage.catalogue.corpus)
    result.summary = summary(memory)
    return texts


def _leftover(state: ModelState, texts: Sequence[_IndexedText]) -> list[_IndexedText]:
    """The other sources that wait to be read in full. A read with a token limit leaves them, and
    a read of no files also takes up those that an interruption or a limit left."""
    if any(text.limit for text in texts):
        return []
    catalogue, given = state.storage.catalogue, {id for text in texts for id in text.sources}
    unread = (s for s in catalogue.sources() if not (s.finished or s.queued))
    waiting = (s for s in unread if s.goal == WHOLE or not texts)
    return [
        _IndexedText(s.name, [s.id], sum(1 for _ in state.backbone.tokens.stream(text)), None)
        for s, text in ((s, catalogue.text(s.id)) for s in waiting if s.id not in given)
    ]
