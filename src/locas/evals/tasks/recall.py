"""`locas eval recall`: a new memory for each text, and each way of answering its questions."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import click

from locas.errors import require_extra
from locas.evals.data import squad
from locas.evals.data.locomo import without_adversarial
from locas.evals.data.records import Item, Question, general_questions
from locas.evals.metrics import Recitations, constant_answers, paired, recall_scores, word_list
from locas.evals.options import DATA
from locas.evals.report.plots import COLOURS, Drawing, draw_bars, new_figure
from locas.evals.report.tables import INTERVALS_NOTE, Result, Table, figure, interval
from locas.evals.spec import EvalOptions, EvalSpec
from locas.text.words import contains

if TYPE_CHECKING:
    from locas.evals.context import EvalContext
    from locas.evals.tasks.recall_run import Condition, Predictions, StudyOptions

UNREAD_QUESTIONS = 100  # the most that each memory is asked
_BASELINES = {  # what each row is compared with
    "in prompt": ["bare"],
    "retrieval": ["bare"],
    "read": ["bare"],
    "control": ["bare"],
    "studied": ["bare", "control", "best constant"],
    "studied + retrieval": ["retrieval", "in prompt"],
    "lora": ["studied"],
}


def run(shared: EvalOptions, data: Path, limit: int | None, **options: Any) -> Result:
    """Questions about what was read, from the weights, from retrieval and from both.

    DATA is a file in SQuAD's or LoCoMo's format.
    """
    require_extra("Scoring answers", "bench", "nltk", *(["peft"] if options["lora_rates"] else []))
    in_file = squad.load_articles_or_dialogues(data)
    items = without_adversarial(in_file[:limit])
    with shared.context() as context:
        return _evaluate(context, items, in_file, **options)


def _evaluate(
    context: EvalContext,
    items: list[Item],
    in_file: Sequence[Item],
    one_memory: bool,
    lora_rates: Sequence[float],
    efforts: Sequence[float],
    **teacher: str | None,
) -> Result:
    from locas.evals.tasks.recall_run import ANSWER_TOKENS, Condition, StudyOptions, predict_all

    options = StudyOptions(sorted(set(efforts)), **teacher)
    questions = [question for item in items for question in item.questions]
    groups = [items] if one_memory else [[item] for item in items]
    others = [*groups[1:], groups[0]] if len(groups) > 1 else [[]]
    jobs = [
        partial(
            predict_all,
            items=a,
            control=b,
            unread=_unread(in_file, a, context.seed),
            options=options,
            lora_rates=lora_rates,
        )
        for a, b in zip(groups, others, strict=True)
    ]
    by_memory: dict[Condition, list[Predictions]] = defaultdict(list)
    for found in context.run_jobs(jobs):
        for condition, predictions in found:
            by_memory[condition].append(predictions)

    answers = {}
    for condition, per_memory in by_memory.items():
        # As a control, each memory answered the next group's questions.
        ordered = per_memory[-1:] + per_memory[:-1] if condition.name == "control" else per_memory
        answers[condition] = [
            text for predictions in ordered for texts in predictions["answers"] for text in texts
        ]
    if questions[0].category != squad.CATEGORY:
        answers[Condition("best constant")] = constant_answers(questions)
    config = {
        **asdict(options),
        "one_memory": one_memory,
        "lora_rates": lora_rates,
        "texts": [item.name for item in items],
        "words": sum(len(item.text.split()) for item in items),
        "questions": len(questions),
        "answer_tokens": ANSWER_TOKENS,
    }
    rows = [
        _row(context, condition, answers, by_memory[condition], questions, options)
        for condition in answers
    ]
    return context.result("recall", config, rows=rows)


def _unread(in_file: Sequence[Item], read: Sequence[Item], seed: int) -> list[Item]:
    """A seeded sample of the questions on texts that a memory did not read, as one item."""
    texts = {item.text for item in read}
    pool = [q for item in in_file if item.text not in texts for q in item.questions]
    sample = random.Random(seed).sample(pool, min(len(pool), UNREAD_QUESTIONS))
    return [Item("unread", (), tuple(sample))] if sample else []


def _percent(flags: Sequence[bool]) -> float | None:
    return 100 * fmean(flags) if flags else None


def study_measures(by_memory: Sequence[Predictions]) -> dict[str, Any]:
    """Study's cost, size and side effects, pooled over memories. docs/formats.md defines each."""
    costs = [each["cost"] for each in by_memory]
    cpu_seconds = sum(cost["cpu_seconds"] for cost in costs)
    stock_seconds = sum(cost["stock_cpu_seconds"] / cost["studies"] for cost in costs)
    whole = stock_seconds > 0 and not any(cost["resumed"] for cost in costs)
    words = sum(len(text.split()) for each in by_memory for text in each["sources"])
    kept, recited, verbatim, replies = [], [], [], []
    for each in by_memory:
        for question, *both in zip(general_questions().questions, *each["general"], strict=True):
            before, after = (any(contains(a, gold) for gold in question.answers) for a in both)
            if before:
                kept.append(after)
        sources = Recitations(each["sources"])
        recited += [sources.recites(reply) for _, reply in each["unread"]]
        replies += [question.predicted(reply) for question, reply in each["unread"]]
        own = (reply for texts in each["answers"] for reply in texts)
        verbatim += [sources.is_verbatim(reply) for reply in own if sources.recites(reply)]
    return {
        "stock_passes": cpu_seconds / stock_seconds if whole else None,
        "cpu_seconds": cpu_seconds,
        "stock_cpu_seconds": stock_seconds,
        "bytes_per_1000_words": 1000 * sum(cost["bytes"] for cost in costs) / words,
        "general_right_before": len(kept),
        "general_kept": _percent(kept),
        "unread_questions": len(recited),
        "unread_recited": _percent(recited),
        "recitations": len(verbatim),
        "recitations_verbatim": _percent(verbatim),
        "unread_predictions": replies,
    }


