"""`locas eval recall`: a new memory for each text, and then every way to answer its questions."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import cache as remember
from functools import partial
from statistics import fmean
from typing import Any

from locas.errors import LocasError
from locas.evals import cache, drift
from locas.evals.data import squad
from locas.evals.data.locomo import ADVERSARIAL
from locas.evals.data.records import Item, Question
from locas.evals.f1 import constant_answers, recall_scores
from locas.evals.intervals import paired
from locas.evals.lab import Lab
from locas.learn.initialisers import new_memory
from locas.model.facade import Model
from locas.model.stored import StoredMemory
from locas.recall.answers import open_book_prompt
from locas.recall.batches import answer_all
from locas.recall.prompts import messages_of, prompt_for
from locas.recipe import PRESETS
from locas.sources.excerpts import Excerpt
from locas.sources.shelf import Shelf
from locas.store.home import Home
from locas.study.session import StudyProgress

ANSWER_TOKENS = 40
_RIVALS = {  # what each row is compared with
    "in prompt": ["bare"],
    "retrieval": ["bare"],
    "read": ["bare"],
    "control": ["bare"],
    "studied": ["bare", "control", "best constant"],
    "studied + retrieval": ["retrieval", "in prompt"],
    "lora": ["studied"],
}


@dataclass(frozen=True)
class Options:
    efforts: Sequence[float] = (1.0,)
    teacher: str | None = None
    teacher_model: str | None = None
    one_memory: bool = False
    lora_rates: Sequence[float] = ()


@dataclass(frozen=True)
class _Way:
    name: str
    effort: float = 0.0
    rate: float | None = None


Found = dict[str, Any]  # one memory's share of a row: its `answers` by text, and what they cost


def run(lab: Lab, items: Sequence[Item], options: Options) -> dict[str, Any]:
    items = [
        replace(item, questions=tuple(q for q in item.questions if q.category != ADVERSARIAL))
        for item in items
    ]
    if not (questions := [question for item in items for question in item.questions]):
        raise LocasError("Every question is adversarial, so there is no recall to measure.")
    numbers = list(range(len(items)))
    meters = remember(partial(drift.on_general_text, lab.backbone))
    shares: dict[_Way, list[Found]] = defaultdict(list)
    for own in [numbers] if options.one_memory else [[number] for number in numbers]:
        with lab.backbone.adding(None):
            for way, found in _Trial(lab, items, own, options, meters).run():
                shares[way].append(found)

    answers = {
        way: [text for n in numbers for each in found for text in each["answers"].get(str(n), [])]
        for way, found in shares.items()
    }
    if questions[0].category != squad.CATEGORY:
        answers[_Way("best constant")] = constant_answers(questions)
    config = {
        **asdict(options),
        "texts": [item.name for item in items],
        "words": sum(len(item.text.split()) for item in items),
        "questions": len(questions),
        "answer_tokens": ANSWER_TOKENS,
    }
    rows = [_row(lab, way, answers, shares[way], questions, options) for way in answers]
    return lab.result("recall", config, rows=rows)


class _Trial:
    """One memory, in a store of its own inside the cache, so that it resumes as any does."""

    def __init__(
        self,
        lab: Lab,
        items: Sequence[Item],
        own: list[int],
        options: Options,
        meters: Callable[[], dict[str, drift.Drift]],
    ) -> None:
        self._lab, self._items, self._own, self._options = lab, items, own, options
        self._meters, self._efforts = meters, sorted(set(options.efforts))
        texts = [[items[n].text, [q.text for q in items[n].questions]] for n in own]
        self._key = lab.key("recall", texts, lab.window, lab.seed)
        self._study_key = [options.teacher, options.teacher_model, self._efforts]
        self._home = Home(cache.path_for([*self._key, self._study_key]).with_suffix(""))
        self._title = items[own[0]].name if len(own) == 1 else "all the texts"

    def run(self) -> Iterator[tuple[_Way, Found]]:
        lab, backbone = self._lab, self._lab.backbone
        self._meters()  # while the backbone is bare
        yield self._asked(_Way("bare"))
        yield self._asked(_Way("in prompt"), whole=True)

        stored = StoredMemory("memory", self._home)
        memory = stored.current() if stored.exists() else new_memory(backbone, PRESETS["default"])
        model = Model(backbone, memory.to(backbone.device), stored)
        cost = cache.cached([*self._key, self._study_key, "read"], partial(self._read, model))
        shelf = self._home.folder("memory").catalogue.shelf
        with model.disable_memory():
            yield self._asked(_Way("retrieval"), shelf=shelf)
        yield self._asked(_Way("read"), cost)

        for effort in self._efforts:
            spent = cache.cached(
                [*self._key, self._study_key, effort], partial(self._study, model, effort)
            )
            cost = {name: cost.get(name, 0) + value for name, value in spent.items()}
            yield self._asked(_Way("studied", effort), cost)
        if len(self._own) < len(self._items):
            yield self._asked(_Way("control", effort), of=[(self._own[0] + 1) % len(self._items)])
        yield self._asked(_Way("studied + retrieval", effort), shelf=shelf)

        for rate in self._options.lora_rates:
            from locas.evals.lora_study import studied_lora

            drills = [drill for drill in shelf.drills() if not drill.held_out]
            budget = (model.memory.parameters, cost["training_seconds"], rate, lab.seed)
            with model.disable_memory(), ExitStack() as adapter:
                train = partial(adapter.enter_context, studied_lora(backbone, drills, *budget))
                yield self._asked(_Way("lora", effort, rate), {"seconds": budget[1]}, first=train)

    def _read(self, model: Model) -> dict[str, float]:
        """A dialogue's sessions are sources of their own. No title is given away."""
        began = time.perf_counter()
        for item in (self._items[number] for number in self._own):
            self._lab.say(f"Reading {item.name}")
            for text, date in (
                zip(item.parts, item.dates, strict=True) if item.dates else [(item.text, None)]
            ):
                model.read(text, date=date, window=self._lab.window)
        return {"seconds": time.perf_counter() - began}

    def _study(self, model: Model, effort: float) -> dict[str, float]:
        started: dict[str, float] = {}

        def progress(now: StudyProgress) -> None:
            started.setdefault(now.stage, time.perf_counter())
            self._lab.say(f"Studying {self._title}: {now.stage}, {now.done:,} of {now.total:,}")

        options, seed = self._options, self._lab.seed
        report = model.study(
            effort,
            teacher=options.teacher,
            teacher_model=options.teacher_model,
            seed=seed,
            progress=progress,
        )
        training = started["testing"] - started.get("training", started["testing"])
        return {"seconds": report.seconds, "training_seconds": training}

    def _asked(
        self,
        way: _Way,
        cost: dict[str, float] | None = None,
        *,
        of: list[int] | None = None,
        shelf: Shelf | None = None,
        whole: bool = False,
        first: Callable[[], object] = lambda: None,
    ) -> tuple[_Way, Found]:
        """The answers of the backbone as it is now, once `first` is done. A `cost` adds drift."""
        backbone, asked = self._lab.backbone, [(n, self._items[n]) for n in of or self._own]

        def compute() -> Found:
            self._lab.say(f"Answering with {self._title}: {way.name}")
            first()
            began, answers, tokens = time.perf_counter(), [], 0
            for _, item in asked:
                prompts = self._prompts(item, shelf, whole)
                answers.append(answer_all(backbone, prompts, ANSWER_TOKENS))
                tokens += sum(map(len, prompts))
            seconds = time.perf_counter() - began
            moved = {kind: fmean(m.measure()) for kind, m in self._meters().items()} if cost else {}
            return {"answers": answers, "prompt_tokens": tokens, "seconds": seconds, "drift": moved}

        questions = [[question.text for question in item.questions] for _, item in asked]
        key = [*self._key, asdict(way), self._study_key if way.effort else None, questions]
        found = cache.cached(key, compute)
        by_text = {str(n): texts for (n, _), texts in zip(asked, found["answers"], strict=True)}
        return way, {
            **found,
            "answers": by_text,
            "learning_seconds": cost["seconds"] if cost else 0,
        }

    def _prompts(self, item: Item, shelf: Shelf | None, whole: bool) -> list[list[int]]:
        backbone = self._lab.backbone
        chats = [messages_of(question.text) for question in item.questions]
        if not whole:
            return [open_book_prompt(backbone, chat, shelf)[0] for chat in chats]
        longest = max((prompt_for(backbone.tokens, chat) for chat in chats), key=len, default=[])
        room = backbone.positions - len(longest) - 2 * ANSWER_TOKENS
        ids = backbone.tokens.encode(item.text)  # of which the end is kept, if it is too long
        text = (
            item.text
            if len(ids) <= room
            else "".join(backbone.tokens.decode_stream(ids[-room:], []))
        )
        return [prompt_for(backbone.tokens, chat, [Excerpt("", "", text)]) for chat in chats]


