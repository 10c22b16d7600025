"""The operations behind the server's routes. Every method is thread-safe."""

import datetime
import time
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from locas.backbone.backbone import Adapter
from locas.backbone.loading import load_pretrained
from locas.backbone.sharing import shared_backbones
from locas.errors import LocasError, require_text
from locas.generate.answers import Answer, scale_for_retrieval
from locas.generate.engine import Engine, Generation
from locas.generate.generation import Constraint, Sampling
from locas.generate.prompts import messages_of
from locas.generate.runaway import RunawayGuard
from locas.learn.initialisers import new_memory
from locas.model import forgetting, learning
from locas.model.disk_storage import DiskStorage
from locas.model.storage import accept_text
from locas.recipe import PRESETS
from locas.resident.answerer import ServedBackbone
from locas.resident.host import Host
from locas.retrieval.encoders import Embedder, Vectors
from locas.retrieval.evidence import Evidence
from locas.retrieval.registry import SyncedRetriever
from locas.server.runtime import Limits
from locas.server.runtime.asking import start_host
from locas.server.runtime.background import BackgroundDetector
from locas.server.runtime.cache import MemoryCache
from locas.server.runtime.chats import Chat, ChatFormatter
from locas.server.runtime.replies import Reply, ReplyFormat
from locas.server.runtime.turns import Turns
from locas.server.runtime.worker import TrainingWorker
from locas.store.catalogue import Source
from locas.store.ingest import SourceMeta
from locas.store.store import Store
from locas.text.records import Messages
from locas.text.turns import user_statements

_MAX_CHARS_PER_TOKEN = 32  # a loose bound, to refuse a huge prompt before tokenising it
_EMBEDDED_TOGETHER = 8  # pieces of text, between two of learning's turns


class QueueFullError(LocasError):
    """The queue of replies, or of a memory's sources, is at its limit."""


class PromptTooLongError(LocasError):
    """A prompt has more than `Limits.prompt_tokens` tokens."""


