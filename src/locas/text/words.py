"""Words and sentences, for searching a source and for checking what is written about it."""

import re
import unicodedata
from collections.abc import Iterator

import regex

# Scripts with no spaces between words: Thai, kana, Chinese characters, and Hangul's syllables.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff"
# Marks are parts of words: they are the vowels of Indic scripts.
_WORD = regex.compile(
    rf"(?V1)([{_UNSPACED}]+)|[[\p{{L}}\p{{N}}]--[{_UNSPACED}]][[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]*"
)
_WINDOW = 2**12  # characters that are split into sentences at once
_ONE_UNSPACED = re.compile(f"[{_UNSPACED}]")
_ASKING = re.compile(
    "什么时候|为什么|怎么样|什么|哪里|哪个|哪些|哪一|多少|如何|怎么|是否|[谁哪吗呢的了是]"
)
# For proposing and checking synthetic questions. Search uses no such list.
FUNCTION_WORDS = frozenset(
    """a about after again against all also although am among an and another any are around as at
    be because been before being between both but by can could did do does doing during each either
    for from had has have having he her here hers him his how however i if in including into is it
    its itself just many may me might more most much must my neither no nor not now of off on once
    only onto or other our out over own s same she should since so some such t than that the their
    them then there these they this those though through to too toward under unlike until up upon
    us very was we were what when where whereas whether which while who whom whose why will with
    within without would yet you your
    das dem der des ein eine einem einen einer im ist sind und von wann wer wie
    wo wurde wurden zu welche welcher welches""".split()  # noqa: SIM905
)


def words(text: str) -> list[str]:
    """The text's words in lower case. A script with no spaces gives character bigrams."""
    found: list[str] = []
    for match in _WORD.finditer(unicodedata.normalize("NFKC", text).casefold()):
        run = match[0]
        found += [run[at : at + 2] for at in range(max(1, len(run) - 1))] if match[1] else [run]
    return found


def content_words(text: str) -> list[str]:
    """The distinct words that say what a text is about."""
    found = dict.fromkeys(words(_ASKING.sub(" ", text)))
    acronyms = {each.casefold() for each in re.findall(r"\b[A-Z]{2,}\b", text)}
    return [word for word in found if word not in FUNCTION_WORDS or word in acronyms]


def stems(text: str) -> set[str]:
    """The Snowball stems of the text's content words."""
    import snowballstemmer  # here, so that `make device` runs without it

    return set(snowballstemmer.stemmer("english").stemWords(content_words(text)))


def units(text: str) -> list[str]:
    """The tokens that answers are compared by: words except articles, and single CJK characters."""
    spaced = _ONE_UNSPACED.sub(r" \g<0> ", text)
    return [word for word in words(spaced) if word not in ("a", "an", "the")]


def contains(text: str, answer: str) -> bool:
    """Whether the answer's words are in the text, whole and in a row."""
    wanted = units(answer)
    return bool(wanted) and f" {' '.join(wanted)} " in f" {' '.join(units(text))} "


def sentences(text: str) -> list[str]:
    """Split text into sentences, each on one line. A line break that only wraps text ends none."""
    lines = re.split(r"\n\s*\n|\n(?=\s*(?:[-*#>|]|\d+[.)] |[^\W\d][\w ]{0,24}: ))", text)
    found: list[str] = []
    for line in lines:
        own: list[str] = []
        for piece in _segments(" ".join(line.split())):
            if own and own[-1][-1:] in ".!?" and piece[:1].isalnum():  # within `os.PathLike`
                own[-1] += piece
            else:
                own.append(piece)
        found += (piece.strip() for piece in own if words(piece))
    return found


def _segments(line: str) -> Iterator[str]:
    """Segment a long line one window at a time, since the segmenter's cost is quadratic in a run
    of quotation marks. A sentence that is longer than a window is cut at a space."""
    import sentencex  # here, so that `make device` runs without it

    at = 0
    while len(line) - at > _WINDOW:
        *whole, last = sentencex.segment("en", window := line[at : at + _WINDOW])
        end = window.rindex(last) if whole else window.rfind(" ") + 1 or _WINDOW
        yield from whole or [window[:end]]
        at += end
    yield from sentencex.segment("en", line[at:])


def size(text: str) -> int:
    """The text's length in English letters, counting a CJK character as three."""
    return len(text) + 2 * len(_ONE_UNSPACED.findall(text))


def has_spaces(text: str) -> bool:
    """Whether most of the text is in a script that puts spaces between words."""
    return size(text) < 2 * len(text)


def is_question(sentence: str) -> bool:
    """Whether the sentence ends in a question mark, or starts like a question and is
    unpunctuated."""
    hasty = re.match(
        r"(what|who|where|which|why|how)('s| is| are| do| did| was)\b.*\w$", sentence, re.I
    )
    return bool(hasty) or sentence.rstrip("\"'”’)!").endswith(("?", "？"))
