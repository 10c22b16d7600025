"""Turns a question into a prompt, and the model's tokens into an answer."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from locas.backbone.backbone import Adapter, Backbone
from locas.backbone.tokens import Tokens
from locas.errors import LocasError
from locas.generate.generation import check_sampling, generate
from locas.generate.prefixes import PrefixCache
from locas.generate.prompts import Question, messages_of, prompt_for
from locas.generate.turns import for_last_message
from locas.memory.slots import Memory
from locas.retrieval.evidence import Evidence, Status, Verdict, gather_evidence
from locas.retrieval.registry import SyncedRetriever
from locas.text.excerpts import Excerpt
from locas.text.reasoning import strip_reasoning
from locas.text.records import Messages

OPEN_BOOK = 0.2  # scales a studied memory's output when the prompt has excerpts


class Answer:
    """A reply that is generated as it is consumed. Iterate over it to stream pieces of text.

    Attributes:
        text: The whole reply. Reading it finishes the generation.
        sources: The retrieved excerpts that were in the prompt, best first.
        closed_book: Whether the prompt had no excerpts.
        citations: The sources that support the reply. Reading them finishes the generation.
        status: "grounded" if there are citations, "not_found" if the question is about the
            sources and they don't say, and otherwise "general". Likewise.
        recited: For a closed-book reply, the excerpts whose statement it recites. Likewise.
    """

    def __init__(
        self,
        pieces: Iterator[str],
        sources: Sequence[Excerpt] = (),
        evidence: Evidence | None = None,
    ) -> None:
        self.sources = list(sources)
        self.closed_book = not sources
        self._evidence = evidence or Evidence(excerpts=sources)
        self.find_recited: Callable[[str], list[Excerpt]] = lambda _: []
        self._pieces = pieces
        self._consumed: list[str] = []

    def __iter__(self) -> Iterator[str]:
        yield from list(self._consumed)
        for piece in self._pieces:
            self._consumed.append(piece)
            yield piece

    @property
    def text(self) -> str:
        return "".join(self)

    @property
    def citations(self) -> list[Excerpt]:
        return self._verdict.citations

    @property
    def status(self) -> Status:
        return self._verdict.status

    @property
    def recited(self) -> list[Excerpt]:
        return self.find_recited(self.text)

    @cached_property
    def _verdict(self) -> Verdict:
        return self._evidence.verdict(self.text)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Answer({''.join(self._consumed)!r})"


@dataclass(frozen=True)
class Prompt:
    """A prompt's token ids, and the evidence in it.

    If `evidence.refusal` is set, that is the reply, and nothing is generated. Either way,
    `evidence.verdict(reply)` gives the reply's status and citations.
    """

    ids: list[int]
    evidence: Evidence


def answer(
    backbone: Backbone,
    question: Question,
    max_tokens: int,
    temperature: float,
    retriever: SyncedRetriever | None = None,
    prefixes: PrefixCache | None = None,
) -> Answer:
    """Validate the arguments and build the prompt at once; generate lazily."""
    check_sampling(max_tokens, temperature)
    prepared = prepare_prompt(backbone, messages_of(question), retriever)
    prompt, evidence, excerpts = prepared.ids, prepared.evidence, prepared.evidence.excerpts
    if len(prompt) > backbone.context_length:
        raise LocasError(
            f"The question is {len(prompt):,} tokens long, and {backbone.name} takes at most "
            f"{backbone.context_length:,}. Shorten it, or have the memory read the long part."
        )
    if evidence.refusal:
        return Answer(iter([evidence.refusal]), excerpts, evidence)
    memory = scale_for_retrieval(backbone.adapter, bool(excerpts))
    kept = prefixes or PrefixCache(backbone)

    def ids() -> Iterator[int]:
        adapter = for_last_message(backbone, memory, prompt)
        turn, reply = kept.begin("caller", adapter, prompt), []
        with backbone.use_adapter(adapter):
            tokens = generate(
                backbone, turn.cache, prompt[len(turn.cache) :], max_tokens, temperature
            )
        for token in tokens:
            reply.append(token)
            yield token
        kept.keep(turn, adapter, reply)

    return Answer(reply_pieces(backbone.tokens, ids(), prompt), excerpts, evidence)


def prepare_prompt(
    backbone: Backbone,
    messages: Messages,
    retriever: SyncedRetriever | None,
    limit: int | None = None,
) -> Prompt:
    """Retrieve for the last message, and keep the excerpts that fit in `limit` tokens."""
    evidence = gather_evidence(retriever, messages)
    while True:
        ids = prompt_for(backbone.tokens, messages, evidence.passages())
        if not evidence.excerpts or len(ids) <= (limit or backbone.context_length) * 7 // 8:
            return Prompt(ids, evidence)
        evidence = replace(evidence, excerpts=evidence.excerpts[:-1])


def open_book_prompt(
    backbone: Backbone,
    messages: Messages,
    retriever: SyncedRetriever | None,
    limit: int | None = None,
) -> tuple[list[int], list[Excerpt]]:
    """The ids and the excerpts of `prepare_prompt`, for a caller that never declines."""
    prompt = prepare_prompt(backbone, messages, retriever, limit)
    return prompt.ids, list(prompt.evidence.excerpts)


def scale_for_retrieval(adapter: Adapter | None, excerpts: bool) -> Adapter | None:
    """With excerpts, leave out direct slots and scale down a gradient-studied memory. Either would
    otherwise recite, and ignore the excerpts."""
    if excerpts and isinstance(adapter, Memory) and (adapter.studied or adapter.direct):
        scales = OPEN_BOOK * adapter.scales if adapter.studied else adapter.scales
        return replace(adapter, scales=scales, direct=None)
    return adapter


def reply_text(tokens: Tokens, ids: list[int], prompt: list[int]) -> str:
    """Decode a whole reply, as `answer` does."""
    return "".join(reply_pieces(tokens, ids, prompt))


def reply_pieces(tokens: Tokens, ids: Iterable[int], prompt: list[int]) -> Iterator[str]:
    """Decode a reply as a stream, without its reasoning or surrounding white space."""
    # A base model goes on to invent the next question, so its answer is one line.
    pieces = strip_reasoning(tokens.decode_stream(ids, after=prompt))
    return _trimmed(pieces, one_line=not tokens.has_chat_template)


def _trimmed(pieces: Iterable[str], one_line: bool) -> Iterator[str]:
    """The pieces with no white space at either end of the whole."""
    held, begun = "", False
    for piece in pieces:
        held = held + piece if begun else piece.lstrip()
        ended = one_line and "\n" in held
        if ended:
            held = held.partition("\n")[0]
        if text := held.rstrip():
            yield text
            held, begun = held[len(text) :], True
        if ended:
            return


def until_stop(pieces: Iterable[str], stops: Sequence[str]) -> Generator[str, None, bool]:
    """Yield the text before the first stop sequence, and return whether one was found."""
    held, stops = "", [stop for stop in stops if stop]
    for piece in pieces:
        held += piece
        if found := [at for stop in stops if (at := held.find(stop)) >= 0]:
            yield held[: min(found)]
            return True
        # Hold back a suffix that may be the start of a stop sequence.
        begun = (n for n in range(len(held)) if any(stop.startswith(held[n:]) for stop in stops))
        safe = next(begun, len(held))
        yield held[:safe]
        held = held[safe:]
    yield held
    return False