def _row(
    context: EvalContext,
    condition: Condition,
    answers: dict[Condition, list[str]],
    by_memory: list[Predictions],
    questions: list[Question],
    options: StudyOptions,
) -> dict[str, Any]:
    def scores(answered: Condition) -> dict[str, list[float]]:
        both = [
            recall_scores(text, q) for text, q in zip(answers[answered], questions, strict=True)
        ]
        return {"f1": [100 * f1 for f1, _ in both], "contains": [100 * found for _, found in both]}

    ours, latest = scores(condition), {each.name: each for each in answers}
    baselines = {
        name: scores(latest[name]) for name in _BASELINES.get(condition.name, []) if name in latest
    }
    label = f" ({condition.rate:g})" if condition.rate else ""
    if condition.name == "studied" and len(options.efforts) > 1:
        label = f" (effort {condition.effort:g})"
    pairs = list(zip(answers[condition], questions, strict=True))
    return {
        "method": condition.name + label,
        "name": condition.name,
        "effort": condition.effort,
        **{measure: fmean(values) for measure, values in ours.items()},
        "categories": {
            category: fmean(
                f for f, q in zip(ours["f1"], questions, strict=True) if q.category == category
            )
            for category in dict.fromkeys(question.category for question in questions)
        },
        "over": {
            name: {
                measure: paired(ours[measure], theirs[measure], context.seed) for measure in ours
            }
            for name, theirs in baselines.items()
        },
        "answer_words": fmean(len(word_list(text)) for text in answers[condition]),
        "study": study_measures(by_memory) if condition.name == "studied" else None,
        "prompt_tokens": sum(each["prompt_tokens"] for each in by_memory) / len(questions),
        "seconds": sum(each["seconds"] for each in by_memory),
        "learning_seconds": sum(each["learning_seconds"] for each in by_memory),
        "drift": {
            kind: fmean(each["drift"][kind] for each in by_memory)
            for kind in (by_memory[0]["drift"] if by_memory else ())
        },
        "predictions": [question.predicted(text) for text, question in pairs],
    }


