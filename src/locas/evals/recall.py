"""`locas eval recall`: a new memory for each text, and then every way to answer its questions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from statistics import fmean
from typing import Any

from locas.evals.data import squad
from locas.evals.data.records import Item, Question
from locas.evals.f1 import constant_answers, recall_scores
from locas.evals.intervals import paired
from locas.evals.lab import Lab
from locas.evals.trial import ANSWER_TOKENS, Found, Teaching, Trial, Way, answerable
from locas.study.session import trainable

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
class Options(Teaching):
    one_memory: bool = False
    lora_rates: Sequence[float] = ()


def run(lab: Lab, items: Sequence[Item], options: Options) -> dict[str, Any]:
    items = answerable(items)
    questions = [question for item in items for question in item.questions]
    groups = [items] if options.one_memory else [[item] for item in items]
    others = [*groups[1:], groups[0]] if len(groups) > 1 else [[]]
    jobs = [
        partial(_trial, own=a, other=b, options=options)
        for a, b in zip(groups, others, strict=True)
    ]
    shares: dict[Way, list[Found]] = defaultdict(list)
    for found in lab.each(jobs):
        for way, share in found:
            shares[way].append(share)

    answers = {}
    for way, own in shares.items():
        ordered = own[-1:] + own[:-1] if way.name == "control" else own  # each answers the next's
        answers[way] = [text for share in ordered for texts in share["answers"] for text in texts]
    if questions[0].category != squad.CATEGORY:
        answers[Way("best constant")] = constant_answers(questions)
    config = {
        **asdict(options),
        "texts": [item.name for item in items],
        "words": sum(len(item.text.split()) for item in items),
        "questions": len(questions),
        "answer_tokens": ANSWER_TOKENS,
    }
    rows = [_row(lab, way, answers, shares[way], questions, options) for way in answers]
    return lab.result("recall", config, rows=rows)


def _trial(
    lab: Lab, own: list[Item], other: list[Item], options: Options
) -> list[tuple[Way, Found]]:
    with lab.backbone.adding(None):
        return list(_ways(lab, Trial(lab, own, options), other, options))


def _ways(
    lab: Lab, trial: Trial, other: list[Item], options: Options
) -> Iterator[tuple[Way, Found]]:
    yield (way := Way("bare")), trial.asked(way)
    yield (way := Way("in prompt")), trial.asked(way, whole=True)

    model, cost = trial.read()
    shelf = trial.stored.catalogue.shelf
    with model.disable_memory():
        yield (way := Way("retrieval")), trial.asked(way, shelf=shelf)
    yield (way := Way("read")), trial.asked(way, cost)

    for effort in trial.efforts:
        cost = trial.study(model, effort, cost)
        yield (way := Way("studied", effort)), trial.asked(way, cost)
    if other:
        yield (way := Way("control", effort)), trial.asked(way, of=other)
    yield (way := Way("studied + retrieval", effort)), trial.asked(way, shelf=shelf)

    for rate in options.lora_rates:
        from locas.evals.lora_study import studied_lora

        seconds, drills = cost["training_seconds"], trainable(shelf, model.memory)
        with model.disable_memory(), ExitStack() as stack:
            lora = studied_lora(
                lab.backbone, drills, model.memory.parameters, seconds, rate, lab.seed
            )
            lab.meters()  # made now, since the adapter goes inside the backbone
            train = partial(stack.enter_context, lora)
            yield (
                (way := Way("lora", effort, rate)),
                trial.asked(way, {"seconds": seconds}, first=train),
            )


def _row(
    lab: Lab,
    way: Way,
    answers: dict[Way, list[str]],
    shares: list[Found],
    questions: list[Question],
    options: Options,
) -> dict[str, Any]:
    def scores(of: Way) -> dict[str, list[float]]:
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
