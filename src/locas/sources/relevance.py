"""Decides which excerpts bear on a question, so that one about something unread cites nothing."""

import math
from collections.abc import Mapping, Sequence, Set

from locas.sources.words import names

RELEVANT = 0.3  # the share of the question's weight that an excerpt must hold
NEAR_BEST = 0.7  # and the share of what the best one holds


def bearing(
    question: str, candidates: Sequence[int], holders: Mapping[str, Set[int]], total: int
) -> list[int]:
    """Best first. `holders` has, for each word of the question, those of all `total` that hold it."""
    weights = {word: math.log(2 + total / max(1, len(found))) for word, found in holders.items()}
    named = names(question) & holders.keys()
    if named and not any(holders[name] for name in named):
        return []  # it is about someone or something that was never read of
    shares = {}
    for excerpt in candidates:
        held = {word for word, found in holders.items() if excerpt in found}
        if len(held) >= min(2, len(holders)) or held & named:  # one common word is chance
            shares[excerpt] = sum(weights[word] for word in held) / sum(weights.values())
    least = max(RELEVANT, NEAR_BEST * max(shares.values(), default=0))
    return sorted((n for n in shares if shares[n] >= least), key=lambda n: -shares[n])
