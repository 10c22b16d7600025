"""Checks what callers pass to a model, before anything is changed."""

import datetime
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from locas.backbone.fingerprint import same_backbone
from locas.backbone.frozen import Backbone
from locas.backbone.tokens import Tokens
from locas.errors import LocasError, require_text
from locas.memory.glu import Memory

Text = str | Iterable[str]
"""One source: a string, or an iterable of its pieces."""


def checked_pieces(text: Text, tokens: Tokens, name: str) -> Iterator[str]:
    """The pieces of `text`, once enough are seen to know that there is something to predict."""
    if isinstance(text, bytes) or not isinstance(text, Iterable):
        raise LocasError(
            f"The text must be a string or an iterable of strings, not {type(text).__name__}."
        )
    given = [text] if isinstance(text, str) else text
    pieces = (require_text("The text", piece) for piece in given)
    head = ""
    for piece in pieces:
        head += piece
        if head.strip() and len(list(islice(tokens.stream([head]), 2))) == 2:
            return chain([head], pieces)
    if not head.strip():
        raise LocasError(f"{name} is empty: there is no text to read.")
    raise LocasError(f"{name} is too short: it is one token, and reading takes two or more.")


def iso_date(date: str | datetime.date | None) -> str | None:
    if date is None or isinstance(date, datetime.date):
        return None if date is None else date.isoformat()
    try:
        datetime.datetime.fromisoformat(date)
    except (TypeError, ValueError) as error:
        raise LocasError(f"{date!r} is not an ISO date, such as 2025-03-14.") from error
    return date


def check_fits(memory: Memory, backbone: Backbone, name: str, advice: str) -> None:
    """Refuse a memory that was made with another backbone."""
    if not same_backbone(memory.fingerprint, backbone.fingerprint):
        loaded = "has other weights" if memory.model == backbone.name else f"is {backbone.name}"
        raise LocasError(
            f"{name} was made with {memory.model}, but the loaded model {loaded}. {advice}"
        )
    if memory.layers and (
        max(memory.layers) >= backbone.depth or memory.keys.shape[2] != backbone.hidden_size
    ):
        raise LocasError(f"{name} is damaged: its shapes don't fit {backbone.name}.")
