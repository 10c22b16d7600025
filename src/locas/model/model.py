"""`Model`, the public interface. Each method checks its arguments and calls the layer below."""

import datetime
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from locas.backbone.backbone import Backbone
from locas.errors import LocasError, require_at_least, require_text
from locas.export import Export
from locas.export.formats import export
from locas.generate.answers import Answer, answer
from locas.generate.prefixes import PrefixCache
from locas.generate.prompts import Question, messages_of
from locas.learn.compiled import check_compilable
from locas.learn.footprint import reading_footprint
from locas.learn.initialisers import memory_layers
from locas.learn.loop import Progress, ReadLoop, Report, Scorer, run_single
from locas.loaders.examples import Examples
from locas.loaders.files import TextFile
from locas.memory.slots import Memory
from locas.model import syncing, writing
from locas.model.arguments import Text, checked_pieces, iso_date
from locas.model.forgetting import forget
from locas.model.inspection import Slot, inspect_slots
from locas.model.learning import (
    ModelState,
    catch_up,
    load_examples,
    remember,
    set_embedder,
    source_meta,
    study_sources,
)
from locas.model.maintenance import compress
from locas.model.storage import RamStorage, Storage
from locas.model.token_input import TokenIds, TokenWeights, read_tokens, token_ids, token_input
from locas.retrieval.base import Hit
from locas.retrieval.changes import list_statements
from locas.retrieval.filters import checked_search
from locas.retrieval.registry import RetrieverFactory, SyncedRetriever
from locas.store.erasure import StatementId
from locas.store.index import SqlCorpus
from locas.store.syncing import SyncPlan
from locas.study.base import ProgressCallback, StudyMethod, StudyProgress, new_method
from locas.study.config import StudyConfig
from locas.study.direct import default_peak_bytes
from locas.study.session import StudyReport, check_method
from locas.synthetic.base import QuestionConfig, QuestionGenerator, new_generator
from locas.text.claims import Statement
from locas.text.turns import USER, user_statements


