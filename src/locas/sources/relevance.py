"""Decides which excerpts bear on a question, so that one about something unread cites nothing."""

import math
import re
from collections.abc import Mapping, Sequence, Set

from locas.sources.excerpts import Excerpt
from locas.sources.words import names, sentences, stems

RELEVANT = 0.3  # the share of the question's weight that an excerpt must hold
NEAR_BEST = 0.7  # and the share of what the best one holds
REPEATED = 2  # sentences
_OWN = re.compile(r"\b(i|my|mine|we|our)\b|我", re.IGNORECASE)


def bearing(
    question: str,
    candidates: Sequence[int],
    holders: Mapping[str, Set[int]],
    total: int,
    told: Set[int],
) -> list[int]:
    """Best first. `holders` has, for each word of the question, those of `total` that hold it.

    `told` are those in which the user speaks. To a question about the user, "I" is a shared word.
    """
    weights = {word: math.log(2 + total / max(1, len(found))) for word, found in holders.items()}
    named = names(question) & holders.keys()
    if named and not any(holders[name] for name in named):
        return []  # it is about someone or something that was never read of
    if told and _OWN.search(question):
        holders, weights = {**holders, "I": told}, {**weights, "I": max(weights.values())}
    shares = {}
    for excerpt in candidates:
        held = {word for word, found in holders.items() if excerpt in found}
        if len(held) >= min(2, len(holders)) or held & named:  # one common word is chance
            shares[excerpt] = sum(weights[word] for word in held) / sum(weights.values())
    least = max(RELEVANT, NEAR_BEST * max(shares.values(), default=0))
    return sorted((n for n in shares if shares[n] >= least), key=lambda n: -shares[n])


def quotes(question: str, excerpts: Sequence[Excerpt]) -> list[str]:
    """What goes in front of a question, from excerpts that are given best first.

    A small model copies what is nearest. So the best excerpt comes last, and then again the
    sentences that share most with the question.
    """
    asked = stems(question)
    found = [each for excerpt in excerpts for each in sentences(excerpt.text)]
    shared = {each: len(asked & stems(each)) for each in found}
    best = sorted(filter(shared.get, shared), key=lambda each: -shared[each])[:REPEATED]
    dated = (
        f"Date: {e.date}\n{e.text}" if e.date and not e.text.startswith("Date: ") else e.text
        for e in reversed(excerpts)
    )
    return [*dated, *(reversed(best) if len(found) > REPEATED else ())]