class Runtime:
    """Owns the backbone and the store. `name` is a memory's name, or None for no memory."""

    def __init__(
        self,
        model: str,
        device: str | None,
        dtype: str | None,
        store: Store,
        limits: Limits,
        resumed: Sequence[str] | None = None,
    ) -> None:
        """`resumed` names the memories whose unfinished learning is taken up. Default: all."""
        pretrained = load_pretrained(model, device, dtype)
        backbone, for_learning, for_asking = shared_backbones(*pretrained, 3, dtype is None)
        self._for_asking = ServedBackbone(for_asking, device, dtype)
        self._host: Host | None = None
        self._backbone, self.turns = backbone, Turns()
        self.model, self.store = backbone.name, store
        self.limits = replace(
            limits, prompt_tokens=min(limits.prompt_tokens, backbone.context_length - 1)
        )
        self._formatter = ChatFormatter(backbone)
        self.background = BackgroundDetector()
        self.cache = MemoryCache(backbone, store, limits.cache_mb * 2**20)
        self.worker = TrainingWorker(store, for_learning, self.turns, resumed or store.names())
        self.engine = Engine(backbone, limits.batch, self.turns.serving)

    def listen_for_ask(self) -> None:
        """Answer `locas ask` too, until the runtime is closed."""
        self._host = start_host(self.store, self._for_asking, self.turns)

    def close(self) -> None:
        if self._host:
            self._host.close()
        self.engine.close()
        self.worker.close()

    def chat(
        self, name: str | None, chat: Chat, sampling: Sampling, stops: Sequence[str], count: int
    ) -> tuple[list[Reply], Evidence]:
        """Queue `count` replies, and return them with the evidence in their prompt.

        The caller cancels any reply that it doesn't read to the end.
        """
        self._check_length(len(repr(chat)) // _MAX_CHARS_PER_TOKEN)
        retriever = None
        if name is not None and not chat.closed_book:
            retriever = SyncedRetriever(self.store.folder(name).catalogue.corpus)
        with self.turns.serving():
            prompt = self._formatter.prompt(chat, retriever, self.limits.prompt_tokens)
            self._check_length(len(prompt.ids))
            format = self._formatter.format(chat)
        evidence, prompts = prompt.evidence, [prompt.ids] * count
        if evidence.refusal:
            refusal = self._backbone.tokens.encode(evidence.refusal)
            return [Reply(Generation.of(ids, refusal), format, stops) for ids in prompts], evidence
        open_book = bool(evidence.excerpts)
        return self._generate(
            name, prompts, sampling, stops, format, open_book, chat.user
        ), evidence

    def ask(self, name: str, question: str, max_tokens: int) -> Answer:
        """The whole greedy answer to one question."""
        (reply,), evidence = self.chat(
            name, Chat(messages_of(question)), Sampling(max_tokens), (), 1
        )
        return Answer(iter(list(reply)), evidence.excerpts, evidence)

    def complete(
        self,
        name: str | None,
        prompts: Sequence[str | list[int]],
        sampling: Sampling,
        stops: Sequence[str],
        count: int,
    ) -> list[Reply]:
        """As `chat`, for continuations of each text, or list of token ids."""
        repeated = [ids for ids in map(self._text_prompt, prompts) for _ in range(count)]
        format = ReplyFormat(self._backbone.tokens.decode_stream)
        return self._generate(name, repeated, sampling, stops, format, False)

    def embed(self, embedder: Embedder, texts: Sequence[str], query: bool) -> tuple[Vectors, int]:
        """A unit vector for each text, and the total of tokens. A text that is too long for the
        embedder gets the mean of its pieces, weighted by their lengths."""
        pieces = []
        for row, text in enumerate(texts):
            self._check_length(len(text) // _MAX_CHARS_PER_TOKEN)
            own = embedder.split(text)
            self._check_length(sum(tokens for _, tokens in own))
            pieces += [(row, piece, tokens) for piece, tokens in own]
        vectors = np.zeros((len(texts), embedder.dimensions), np.float32)
        for start in range(0, len(pieces), _EMBEDDED_TOGETHER):
            rows, batch, weights = zip(*pieces[start : start + _EMBEDDED_TOGETHER], strict=True)
            with self.turns.serving():
                embedded = embedder.embed(batch, query)
            np.add.at(vectors, list(rows), embedded * np.array(weights)[:, None])
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors, sum(tokens for *_, tokens in pieces)

    def decode(self, ids: Sequence[int]) -> str:
        return self._backbone.tokens.decode(ids)

    def token_bytes(self, token: int) -> bytes:
        return self._formatter.grammars.token_bytes(token)

    def create(self, name: str) -> None:
        DiskStorage(name, self.store).create(new_memory(self._backbone, PRESETS["default"]))

    def add(self, name: str, text: Iterable[str], meta: SourceMeta) -> list[Source]:
        """Store and index a source, and schedule its training."""
        accept = partial(accept_text, text=text, meta=replace(meta, queued=True))
        self._check_queue(name)
        sources = self._storage(name).accept(self.cache.get(name), accept)
        self.worker.schedule(name)
        return sources

    def remember(self, name: str, messages: Messages) -> list[str]:
        """Store what the user has stated in a chat, and return the statements that were new."""
        turns = user_statements(messages, datetime.date.today().isoformat())
        with self.turns.serving():
            if not turns or self.background.is_background(name, messages):
                return []
        new = learning.remember(self._storage(name), self.cache.get(name), turns)
        if new:
            self.worker.schedule(name)
        return [turn.text for turn in turns[len(turns) - new :]]

    def forget(self, name: str, sources: forgetting.Target) -> None:
        """Erase sources at once, and schedule the relearning of the remaining ones."""
        storage = DiskStorage(name, self.store)
        with self.worker.suspended(name), storage.writing():
            forgetting.forget(storage, sources)
        self._evict(name)
        self.worker.schedule(name)

    def delete(self, name: str) -> None:
        with self.worker.suspended(name):
            self.store.remove(name)
        self._evict(name)

    def evict_idle(self) -> None:
        """Free the memories and the chats' KV caches that have not been used lately."""
        self.cache.evict_idle(seconds := self.limits.idle_seconds)
        self.engine.prefixes.drop(lambda turn: time.monotonic() - turn.kept_at > seconds)

    def _evict(self, name: str) -> None:
        self.cache.evict(name)
        self.engine.prefixes.drop(
            lambda turn: isinstance(turn.owner, tuple) and turn.owner[0] == name
        )
        self.worker.errors.pop(name, None)

    def _text_prompt(self, prompt: str | list[int]) -> list[int]:
        tokens, vocabulary = self._backbone.tokens, len(self._backbone.head.weight)
        if isinstance(prompt, str):
            self._check_length(len(require_text("The prompt", prompt)) // _MAX_CHARS_PER_TOKEN)
            prompt = tokens.opening + tokens.encode(prompt)
        if not prompt:
            raise LocasError("The prompt is empty.")
        if not all(0 <= token < vocabulary for token in prompt):
            raise LocasError(
                f"Token ids must be from 0 to {vocabulary - 1}. Use the tokenizer of {self.model}."
            )
        self._check_length(len(prompt))
        return prompt

    def _generate(
        self,
        name: str | None,
        prompts: Sequence[list[int]],
        sampling: Sampling,
        stops: Sequence[str],
        format: ReplyFormat,
        open_book: bool,
        user: Hashable = None,
    ) -> list[Reply]:
        if len(prompts) > (limit := self.limits.batch + self.limits.queue):
            raise LocasError(f"A request can ask for at most {limit} replies.")
        sampling = replace(sampling, max_tokens=min(sampling.max_tokens, self.limits.reply_tokens))

        def adapter() -> Adapter | None:
            return scale_for_retrieval(self.cache.get(name), open_book) if name else None

        adapter()  # refuses an unusable memory before anything is queued

        def constraint(prompt: list[int]) -> Constraint | None:
            own = format.constraint.fork() if format.constraint else None
            if own and format.is_json:  # a long list may be copied from a long prompt
                return RunawayGuard(own, self._formatter.grammars, patience=len(prompt))
            return own

        generations = [
            Generation(
                prompt,
                adapter,
                sampling if sampling.seed is None else replace(sampling, seed=sampling.seed + n),
                constraint(prompt),
                None if user is None else (name, user),
            )
            for n, prompt in enumerate(prompts)
        ]
        if not self.engine.submit(generations, self.limits.queue):
            raise QueueFullError(
                f"{self.limits.queue} replies are waiting already. Try again soon."
            )
        return [Reply(each, format, stops) for each in generations]

    def _check_queue(self, name: str) -> None:
        limit = self.limits.queued_sources
        sources = self.store.folder(name).catalogue.sources()
        if len({source.name for source in sources if source.queued}) >= limit:
            raise QueueFullError(
                f"{limit:,} sources of {name} are waiting to be learned. Try again later."
            )

    def _storage(self, name: str) -> DiskStorage:
        storage = DiskStorage(name, self.store)
        storage.exists()  # after this, writing to a deleted memory fails and can't recreate it
        return storage

    def _check_length(self, tokens: int) -> None:
        if tokens > self.limits.prompt_tokens:
            raise PromptTooLongError(
                f"The prompt is over the limit of {self.limits.prompt_tokens:,} tokens. "
                "Shorten it, or add the long part to the memory as a source."
            )
