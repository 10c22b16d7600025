"""`Model`: what a user holds. Each method checks its arguments and calls the layer below."""

import datetime
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from locas.backbone.frozen import Backbone
from locas.errors import LocasError, require_at_least, require_text
from locas.export import Export
from locas.export.formats import export
from locas.learn.learner import MemoryLearner
from locas.learn.reading import Learner, Progress, Reading, Report, Scorer
from locas.memory.slots import Memory
from locas.model.arguments import Text, check_fits, checked_pieces, iso_date
from locas.model.stored import StoredMemory
from locas.model.unstored import Unstored
from locas.recall.answers import Answer, answer
from locas.recall.generation import check_sampling, generate
from locas.recall.prompts import Question
from locas.sources.examples import Examples, drills_of
from locas.sources.files import TextFile
from locas.sources.shelf import Shelf
from locas.study.session import Plan, StudyProgress, StudyReport, study
from locas.study.training import check_trainable
from locas.study.writing import Writer


class Model:
    """A backbone with a memory, from `load`, `attach` or `open`. For one thread at a time."""

    def __init__(
        self, backbone: Backbone, memory: Memory, stored: StoredMemory | None = None
    ) -> None:
        self._backbone = backbone
        self._memory = memory
        self._stored = stored
        self._unstored = Unstored()  # the sources, while there is no store to keep them
        self._reading: Reading | None = None  # where `complete` goes on from
        backbone.beside = memory

    @property
    def memory(self) -> Memory:
        return self._memory

    @property
    def hf_model(self) -> PreTrainedModel:
        """The transformers model. Its own calls, `generate` included, see the memory."""
        return self._backbone.model

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._backbone.tokens.tokenizer

    def read(
        self,
        text: Text,
        source: str | None = None,
        date: str | datetime.date | None = None,
        window: int | None = None,
        *,
        max_tokens: int | None = None,
        progress: Callable[[Progress], None] | None = None,
    ) -> Report:
        """Learn one source, scoring each chunk before learning it.

        `window` is the most tokens that any token attends to: 2,048 unless the backbone has
        fewer. `max_tokens` stops that far into the source. A stored memory keeps the text under
        `source` and `date`, checkpoints as it goes, and reads only what it has not yet read.
        """
        self._check_learning()
        name = "text" if source is None else require_text("The source's name", source)
        about = name, iso_date(date), text.places if isinstance(text, TextFile) else ()
        size = self._backbone.window(window).size
        pieces = self._checked(text, source or "The text", max_tokens)
        if self._stored is None:
            self._reading = self._start(MemoryLearner(self._backbone, self._memory), size)
            return self._unstored.read(pieces, about, self._reading, max_tokens, progress)
        with self._writing(self._stored):
            reading = self._start(MemoryLearner(self._backbone, self._memory), size)
            accepted = self._stored.accept(self._memory, pieces, about)
            report = self._stored.read(self._memory, accepted, reading, max_tokens, progress)
        self._reading = reading if reading.place else None
        return report

    def study(
        self,
        effort: float = 1.0,
        *,
        examples: Examples | None = None,
        teacher: str | None = None,
        teacher_model: str | None = None,
        seed: int = 0,
        progress: Callable[[StudyProgress], None] | None = None,
    ) -> StudyReport:
        """Rehearse what was read, until questions can reach it. Time grows with `effort`.

        `examples` adds your own questions and answers, or chats. `teacher` is a model or an
        OpenAI-compatible URL to write the drills. What has been studied is skipped.
        """
        self._check_learning()
        check_trainable(self._memory)
        plan = Plan(effort, drills_of(examples) if examples is not None else [], seed)
        writer = Writer(self._backbone, teacher, teacher_model, seed)
        with self._studying(create=bool(plan.examples)) as (shelf, learned):
            return study(self._backbone, self._memory, shelf, writer, plan, learned, progress)

    def score(
        self,
        text: Text,
        window: int | None = None,
        *,
        max_tokens: int | None = None,
        progress: Callable[[Progress], None] | None = None,
    ) -> Report:
        """`read` with learning off. It changes nothing."""
        self._check_attached()
        ids = self._backbone.tokens.stream(self._checked(text, "The text", max_tokens))
        return self._start(Scorer(self._backbone), window).run(ids, max_tokens, progress)

    def count_tokens(self, text: Text) -> int:
        """How many tokens `read` would take."""
        tokens = self._backbone.tokens
        return sum(1 for _ in tokens.stream(checked_pieces(text, tokens, "The text")))

    def complete(self, prompt: str = "", *, max_tokens: int = 200, temperature: float = 0.0) -> str:
        """The text that follows where the reading stopped, and then `prompt`. It learns nothing."""
        self._check_attached()
        check_sampling(max_tokens, temperature)
        tokens, reading = self._backbone.tokens, self._reading
        if reading is None:
            reading = self._start(Scorer(self._backbone), None)
            if self._stored is not None:
                self._stored.return_to_end(reading)
                self._reading = reading
        added = tokens.encode(require_text("The prompt", prompt))
        if not reading.recent and not added:
            raise LocasError("There is nothing to go on from. Read a text, or give a prompt.")
        before = reading.recent or tokens.opening
        window = reading.window.fork()
        ids = generate(self._backbone, window, before[-1:] + added, max_tokens, temperature)
        return "".join(tokens.decode_stream(ids, after=before + added))

    def ask(
        self,
        question: Question,
        *,
        max_tokens: int = 200,
        temperature: float = 0.0,
        stream: bool = False,
        closed_book: bool = False,
    ) -> Answer:
        """Answer a question or chat messages. With `stream`, iterate over the answer to get it.

        The excerpts of its sources that bear on the question go in the prompt, and are the
        answer's `sources`. With `closed_book`, it answers from the weights alone.
        """
        self._check_attached()
        shelf = self._stored.shelf if self._stored else self._unstored.shelf
        reply = answer(
            self._backbone, question, max_tokens, temperature, None if closed_book else shelf
        )
        if not stream:
            list(reply)
        return reply

    def export(
        self,
        path: str | PathLike[str],
        format: str = "hf",
        *,
        adapter: bool = False,
        base: str | PathLike[str] | None = None,
        overwrite: bool = False,
    ) -> Export:
        """Write the backbone with the memory folded in (`hf`, `gguf`), or the memory as a LoRA
        (`peft`, or `gguf` with `adapter`). A LoRA's widened `base` is written if it isn't there."""
        self._check_attached()
        places = Path(path), None if base is None else Path(base)
        return export(
            self._backbone, self._memory, places[0], format, adapter, places[1], overwrite
        )

    def load_memory(self, path: str | PathLike[str]) -> None:
        """Use the memory in a file, which has no sources. A stored memory is no longer written."""
        self._check_attached()
        self._use(Memory.load(path), str(path), "Load that model, or start a new memory.")
        self._stored, self._unstored = None, Unstored()

    @contextmanager
    def disable_memory(self) -> Iterator[None]:
        """Be the bare backbone until the block ends."""
        with self._backbone.adding(None):
            yield

    def detach(self) -> PreTrainedModel:
        """Take the hooks off for good, and return the backbone. The memory can still be saved."""
        self._backbone.detach()
        self._reading = None
        return self.hf_model

    @contextmanager
    def _writing(self, stored: StoredMemory) -> Iterator[None]:
        with stored.writing():
            if stored.exists():  # another process, or an interrupted call, may have left it changed
                advice = "It was replaced since it was opened. Open it again."
                self._use(stored.current(), stored.name, advice)
            yield

    @contextmanager
    def _studying(self, create: bool) -> Iterator[tuple[Shelf, Callable[[Sequence[int]], None]]]:
        if (stored := self._stored) is None or not (create or stored.exists()):
            yield self._unstored.shelf, self._unstored.learned
            return
        with self._writing(stored):
            if not stored.exists():
                stored.create(self._memory)
            with stored.studying(self._memory) as learned:
                yield stored.shelf or self._unstored.shelf, learned

    def _use(self, memory: Memory, name: str, advice: str) -> None:
        check_fits(memory, self._backbone, name, advice)
        memory.model = self.hf_model.name_or_path or memory.model  # the weights may have moved
        self._memory.become(memory.to(self._backbone.device))
        self._reading = None

    def _start(self, learner: Learner, window: int | None) -> Reading:
        chunk = self._memory.recipe.chunk
        return Reading(self._backbone, learner, self._backbone.window(window), chunk)

    def _checked(self, text: Text, name: str, max_tokens: int | None) -> Iterator[str]:
        if max_tokens is not None:
            require_at_least("max_tokens", max_tokens, 2)
        return checked_pieces(text, self._backbone.tokens, name)

    def _check_learning(self) -> None:
        self._check_attached()
        if self._backbone.beside is None:
            raise LocasError("The memory is disabled, so it can't learn. Use score() instead.")

    def _check_attached(self) -> None:
        if not self._backbone.attached:
            raise LocasError("This model was detached. Call locas.attach() again.")