def _row(
    lab: Lab,
    way: _Way,
    answers: dict[_Way, list[str]],
    shares: list[Found],
    questions: list[Question],
    options: Options,
) -> dict[str, Any]:
    def scores(of: _Way) -> dict[str, list[float]]:
        both = [recall_scores(text, q) for text, q in zip(answers[of], questions, strict=True)]
        return {"f1": [100 * f1 for f1, _ in both], "contains": [100 * found for _, found in both]}

    ours, latest = scores(way), {each.name: each for each in answers}
    rivals = {name: scores(latest[name]) for name in _RIVALS.get(way.name, []) if name in latest}
    label = f" ({way.rate:g})" if way.rate else ""
    if way.name == "studied" and len(set(options.efforts)) > 1:
        label = f" (effort {way.effort:g})"
    pairs = list(zip(answers[way], questions, strict=True))
    return {
        "method": way.name + label,
        "name": way.name,
        "effort": way.effort,
        **{measure: fmean(values) for measure, values in ours.items()},
        "categories": {
            category: fmean(
                f for f, q in zip(ours["f1"], questions, strict=True) if q.category == category
            )
            for category in dict.fromkeys(question.category for question in questions)
        },
        "over": {
            name: {measure: paired(ours[measure], theirs[measure], lab.seed) for measure in ours}
            for name, theirs in rivals.items()
        },
        "prompt_tokens": sum(each["prompt_tokens"] for each in shares) / len(questions),
        "seconds": sum(each["seconds"] for each in shares),
        "learning_seconds": sum(each["learning_seconds"] for each in shares),
        "drift": {
            kind: fmean(each["drift"][kind] for each in shares)
            for kind in (shares[0]["drift"] if shares else ())
        },
        "predictions": [question.predicted(text) for text, question in pairs],
    }