class Model:
    """A frozen backbone with a memory, from `load`, `attach` or `open`. Not thread-safe.

    After `detach`, the methods that run the backbone raise `LocasError`. Those that learn also do
    so inside `disable_memory`, or while another process is writing the same stored memory.
    """

    def __init__(
        self,
        backbone: Backbone,
        memory: Memory,
        stored: Storage | None = None,
        retriever: RetrieverFactory | None = None,
        embedder: str | None = None,
    ) -> None:
        self._backbone = backbone
        self._memory = memory
        if stored is None:
            memory.assign(memory.without_sources())
        self._storage: Storage = stored or RamStorage(memory)
        self._loop: ReadLoop | None = None  # the last read, which `complete` continues
        corpus = SqlCorpus(lambda *mode: self._storage.catalogue.database.connect(*mode))
        self._retriever = SyncedRetriever(corpus, retriever)
        self._embedder = embedder
        self._prefixes = PrefixCache(backbone)
        if embedder:
            set_embedder(self._storage, memory, embedder)
        backbone.adapter = memory

    @property
    def memory(self) -> Memory:
        """The memory's slots: a value that can be saved or merged without the backbone."""
        return self._memory

    @property
    def hf_model(self) -> PreTrainedModel:
        """The transformers model. Its own calls, `generate` included, see the memory."""
        return self._backbone.model

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The backbone's tokenizer."""
        return self._backbone.tokens.tokenizer

    def read(
        self,
        text: Text | TokenIds,
        source: str | None = None,
        date: str | datetime.date | None = None,
        window: int | None = None,
        *,
        max_tokens: int | None = None,
        progress: Callable[[Progress], None] | None = None,
        compile: bool = False,
        token_weights: TokenWeights | None = None,
    ) -> Report:
        """Learn one source by test-time training, scoring each chunk before learning it.

        A stored memory checkpoints as it goes, and skips the tokens that it has read before. Token
        ids, and a text with weights, are never skipped, and are stored afterwards as plain text.

        Args:
            text: A string, an iterable of its pieces, an item of `locas.documents`, or token ids.
            source: The name to cite. A changed text under the same name replaces the old one.
            date: The source's date, or an ISO string.
            window: The most tokens that a token attends to. Default: 2,048, or the backbone's
                limit.
            max_tokens: Stop at this position in the source.
            progress: Called with a `Progress` after each chunk.
            compile: Spend minutes once on `torch.compile`, to make each later step faster.
            token_weights: A multiplier of each token's training loss. The first is never used.

        Raises:
            LocasError: The text has under two tokens, an argument is invalid, the step can't be
                compiled, or a loss or gradient is not finite.
        """
        self._check_learning()
        name = None if source is None else require_text("The source's name", source)
        meta, size = source_meta(text, name, iso_date(date)), self._backbone.new_cache(window).size
        _check_limit(max_tokens)
        tokens, label = self._backbone.tokens, source or "The text"
        exact = token_input(text, token_weights, self._backbone, label)
        pieces = () if exact else checked_pieces(text, tokens, label)
        if compile:
            check_compilable(self._backbone, self._memory.recipe, token_weights is not None)
        given = text if isinstance(text, TextFile) else pieces

        def new_loop() -> ReadLoop:
            self._loop = state.new_read_loop(size, compile)
            return self._loop

        with self._writing() as state:
            try:
                if exact:
                    return read_tokens(state, new_loop(), exact, meta, max_tokens, progress)
                steps = state.storage.read_text(
                    self._memory, given, meta, new_loop, max_tokens, progress
                )
                return run_single(steps)
            finally:
                if self._loop and not self._loop.position:
                    self._loop = None

    def remember(self, chat: Question, date: str | datetime.date | None = None) -> int:
        """Store the user's new statements from a chat, and return how many turns were new.

        They can be retrieved at once, and reach the weights with `catch_up` or `study`.

        Args:
            chat: A user's message, or OpenAI-style messages.
            date: The chat's date. Default: today.

        Raises:
            LocasError: The messages or the date are malformed.
        """
        self._check_learning()
        turns = user_statements(messages_of(chat), iso_date(date or datetime.date.today()) or "")
        return remember(self._storage, self._memory, turns)

    def catch_up(self, progress: ProgressCallback | None = None) -> None:
        """Read and study the sources that are queued, such as those from `remember`.

        Args:
            progress: Called with a `StudyProgress` as the work advances.

        Raises:
            LocasError: The question generator can't be loaded, or a loss is not finite.
        """
        self._check_learning()
        with self._writing() as state:
            catch_up(state, progress or _silent)

    def study(
        self,
        effort: float = 1.0,
        *,
        examples: Examples | None = None,
        teacher: str | None = None,
        teacher_model: str | None = None,
        budget: int | None = None,
        seed: int = 0,
        generator: str | QuestionGenerator | None = None,
        method: str | StudyMethod | None = None,
        progress: ProgressCallback | None = None,
    ) -> StudyReport:
        """Make what was read answerable from the weights, skipping what has been studied.

        The first study on a backbone calibrates it, which takes minutes and is then cached.

        Args:
            effort: Scales the number of questions, and so the time.
            examples: Your own questions and answers, or chats: a JSONL file or its records.
            teacher: A model, or an OpenAI-compatible URL, to write the questions.
            teacher_model: The model's name at that URL.
            budget: Bounds the studied text, at 400 characters for each unit, and the slots that
                are trained in a layer. Older sources are left to retrieval. The memory keeps it.
            seed: For generating the questions and for training.
            generator: What writes the questions: `t5` (the default), `teacher`, `templates`,
                `dialogue`, or a `QuestionGenerator`, which carries its own config and seed.
            method: How they are learned: `direct`, `gradient`, or likewise a `StudyMethod`. The
                default is `direct`, or `gradient` where `StudyReport.fallback` gives a reason.
            progress: Called with a `StudyProgress` as the work advances.

        Raises:
            LocasError: There is nothing to study, an argument or example is invalid, the teacher
                fails, or the method doesn't work on this backbone or memory.
        """
        self._check_learning()
        questions = QuestionConfig(teacher=teacher, teacher_model=teacher_model)
        config = StudyConfig(effort, seed, questions=questions)
        method = None if method is None else new_method(method, config)
        check_method(self._backbone, self._memory, method)
        example_set = load_examples(examples, self._backbone)
        if budget is not None:
            require_at_least("The budget", budget, 2)
        generator = new_generator(self._backbone, generator, questions, seed)
        with self._writing() as state:
            if example_set:
                example_set.add_to(state)
            return study_sources(state, generator, config, budget, progress or _silent, method)

    def sync(
        self,
        *,
        exclude: str | Sequence[str] = (),
        drop: syncing.Paths = (),
        study: bool | None = None,
        dry_run: bool = False,
        confirm: Callable[[SyncPlan], bool] | None = None,
        progress: ProgressCallback | None = None,
    ) -> SyncPlan:
        """Bring the memory up to date with the files and folders that it has read.

        A deleted file leaves search and study, but only `forget` erases it.

        Args:
            exclude: More patterns, as in `.gitignore`, of files that its folders leave out.
            drop: Files or folders to stop following. Their files count as deleted.
            study: Whether to study the new text. Default: if the memory has been studied.
            dry_run: Return the plan, and change nothing.
            confirm: Called with a plan that removes files. They are kept unless it returns True.
            progress: Called with a `StudyProgress` as the work advances.

        Raises:
            LocasError: A folder is missing or unmounted, or an argument is invalid.
        """
        self._check_learning()
        self._loop = None
        state, progress = self._state, progress or _silent
        return syncing.sync(state, exclude, drop, study, dry_run, confirm, progress)

    def watch(
        self,
        *,
        study: bool | None = None,
        confirm: Callable[[SyncPlan], bool] | None = None,
        progress: ProgressCallback | None = None,
    ) -> Iterator[SyncPlan]:
        """Keep calling `sync`, and yield each plan that changed something. An error, such as a
        missing folder, becomes a `UserWarning`, and the watch goes on.

        Args:
            study, confirm, progress: As in `sync`.
        """
        self._check_learning()
        return syncing.watch(lambda: self.sync(study=study, confirm=confirm, progress=progress))

    def forget(self, source: str, progress: ProgressCallback | None = None) -> None:
        """Remove a source from the text, the drills, the history and the weights.

        Its direct slots are removed. The other slots return to a checkpoint from before the source,
        and what came after it is read again. Copies and exports are not affected.

        Args:
            source: The source's name, or the path of its file or folder.
            progress: Called with a `StudyProgress` as the work advances.

        Raises:
            LocasError: No source has that name.
        """
        self._check_learning()
        with self._writing() as state:
            name = require_text("The source's name", source)
            self._retriever.sync()  # a retriever with its own files may hold the source already
            forget(state.storage, name, state, progress or _silent)
        self._retriever.sync()

    def statements(self, speaker: str = USER) -> list[Statement]:
        """List the sentences that were said in chats, oldest first, and what superseded any.

        Args:
            speaker: Whose statements: "User", "Assistant", or a name in an imported chat.
        """
        return list_statements(self._storage.catalogue.corpus, speaker)

    def forget_statement(self, id: str, progress: ProgressCallback | None = None) -> None:
        """Remove one statement as `forget` does a source. The rest of its chat is kept.

        Args:
            id: The `id` of one of `statements()`.
            progress: Called with a `StudyProgress` as the work advances.

        Raises:
            LocasError: No statement has that id.
        """
        self._check_learning()
        target = StatementId(require_text("The statement's id", id))
        with self._writing() as state:
            self._retriever.sync()
            forget(state.storage, target, state, progress or _silent)
        self._retriever.sync()

    def pin(self, source: str, pinned: bool = True) -> None:
        """Keep a source from being retired from study when the memory reaches its budget.

        Args:
            source: The source's name or path.
            pinned: False removes the pin.

        Raises:
            LocasError: No source has that name.
        """
        catalogue = self._storage.catalogue
        catalogue.set_pinned(catalogue.named(require_text("The source's name", source)), pinned)

    def compress(
        self,
        width: int,
        *,
        method: str = "refit",
        text: str | None = None,
        progress: ProgressCallback | None = None,
    ) -> None:
        """Reduce the number of trained slots. Direct slots are left as they are.

        Args:
            width: The slots to leave in each layer.
            method: "refit" fits them on the sources. "nl-svd" needs no data, and is for ReLU slots.
            text: More text for "refit", which a memory with no sources needs.
            progress: Called with a `StudyProgress` as the work advances.

        Raises:
            LocasError: The width is not smaller, or the method is unknown or can't be applied.
        """
        self._check_learning()
        with self._writing() as state:
            compress(
                state, width, method, text and require_text("The text", text), progress or _silent
            )

    def score(
        self,
        text: Text | TokenIds,
        window: int | None = None,
        *,
        max_tokens: int | None = None,
        progress: Callable[[Progress], None] | None = None,
    ) -> Report:
        """Measure a text's loss as `read` does, without learning.

        Args:
            text: As in `read`.
            window: As in `read`.
            max_tokens: Stop at this position in the text.
            progress: Called with a `Progress` after each chunk.

        Raises:
            LocasError: The text has under two tokens, or an argument is invalid.
        """
        self._check_attached()
        _check_limit(max_tokens)
        ids = self._ids(text)
        return self._scoring_loop(window).run(ids, max_tokens, progress)

    def estimate_ram(self, window: int | None = None) -> int:
        """Estimate the peak bytes that `read` would take.

        Args:
            window: As in `read`.

        Raises:
            LocasError: The window is invalid, or clearly needs more RAM than is free.
        """
        return reading_footprint(self._backbone, self._memory.recipe, window).total

    def estimate_study_ram(self, budget: int | None = None) -> int:
        """Estimate the peak bytes that `study` would take once the memory has reached its budget.

        Args:
            budget: As in `study`. Default: the memory's own budget.
        """
        return default_peak_bytes(self._backbone, budget or self._memory.recipe.budget)

    def count_tokens(self, text: Text | TokenIds) -> int:
        """Count the tokens that `read` would take.

        Args:
            text: As in `read`.

        Raises:
            LocasError: The text has under two tokens, or is not a string.
        """
        return sum(1 for _ in self._ids(text))

    def complete(
        self,
        prompt: str | TokenIds = "",
        *,
        max_tokens: int = 200,
        temperature: float = 0.0,
        seed: int | None = None,
        window: int | None = None,
        learn: bool = False,
        source: str = writing.WRITTEN,
        on_text: Callable[[str], None] | None = None,
    ) -> str:
        """Continue the text from where reading stopped.

        Args:
            prompt: Text, or token ids, to append before generating.
            max_tokens: The most tokens to generate.
            temperature: For sampling. Zero is greedy decoding.
            seed: For sampling. Default: torch's global generator.
            window: As in `read`. Default: that of the text being continued.
            learn: Read the prompt and each chunk of output as it is generated, so that the memory
                holds what leaves the window. The next call then goes on from this one's end.
            source: With `learn`, the name under which the prompt and output become a source.
            on_text: Called with each piece of the output as it is generated.

        Raises:
            LocasError: There is no text to continue, an argument is invalid, or a loss or gradient
                is not finite.
        """
        self._check_attached()
        backbone, name = self._backbone, require_text("The source's name", source)
        ids = token_ids(prompt, backbone, 1) or backbone.tokens.encode(
            require_text("The prompt", prompt)
        )
        request = writing.Completion(ids, max_tokens, temperature, seed, on_text)
        if (last := self._loop) is None:
            last = self._scoring_loop(window)
            self._storage.seek_to_end(last)
            self._loop = last if window is None else None
        size = last.cache.size if window is None else backbone.new_cache(window).size
        if not learn:
            loop = self._scoring_loop(size)
            loop.continue_from(last)
            return writing.complete(loop, request)
        self._check_learning()
        with self._writing() as state:
            loop = state.new_read_loop(size)
            loop.continue_from(last)
            self._loop = loop
            return writing.complete_and_learn(state, loop, request, name or writing.WRITTEN)

    def slots(
        self,
        text: Text | TokenIds | None = None,
        *,
        layer: int | None = None,
        index: int | None = None,
        limit: int = 10,
        top: int = 5,
        max_tokens: int = 8192,
    ) -> list[Slot]:
        """Show what trained slots have learned: the text that fires each, and what it promotes.

        Args:
            text: What to run the slots on, as in `read`. Default: the memory's sources.
            layer: Only the slots in this one of `memory.layers`.
            index: Only the slot with this number in its layer.
            limit: The most slots to describe. Those with the largest output come first.
            top: The number of examples, and of promoted tokens, for each slot.
            max_tokens: The most tokens of text to run.

        Raises:
            LocasError: There are no trained slots or no text, or an argument is invalid.
        """
        self._check_attached()
        backbone, catalogue = self._backbone, self._storage.catalogue
        sources = (backbone.tokens.stream(catalogue.text(each.id)) for each in catalogue.sources())
        texts = sources if text is None else [self._ids(text)]
        return inspect_slots(backbone, self._memory, texts, layer, index, limit, top, max_tokens)

    def ask(
        self,
        question: Question,
        *,
        max_tokens: int = 200,
        temperature: float = 0.0,
        stream: bool = False,
        closed_book: bool = False,
    ) -> Answer:
        """Answer from the weights and from retrieved excerpts, which become `Answer.sources`.

        Args:
            question: A string, or OpenAI-style messages.
            max_tokens: The most tokens to generate.
            temperature: For sampling. Zero is greedy decoding.
            stream: Return at once, and generate as the caller iterates over the answer.
            closed_book: Skip retrieval, and answer from the weights alone.

        Raises:
            LocasError: The question is malformed or too long, or an argument is invalid.
        """
        self._check_attached()
        retriever = None if closed_book else self._retriever
        reply = answer(self._backbone, question, max_tokens, temperature, retriever, self._prefixes)
        if reply.closed_book and self._memory.direct and self._backbone.adapter:
            reply.find_recited = self._storage.catalogue.drill_store.recited
        if not stream:
            list(reply)
        return reply

    def search(
        self,
        query: str,
        limit: int = 5,
        *,
        source: str | None = None,
        since: str | datetime.date | None = None,
        until: str | datetime.date | None = None,
    ) -> list[Hit]:
        """Find the excerpts that best match a query. Each `Hit` has an `excerpt` and a `score`.

        Args:
            query: A question or some words, with no syntax.
            limit: The most hits to return.
            source: Search only this source, the sources in this folder, or a glob pattern's.
            since: Search only the sources dated on or after this day.
            until: Search only the sources dated on or before this day.

        Raises:
            LocasError: The query is empty, no source matches, or an argument is invalid.
        """
        filters = checked_search(query, limit, source, since, until)
        return self._retriever.search(query, limit, filters)

    def export(
        self,
        path: str | PathLike[str],
        format: str = "hf",
        *,
        adapter: bool = False,
        base: str | PathLike[str] | None = None,
        overwrite: bool = False,
    ) -> Export:
        """Write the memory in a form that runs without Locas.

        Args:
            path: The file or folder to write.
            format: "hf" or "gguf" for the backbone with the memory folded in, "peft" for a LoRA.
            adapter: With "gguf", write a LoRA.
            base: Where a LoRA's widened base model is. It is written if it is missing.
            overwrite: Replace an earlier export at `path`.

        Raises:
            LocasError: The path is taken, or the format can't hold this backbone or memory.
        """
        self._check_attached()
        places = Path(path), None if base is None else Path(base)
        return export(
            self._backbone, self._memory, places[0], format, adapter, places[1], overwrite
        )

    def load_memory(self, path: str | PathLike[str] | Memory) -> None:
        """Switch to another memory. It has no sources, and what it learns is not stored.

        Args:
            path: A memory file, or a `Memory`, which is copied.

        Raises:
            LocasError: The file is missing or damaged, or was made with another backbone.
        """
        self._check_attached()
        name = "The memory" if isinstance(path, Memory) else str(path)
        memory = (path if isinstance(path, Memory) else Memory.load(path)).without_sources()
        self._state.use(memory.cloned(), name, "Load that model, or start a new memory.")
        self._storage, self._loop = RamStorage(self._memory.cloned()), None
        if self._embedder:
            set_embedder(self._storage, memory, self._embedder)
        self._retriever.sync()

    @contextmanager
    def disable_memory(self) -> Iterator[None]:
        """Run the backbone without the memory until the block ends."""
        with self._backbone.use_adapter(None):
            yield

    def detach(self) -> PreTrainedModel:
        """Remove the hooks permanently and return the backbone. The memory can still be saved."""
        self._backbone.detach()
        self._backbone.w8a8 = None
        self._prefixes.drop()
        self._loop = None
        return self.hf_model

    @property
    def _state(self) -> ModelState:
        return ModelState(self._backbone, self._memory, self._storage)

    @contextmanager
    def _writing(self) -> Iterator[ModelState]:
        self._loop = None
        self._prefixes.drop()
        with self._state.writing():
            yield self._state

    def _scoring_loop(self, window: int | None) -> ReadLoop:
        backbone, memory = self._backbone, self._memory
        layers = memory.layers or memory_layers(backbone, memory.recipe)
        scorer = Scorer(backbone, 0 if memory.direct else min(layers))
        return ReadLoop(backbone, scorer, backbone.new_cache(window), memory.recipe.chunk)

    def _ids(self, text: Text | TokenIds) -> Iterator[int]:
        tokens, ids = self._backbone.tokens, token_ids(text, self._backbone)
        return iter(ids) if ids else tokens.stream(checked_pieces(text, tokens, "The text"))

    def _check_learning(self) -> None:
        self._check_attached()
        if self._backbone.adapter is None:
            raise LocasError("The memory is disabled, so it can't learn. Use score() instead.")

    def _check_attached(self) -> None:
        if not self._backbone.attached:
            raise LocasError("This model was detached. Call locas.attach() again.")


def _check_limit(max_tokens: int | None) -> None:
    if max_tokens is not None:
        require_at_least("max_tokens", max_tokens, 2)


def _silent(_: StudyProgress) -> None:
    """The default progress callback: the library prints nothing."""
