"""Closed-book answers in a chat's second turn, after a recited answer in its first.

The questions are those that the memory answers rightly as a first turn, and general ones. They are
put to `ask`, and to stock `generate` with an export's chat template and with the backbone's own.
"""

import argparse
import random
from pathlib import Path

from stock_generate import MAX_TOKENS, chat, stock_answers, stock_replies

import locas
from locas.evals.data import squad
from locas.evals.data.records import Question, general_questions
from locas.evals.metrics import Recitations, recall_scores
from locas.export import chat_template

SAMPLED, GENERAL = 64, 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a file in SQuAD's format")
    parser.add_argument("memory", type=Path, help="a memory file that studied its articles")
    parser.add_argument("--articles", type=int, nargs="+", help="their indices; default: all")
    parser.add_argument("--dtype")
    options = parser.parse_args()
    in_file = squad.load_articles_or_dialogues(options.data)
    items = [in_file[index] for index in options.articles or range(len(in_file))]
    memory, draw = locas.Memory.load(options.memory), random.Random(0)
    model = locas.load(memory.model, dtype=options.dtype)
    model.load_memory(memory)
    recites = Recitations([item.text for item in items]).recites

    def right(answers: list[str], questions: list[Question]) -> list[bool]:
        return [bool(recall_scores(*each)[1]) for each in zip(answers, questions, strict=True)]

    asked = draw.sample([question for item in items for question in item.questions], SAMPLED)
    first = stock_answers(model.hf_model, model.tokenizer, [each.text for each in asked])
    known = [
        (question, answer)
        for question, answer, found in zip(asked, first, right(first, asked), strict=True)
        if found and recites(answer)
    ]
    studied, general = [q for q, _ in known], list(general_questions().questions[:GENERAL])
    chats = []
    for question in (*studied, *general):
        earlier, reply = draw.choice([each for each in known if each[0] is not question])
        chats.append(
            [*chat(earlier.text), {"role": "assistant", "content": reply}, *chat(question.text)]
        )

    def show(route: str, replies: list[str]) -> None:
        own, others = replies[: len(studied)], replies[len(studied) :]
        print(
            f"{route}: {sum(right(own, studied))} of {len(own)} stay right. Of {len(others)} "
            f"general questions, {sum(right(others, general))} are right, and "
            f"{sum(map(recites, others))} get a recitation.",
            flush=True,
        )

    show("ask", [model.ask(each, max_tokens=MAX_TOKENS, closed_book=True).text for each in chats])
    exported = chat_template.for_transformers(model._backbone.tokens, memory)
    for route, tokenizer in (("An export's template", exported), ("Stock", model.tokenizer)):
        show(route, stock_replies(model.hf_model, tokenizer, chats))


if __name__ == "__main__":
    main()