def _tables(result: Result) -> Iterator[Table]:
    rows, config = result["rows"], result["config"]
    yield Table.of_methods(
        f"{config['questions']:,} questions on {config['words']:,} words",
        rows,
        {
            "F1": lambda row: figure(row["f1"], ".1f"),
            "Contains": lambda row: figure(row["contains"], ".1f", "%"),
            "Words": lambda row: figure(row.get("answer_words"), ".1f"),
            "Prompt tokens": lambda row: figure(row["prompt_tokens"] or None, ".0f"),
            "Seconds to learn": lambda row: figure(row["learning_seconds"] or None, ".0f"),
            "To answer": lambda row: figure(row["seconds"] or None, ".0f"),
            "Drift: text": lambda row: figure(row["drift"].get("text"), ".3f"),
            "Chat": lambda row: figure(row["drift"].get("chat"), ".3f"),
        },
        "The control is a memory that studied another text. Drift is in nats a token.",
    )
    if studied := [{**row, **row["study"]} for row in rows if row.get("study")]:
        yield Table.of_methods(
            "Study's cost and side effects",
            studied,
            {
                "Stock passes": lambda row: figure(row["stock_passes"], ".1f"),
                "MB per 1,000 words": lambda row: f"{row['bytes_per_1000_words'] / 1e6:.2f}",
                "General kept": partial(_share, "general_kept", "general_right_before"),
                "Unread recited": partial(_share, "unread_recited", "unread_questions"),
                "Word for word": partial(_share, "recitations_verbatim", "recitations"),
            },
            "A recitation repeats eight words in a row of a source.",
        )
    yield Table(
        "Differences",
        ["Method", "Over", "F1", "Contains"],
        [
            [row["method"], baseline, interval(over["f1"], 1), interval(over["contains"], 1)]
            for row in rows
            for baseline, over in row["over"].items()
        ],
        INTERVALS_NOTE,
    )


def _share(percent: str, count: str, row: Result) -> str:
    return figure(row[percent], ".0f", f"% of {row[count]:,}")


def _plots(result: Result) -> Iterator[Drawing]:
    rows = result["rows"]
    fig, panels = new_figure(2, 1.0 + 0.34 * len(rows), sharey=True)
    for axes, key, label in zip(
        panels, ("f1", "contains"), ("F1", "Contains the answer (%)"), strict=True
    ):
        draw_bars(axes, rows, [{"mean": row[key]} for row in rows], label)
    yield "methods", "Each way to answer", fig
    if len(studied := [row for row in rows if row["name"] == "studied"]) > 1:
        fig, (axes,) = new_figure()
        points = [row for row in rows if row["name"] == "read"] + studied
        for key, label, colour in zip(
            ("contains", "f1"), ("Contains (%)", "F1"), COLOURS, strict=False
        ):
            efforts, scores = [row["effort"] for row in points], [row[key] for row in points]
            axes.plot(efforts, scores, "o-", color=colour, label=label)
        axes.set(xlabel="Effort", ylabel="Closed book", ylim=(0, None))
        fig.legend(loc="outside right upper")
        yield "effort", "Recall against the effort of study", fig


SPEC = EvalSpec(
    name="recall",
    title="Questions about what was read",
    options=[
        click.argument("data", type=DATA),
        click.option("--limit", type=click.IntRange(min=1), help="Take only the first N articles."),
        click.option(
            "--effort",
            "efforts",
            type=click.FloatRange(0, 16, min_open=True),
            multiple=True,
            default=[1.0],
            help="Study's effort. Repeat it to sweep. Default: 1.",
        ),
        "teacher",
        "teacher_model",
        click.option("--one-memory", is_flag=True, help="Put all the articles in one memory."),
        click.option(
            "--lora-lr",
            "lora_rates",
            type=click.FloatRange(0, 1, min_open=True),
            multiple=True,
            help="Also train a LoRA on the same drills, at this learning rate. Can be repeated.",
        ),
    ],
    run=run,
    tables=_tables,
    plots=_plots,
)
