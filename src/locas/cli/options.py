"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from locas.recipe import DEFAULT_MODEL

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]


as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
yes = click.option("-y", "--yes", is_flag=True, help="Don't ask first.")
model = click.option(
    "-m",
    "--model",
    help=f"A hub name or a folder. Default: the memory's own, or else {DEFAULT_MODEL}.",
)
device = click.option(
    "--device", help="cpu, cuda, cuda:N, mps, or auto for all GPUs. Default: the best one."
)
dtype = click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "int8", "nf4"]),
    help="Default: bfloat16 where it is native, and on a CPU an 8-bit copy for generation. "
    "int8 and nf4 save RAM.",
)
window = click.option(
    "--window", type=int, help="The most tokens that any token attends to. Default: 2048."
)
encoding = click.option("--encoding", help="The files' encoding, if it can't be detected.")
exclude = click.option(
    "--exclude",
    multiple=True,
    metavar="PATTERN",
    help="Leave these files of a folder out, as .gitignore does. Later syncs do too.",
)
max_tokens = click.option(
    "--max-tokens", type=click.IntRange(min=2), help="Take only the first N tokens of the input."
)
losses = click.option(
    "--losses",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write each token's loss to this new file, one to a line.",
)
effort = click.option(
    "--effort",
    type=click.FloatRange(0, 16, min_open=True),
    help="How much to study. Time is proportional to it. Default: 1.",
)
teacher = click.option(
    "--teacher",
    metavar="MODEL|URL",
    help="A stronger model, or an OpenAI-compatible endpoint, to write the drills.",
)
teacher_model = click.option("--teacher-model", help="Which of that endpoint's models.")
examples = click.option(
    "--examples",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A JSONL file of your own questions and answers, or chats.",
)
ray = click.option("--ray", metavar="ADDRESS", help="Spread the work over this Ray cluster.")
budget = click.option(
    "--budget",
    type=click.IntRange(min=2),
    help="Bounds study from now on: 400 characters of text, or one trained slot in each layer, per "
    "unit. Default: the memory's own, at first 2048, which is over 100,000 words.",
)


def studying(command: Command) -> Command:
    return effort(teacher(teacher_model(examples(budget(command)))))


def loading(command: Command) -> Command:
    return model(device(dtype(command)))


def answering(command: Command) -> Command:
    max_tokens = click.option(
        "--max-tokens", type=click.IntRange(min=1), default=200, help="Per answer. Default: 200."
    )
    temperature = click.option(
        "--temperature", type=click.FloatRange(min=0), default=0.0, help="Default: 0, greedy."
    )
    closed_book = click.option("--closed-book", is_flag=True, help="Answer from the weights alone.")
    return max_tokens(temperature(closed_book(command)))


compiled = click.option(
    "--compile", is_flag=True, help="Compile the step, for a long text. On CUDA, as a CUDA graph."
)
