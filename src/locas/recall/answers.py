"""Turns a question into a prompt, and the model's tokens into an answer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from locas.backbone.frozen import Backbone
from locas.backbone.tokens import Tokens
from locas.errors import LocasError, require_text
from locas.recall.generation import check_sampling, generate

Question = str | Sequence[Mapping[str, str]]
"""A question, or chat messages with a `role` and a `content`."""

_LABELS = {"system": "", "user": "Question: ", "assistant": "Answer: "}


class Answer:
    """Iterate over it for pieces of text as they are generated; `text` is all of them."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self.sources: list[str] = []  # those quoted in the prompt: none, in a closed-book answer
        self.closed_book = True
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


def answer(backbone: Backbone, question: Question, max_tokens: int, temperature: float) -> Answer:
    """Checks its arguments at once, and generates only as the answer is consumed."""
    check_sampling(max_tokens, temperature)
    tokens = backbone.tokens
    prompt = prompt_for(tokens, _messages(question))
    if len(prompt) > backbone.positions:
        raise LocasError(
            f"The question is {len(prompt):,} tokens long, and {backbone.name} takes at most "
            f"{backbone.positions:,}. Shorten it, or have the memory read the long part."
        )
    window = backbone.window(backbone.positions)
    ids = generate(backbone, window, prompt, max_tokens, temperature)
    return Answer(_reply(tokens, ids, prompt))


def prompt_for(tokens: Tokens, messages: list[dict[str, str]]) -> list[int]:
    if tokens.has_chat_template:
        return tokens.encode_chat(messages)
    lines = [_LABELS[message["role"]] + message["content"] for message in messages]
    return tokens.opening + tokens.encode("\n".join([*lines, "Answer:"]))


def reply_text(tokens: Tokens, ids: list[int], prompt: list[int]) -> str:
    """What `answer` makes of the same generated tokens."""
    return "".join(_reply(tokens, ids, prompt))


def _reply(tokens: Tokens, ids: Iterable[int], prompt: list[int]) -> Iterator[str]:
    # A base model goes on to invent the next question, so its answer is one line.
    pieces = tokens.decode_stream(ids, after=prompt)
    return _trimmed(pieces, one_line=not tokens.has_chat_template)


def _messages(question: Question) -> list[dict[str, str]]:
    messages = [{"role": "user", "content": question}] if isinstance(question, str) else question
    if not isinstance(messages, Sequence) or not all(
        isinstance(message, Mapping) and message.get("role") in _LABELS for message in messages
    ):
        raise LocasError(
            "A question is a string, or a list of messages that each have a `content` "
            f"and a `role` of {', '.join(_LABELS)}."
        )
    for message in messages:
        require_text("A message's content", message.get("content"))
    if not any(message["content"].strip() for message in messages):
        raise LocasError("The question is empty.")
    return [dict(message) for message in messages]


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
