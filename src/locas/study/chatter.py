"""Tells what a line of English conversation says from the small talk around it."""

import re
from collections.abc import Collection
from importlib.resources import files

from locas.sources.words import content_words, words

_FILLER = frozenset(files(__package__).joinpath("filler.txt").read_text("utf-8").split())
_OPENERS = re.compile(
    r"^(?:(?:hey|hi|hello|wow|woah|whoa|oh|aw+|haha|yeah|yep|yup|yes|sure|thanks|well|so|ok|okay|"
    r"actually|also|plus|anyways?|honestly|btw|by the way|guess what|lately|recently|"
    r"unfortunately)\b[,!:.]\s*|"
    r"(?:and|but|so|plus|oh|hey|hi|yeah|btw)\s+(?=(?-i:[A-Z])|my\b|we\b|it\b|the\b|here\b))+",
    re.IGNORECASE,
)
_ASIDE = re.compile(
    r"\s*(?:--|\s[-–]|[-–]\s|—|;)\s*+(?!\d)|(?:,|,? and|,? but)\s+"
    r"(?=(?:it|that|they)(?:'s|'re| was| is| were| felt| feels| has)\b)"
)
_PADDING = re.compile(
    r"\b(?:[Rr]eally|totally|definitely|actually|truly|finally|kinda|(?<!a )(?<!the )super|"
    r"(?:(?<=I )|(?<=[Ww]e )|(?<='ve )|(?<=and ))(?:just|even)(?! if| though| when| as\b| like\b)) "
)
_LISTENER = re.compile(r"\b(you|yours?|yourself|ya|y'all|let's|congrats)\b", re.IGNORECASE)
_ERRAND = re.compile(
    r"\b(?:I|[Ww]e)\b(?:(?!you).)*\b(?:tell|told|show|send|sent|give|gave|bring|brought|owe|meet|call|email|"
    r"pay|paid|lend|lent|book|booked|bought|get|got|pick) you\b"
)
_PICTURES = re.compile("[\u2600-\u27bf\ufe0f\u200d\U0001f000-\U0001faff]+")


def telling(text: str, speakers: Collection[str] = ()) -> list[str]:
    """Its words that set it apart from any other line between those speakers."""
    return [
        word
        for word in content_words(text)
        if word not in _FILLER and not _names_one(word, speakers)
    ]


def remarks(sentence: str, speakers: Collection[str]) -> list[str]:
    """Its parts that say something, without greetings, padding or the listener's name."""
    sentence = " ".join(_PICTURES.sub(" - ", sentence.replace("’", "'")).split())
    sentence = re.sub(
        r"(?:^|, |^(?:Hey|Hi|Thanks|Wow|Yeah) )([A-Z]\w+)(?=,(?! and| or)| -|[.!?]|$)",
        lambda call: "" if _names_one(call[1].lower(), speakers) else call[0],
        sentence,
    )
    parts = (_OPENERS.sub("", part.strip(" ,")) for part in _ASIDE.split(sentence))
    return [_PADDING.sub("", part).rstrip(" .!,") for part in parts if telling(part, speakers)]


def is_praise(remark: str) -> bool:
    """What is said of the listener mostly is, unless the speaker does something for them."""
    return bool(_LISTENER.search(remark)) and not _ERRAND.search(remark)


def _names_one(word: str, speakers: Collection[str]) -> bool:
    """In full, or by how it starts, as "Sam" does Samantha."""
    return len(word) > 2 and any(part.startswith(word) for name in speakers for part in words(name))
