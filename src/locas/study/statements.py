"""An excerpt as statements that stand alone: in a dialogue, each says who it is about."""

import datetime
import re
from collections.abc import Iterator
from dataclasses import dataclass

from locas.sources.excerpts import Excerpt
from locas.sources.turns import ASSISTANT, USER
from locas.sources.words import content_words, sentences

# The user is the one who will later ask, and so is "I" in a question and "you" in a reply.
_STAND_IN = "Robin"  # for the user, since questions are best written about someone with a name
_TURN = re.compile(r"([^\W\d][\w.'-]*(?: [\w.'-]+){0,2}): (.+)")
_OWN = re.compile(r"\b(I|[Mm]y|me|mine|[Ww]e|[Oo]ur|us)\b")
_SHORTEST = 3  # content words in something said. Fewer are pleasantries
_LONGEST = 400  # characters in a statement

_THIRD = {
    "i'm": "{} is", "i am": "{} is", "i've": "{} has", "i have": "{} has", "i'll": "{} will",
    "i'd": "{} would", "i": "{}", "me": "{}", "myself": "{}", "my": "{}'s", "mine": "{}'s",
    "we": "{} and others", "our": "{}'s", "we're": "{} and others are",
}  # fmt: skip
_SECOND = {
    "i'm": "you're", "i am": "you are", "i was": "you were", "i've": "you've", "i'll": "you'll",
    "i'd": "you'd", "i": "you", "me": "you", "myself": "yourself", "my": "your", "mine": "yours",
    "we": "you", "we're": "you're", "we've": "you've", "our": "your", "us": "you",
}  # fmt: skip
_FIRST = {
    "robin's": "my", "does robin": "do I", "is robin": "am I", "has robin": "have I",
    "robin and others": "we", "robin": "I", "his": "my", "her": "my", "he": "I", "she": "I",
}  # fmt: skip


@dataclass(frozen=True)
class Statement:
    text: str  # what questions are written about
    reply: str  # what answers are taken from
    context: str  # the text, after what its pronouns may refer to
    speaker: str | None = None
    date: datetime.date | None = None  # on which it was said

    def asked(self, question: str) -> str:
        """A question about the text, as the one who will ask it would put it."""
        return _swapped(question, _FIRST) if self.speaker == USER else question


def statements(excerpt: Excerpt) -> list[Statement]:
    turns = [_TURN.fullmatch(line) for line in excerpt.text.splitlines() if line.strip()]
    spoken = [turn for turn in turns if turn and turn[1] != "Date"]
    if 2 * len(spoken) >= len(turns) and any(
        t[1] in (USER, ASSISTANT) or _OWN.search(t[2]) for t in spoken
    ):
        date = datetime.datetime.fromisoformat(excerpt.date).date() if excerpt.date else None
        told = (turn for turn in spoken if turn[1] != ASSISTANT)  # whose guesses are not facts
        return [each for turn in told for each in _said(turn[1], turn[2], date)]
    found = [piece for sentence in sentences(excerpt.text) for piece in _pieces(sentence)]
    return [
        Statement(text, text, " ".join(found[max(0, number - 1) : number + 1]))
        for number, text in enumerate(found)
    ]


def _said(speaker: str, turn: str, date: datetime.date | None) -> Iterator[Statement]:
    name, before = _STAND_IN if speaker == USER else speaker, ""
    forms = {word: form.format(name) for word, form in _THIRD.items()}
    for sentence in (piece for each in sentences(turn) for piece in _pieces(each)):
        sentence = sentence.replace("’", "'")
        own, length = bool(_OWN.search(sentence)), len(content_words(sentence))
        # What is said of the listener is mostly praise, and what the user says is all kept.
        idle = not own and (length < 2 * _SHORTEST or re.search(r"\b[Yy]ou", sentence))
        if sentence.endswith(("?", "？")) or (speaker != USER and (idle or length < _SHORTEST)):
            continue
        if length:
            text = _swapped(sentence, forms)
            context = f"{before} {text}".strip() if own or speaker == USER else f"{name}: {text}"
            reply = _swapped(sentence, _SECOND) if speaker == USER else text
            yield Statement(text, reply, context, speaker, date)
            before = text


def _pieces(sentence: str) -> list[str]:
    """Code and tables have no full stops, and are cut at spaces."""
    pieces = re.findall(rf".{{1,{_LONGEST}}}(?:\s|$)|.{{{_LONGEST}}}", sentence)
    return [piece.strip() for piece in pieces]


def _swapped(text: str, forms: dict[str, str]) -> str:
    pattern = "|".join(sorted(forms, key=len, reverse=True))

    def form(match: re.Match[str]) -> str:
        return match[0] if match[0] == "US" else forms.get(match[0].lower(), match[0])

    text = re.sub(rf"(?<![\w'])({pattern})(?![\w'])", form, text, flags=re.IGNORECASE)
    return text[:1].upper() + text[1:]
