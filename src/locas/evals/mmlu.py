"""`locas eval mmlu`: what reading a book does to everything else that the model knows."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache as remember
from functools import partial
from statistics import fmean
from typing import Any

import torch

from locas.backbone.branches import Branches
from locas.backbone.frozen import Backbone
from locas.errors import LocasError
from locas.evals import cache, drift
from locas.evals.data.mmlu import LETTERS, Subject
from locas.evals.intervals import paired
from locas.evals.lab import Lab
from locas.evals.methods import Method
from locas.evals.names import TEMP_LORA
from locas.evals.readings import CachedReading
from locas.recall.batches import batches, shared_trunk
from locas.sources.files import TextFile

DRIFT_TOKENS = 4096
_BATCH_TOKENS = 512


@dataclass(frozen=True)
class _Outcome:
    title: str
    choices: list[int]
    drifts: list[float]
    parameters: int = 0
    tokens: int = 0


def run(
    lab: Lab,
    subjects: Sequence[Subject],
    book: TextFile,
    tokens: int,
    unrelated: str,
    methods: Sequence[Method],
) -> dict[str, Any]:
    backbone = lab.backbone
    ids = list(backbone.tokens.stream(book))
    if len(ids) < 2:
        raise LocasError(f"{book.name} is too short: it is one token.")
    prompts = {subject.name: prompts_for(backbone, subject) for subject in subjects}
    pieces = drift.cut(backbone, unrelated, DRIFT_TOKENS)
    job = partial(_outcome, name=book.name, ids=ids, tokens=tokens, prompts=prompts, pieces=pieces)
    outcomes = lab.each([partial(job, method=method) for method in (None, *methods)])
    config = {
        "book": book.name,
        "questions": len(outcomes[0].choices),
        "subjects": len(subjects),
        "drift_tokens": sum(map(len, pieces)),
        "methods": {method.title: method.settings() for method in methods},
    }
    gold = [problem.answer for subject in subjects for problem in subject.problems]
    return lab.result("mmlu", config, rows=[_row(lab, each, outcomes, gold) for each in outcomes])


def _outcome(
    lab: Lab,
    method: Method | None,
    name: str,
    ids: list[int],
    tokens: int,
    prompts: dict[str, list[list[int]]],
    pieces: list[list[int]],
) -> _Outcome:
    backbone = lab.backbone
    meter = remember(lambda: drift.Drift(backbone, pieces))
    title = method.title if method else "bare"
    reading = CachedReading(lab, method, name, ids) if method else None
    learned = [reading.key, reading.end(tokens)] if reading else None
    with ExitStack() as stack:

        @remember
        def prepare() -> None:
            """Only once something is found not to be cached."""
            if reading:
                meter()
                stack.enter_context(reading.after(tokens))

        def choices(subject: str) -> list[int]:
            prepare()
            lab.say(f"{title}: {subject.replace('_', ' ')}")
            return choose(backbone, prompts[subject])

        def drifts() -> list[float]:
            prepare()
            return meter().measure()

        chosen = [
            choice
            for subject, asked in prompts.items()
            for choice in cache.cached(lab.key("mmlu", learned, asked), partial(choices, subject))
        ]
        if reading is None:
            return _Outcome(title, chosen, [0.0] * sum(map(len, pieces)))
        moved = cache.cached(lab.key("drift", learned, pieces), drifts)
    parameters = reading.record(tokens).parameters
    return _Outcome(title, chosen, moved, parameters, reading.end(tokens) + 1)


def prompts_for(backbone: Backbone, subject: Subject) -> list[list[int]]:
    """Each with as many of the five shots as fit, as the authors' own script has it."""
    tokens, prompts = backbone.tokens, []
    for problem in subject.problems:
        for shots in range(len(subject.shots), -1, -1):
            ids = tokens.opening + tokens.encode(subject.preamble(shots) + problem.posed())
            if len(ids) <= backbone.positions:
                break
        prompts.append(ids[-backbone.positions :])
    return prompts


@torch.no_grad()
def choose(backbone: Backbone, prompts: Sequence[list[int]]) -> list[int]:
    """The likeliest of the four letters after each prompt."""
    letters = [backbone.tokens.encode(f"Answer: {letter}")[-1] for letter in LETTERS]
    trunk, rests = shared_trunk(backbone, prompts)
    states = [
        Branches(backbone, trunk).last_states(dict(enumerate(batch)))
        for batch in batches(rests, _BATCH_TOKENS)
    ]
    return [
        choice
        for block in states
        for choice in backbone.head.logits(block)[:, letters].argmax(1).tolist()
    ]


def _row(lab: Lab, ours: _Outcome, outcomes: list[_Outcome], gold: list[int]) -> dict[str, Any]:
    def right(outcome: _Outcome) -> list[float]:
        return [100.0 * (a == b) for a, b in zip(outcome.choices, gold, strict=True)]

    bare = outcomes[0]
    row: dict[str, Any] = {"method": ours.title, "accuracy": fmean(right(ours))}
    if ours is not bare:
        changed = [100.0 * (a != b) for a, b in zip(ours.choices, bare.choices, strict=True)]
        row |= {
            "tokens": ours.tokens,
            "parameters": ours.parameters,
            "over_bare": paired(right(ours), right(bare), lab.seed),
            "changed": fmean(changed),
            "changed_over_bare": paired(changed, [0.0] * len(changed), lab.seed),
            "drift": paired(ours.drifts, bare.drifts, lab.seed, drift.PIECE),
        }
        lora = next((each for each in outcomes if each.title.startswith(TEMP_LORA)), ours)
        if lora is not ours:
            row["over_temp_lora"] = paired(right(ours), right(lora), lab.seed)
            row["drift_over_temp_lora"] = paired(ours.drifts, lora.drifts, lab.seed, drift.PIECE)
    return {**row, "choices": "".join(LETTERS[choice] for choice in ours.choices)}
