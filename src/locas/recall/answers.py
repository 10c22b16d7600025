"""Turns a question into a prompt, and the model's tokens into an answer."""

from collections.abc import Iterable, Iterator, Sequence

from locas.backbone.frozen import Backbone
from locas.backbone.tokens import Tokens
from locas.errors import LocasError
from locas.recall.generation import check_sampling, generate
from locas.recall.prompts import Question, messages_of, prompt_for
from locas.recall.thoughts import spoken
from locas.sources.excerpts import Excerpt
from locas.sources.shelf import Messages, Shelf

EXCERPTS = 3  # the most in one prompt


class Answer:
    """Iterate over it for pieces of text as they are generated; `text` is all of them."""

    def __init__(self, pieces: Iterator[str], sources: Sequence[Excerpt] = ()) -> None:
        self.sources = list(sources)  # those in the prompt, best first
        self.closed_book = not sources
        self._pieces = pieces
        self._given: list[str] = []

    def __iter__(self) -> Iterator[str]:
        yield from list(self._given)
        for piece in self._pieces:
            self._given.append(piece)
            yield piece

    @property
    def text(self) -> str:
        return "".join(self)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Answer({''.join(self._given)!r})"


def answer(
    backbone: Backbone,
    question: Question,
    max_tokens: int,
    temperature: float,
    shelf: Shelf | None = None,
) -> Answer:
    """Checks its arguments at once, and generates only as the answer is consumed."""
    check_sampling(max_tokens, temperature)
    prompt, excerpts = open_book_prompt(backbone, messages_of(question), shelf)
    if len(prompt) > backbone.positions:
        raise LocasError(
            f"The question is {len(prompt):,} tokens long, and {backbone.name} takes at most "
            f"{backbone.positions:,}. Shorten it, or have the memory read the long part."
        )
    window = backbone.window(backbone.positions)
    ids = generate(backbone, window, prompt, max_tokens, temperature)
    return Answer(_reply(backbone.tokens, ids, prompt), excerpts)


def open_book_prompt(
    backbone: Backbone, messages: Messages, shelf: Shelf | None
) -> tuple[list[int], list[Excerpt]]:
    """With as many of the excerpts that bear on the last message as fit."""
    last = messages[-1]
    excerpts = shelf.search(last["content"], EXCERPTS) if shelf and last["role"] == "user" else []
    while True:
        prompt = prompt_for(backbone.tokens, messages, excerpts)
        if not excerpts or len(prompt) <= backbone.positions * 7 // 8:
            return prompt, excerpts
        excerpts.pop()


def reply_text(tokens: Tokens, ids: list[int], prompt: list[int]) -> str:
    """What `answer` makes of the same generated tokens."""
    return "".join(_reply(tokens, ids, prompt))


def _reply(tokens: Tokens, ids: Iterable[int], prompt: list[int]) -> Iterator[str]:
    # A base model goes on to invent the next question, so its answer is one line.
    pieces = spoken(tokens.decode_stream(ids, after=prompt))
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
