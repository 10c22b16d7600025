"""Scores of answers (LoCoMo's and SQuAD's token F1, and recitation), and bootstrap intervals."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean, median
from typing import TypedDict

from locas.evals.data import squad
from locas.evals.data.locomo import ADVERSARIAL
from locas.evals.data.records import Question
from locas.text.words import contains, sentences, units, words

_PUNCTUATION = str.maketrans("", "", string.punctuation)
_RESAMPLES = 4000
RECITED_WORDS = 8
_CANDIDATES = 60  # the commonest words, from which a constant answer is built


class Difference(TypedDict):
    mean: float
    low: float | None  # None where there is too little to resample
    high: float | None


def paired(ours: Sequence[float], theirs: Sequence[float], seed: int, block: int = 1) -> Difference:
    """The mean of `ours - theirs`, with a 95% paired bootstrap interval.

    Neighbouring tokens' losses are correlated, so runs of `block` items are resampled together.
    """
    import numpy as np

    differences = np.array([a - b for a, b in zip(ours, theirs, strict=True)], dtype=float)
    starts = np.arange(0, len(differences), block)
    mean = float(differences.mean())
    if len(starts) < 2:
        return Difference(mean=mean, low=None, high=None)
    sums, sizes = np.add.reduceat(differences, starts), np.diff(starts, append=len(differences))
    draw = np.random.default_rng(seed)
    picks = (draw.integers(len(sums), size=len(sums)) for _ in range(_RESAMPLES))
    low, high = np.quantile([sums[p].sum() / sizes[p].sum() for p in picks], [0.025, 0.975])
    return Difference(mean=mean, low=float(low), high=float(high))


@lru_cache(maxsize=2**16)
def _stems(text: str) -> tuple[str, ...]:
    from nltk.stem import PorterStemmer

    normalised = re.sub(r"\b(a|an|the|and)\b", " ", text.lower().translate(_PUNCTUATION))
    return tuple(map(PorterStemmer().stem, normalised.split()))


def token_f1(answer: Sequence[str], gold: Sequence[str]) -> float:
    """The harmonic mean of precision and recall, over two bags of words."""
    shared = (Counter(answer) & Counter(gold)).total()
    return 2 * shared / (len(answer) + len(gold)) if shared else 0.0


def locomo_f1(answer: str, question: Question) -> float:
    """LoCoMo's F1, from 0 to 1. An adversarial question is scored against its trap answer."""
    gold = question.answers[0]
    if question.category == "multi-hop":  # each of the gold's parts takes its best match
        parts = [_stems(part) for part in answer.split(",")]
        return fmean(max(token_f1(p, _stems(wanted)) for p in parts) for wanted in gold.split(","))
    if question.category == "open-domain":  # what follows a semicolon is the reason
        gold = gold.partition(";")[0]
    return token_f1(_stems(answer), _stems(gold))


def recall_scores(answer: str, question: Question) -> tuple[float, float]:
    """(F1, 1.0 if the answer contains a gold answer). Articles use SQuAD's F1."""
    found = float(any(contains(answer, gold) for gold in question.answers))
    if question.category != squad.CATEGORY:
        return locomo_f1(answer, question), found
    ours, *golds = (units(text.translate(_PUNCTUATION)) for text in (answer, *question.answers))
    return max(token_f1(ours, gold) for gold in golds), found


def word_list(text: str) -> list[str]:
    """Lower-case words, articles included. Each Chinese or Japanese character counts as one."""
    return words(re.sub(r"[\u3040-\u30ff\u3400-\u9fff]", r" \g<0> ", text))


class Recitations:
    """Finds text of some sources in replies. Case and punctuation are ignored."""

    def __init__(self, sources: Sequence[str]) -> None:
        self._sources = [f" {' '.join(word_list(source))} " for source in sources]

    def recites(self, reply: str) -> bool:
        """Whether the reply repeats eight words in a row of a source."""
        said = word_list(reply)
        starts = range(len(said) - RECITED_WORDS + 1)
        return any(self._in_source(said[start : start + RECITED_WORDS]) for start in starts)

    def is_verbatim(self, reply: str) -> bool:
        """Whether each sentence of the reply is an unbroken run of a source's words.

        The reply's last word may be incomplete, since the token limit can cut it.
        """
        said = [found for sentence in sentences(reply) if (found := word_list(sentence))]
        return bool(said) and all(self._in_source(each, cut=each is said[-1]) for each in said)

    def _in_source(self, run: list[str], cut: bool = False) -> bool:
        wanted = f" {' '.join(run)}{'' if cut else ' '}"
        return any(wanted in source for source in self._sources)


def refuses(answer: str) -> bool:
    """Whether LoCoMo's own scorer counts the answer as right for an adversarial question."""
    return any(words in answer.lower() for words in ("not mentioned", "no information available"))


def constant_answers(questions: Sequence[Question]) -> list[str]:
    """For each question, the best constant answer of its category."""
    best = {ADVERSARIAL: "No information available"}
    for category in {question.category for question in questions} - {ADVERSARIAL}:
        best[category] = best_constant([q for q in questions if q.category == category])
    return [best[question.category] for question in questions]


def best_constant(questions: Sequence[Question]) -> str:
    """The one answer with the highest mean F1, chosen with the gold answers in view.

    Candidates are each gold answer, and a phrase built greedily from common gold words.
    """

    def score(answer: str) -> float:
        return fmean(locomo_f1(answer, question) for question in questions)

    golds = [question.answers[0] for question in questions]
    counts = Counter(w for gold in golds for w in gold.lower().translate(_PUNCTUATION).split())
    words = [word for word, _ in counts.most_common(_CANDIDATES) if _stems(word)]
    built = ""
    while True:
        longer = max((f"{built} {word}".strip() for word in words), key=score, default="")
        if score(longer) <= score(built):
            return max([built, *golds], key=score)
        built = longer


def median_range(values: Sequence[float]) -> dict[str, float]:
    """The summary of a repeated measurement."""
    return {"median": median(values), "low": min(values), "high": max(values)}


def ratio_range(numerators: Sequence[float], denominators: Sequence[float]) -> dict[str, float]:
    """The median and range of the ratios of measurements that were taken in pairs."""
    return median_range([a / b for a, b in zip(numerators, denominators, strict=True)])
