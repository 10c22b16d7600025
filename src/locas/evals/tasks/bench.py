"""`locas bench`: reading beside Temp-LoRA, generation beside llama.cpp, and the roofline."""

from collections.abc import Sequence
from functools import partial

import click
from click.core import ParameterSource

from locas.errors import LocasError, require_extra
from locas.evals.options import ARITHMETICS, EQUAL, TEMP_LORA
from locas.evals.report.tables import Result
from locas.evals.spec import EvalOptions, EvalSpec
from locas.evals.tasks.bench_tables import tables

_PRESETS = {"locas": "default", "locas-fast": "fast", "locas-paper": "paper"}
_METHODS = [*_PRESETS, TEMP_LORA]
_WORK = ["reading", "generation", "study"]
_GENERATION_REPEATS = 3
_NEEDS = {
    "--work": "--roofline",
    "--compile": "--roofline",
    "--memory": "--generation",
    "--fresh": "--repeats",
}
_IGNORES = {
    "--roofline": "--generation --arithmetic --repeats",
    "--generation": "--method --lora-lr --max-tokens --window --arithmetic --fresh",
}


def run(
    shared: EvalOptions,
    file: str,
    max_tokens: int,
    methods: Sequence[str],
    lora_lr: float | None,
    roofline: bool,
    work: Sequence[str],
    compile: bool,
    generation: bool,
    memory: str | None,
    arithmetics: Sequence[str],
    repeats: int | None,
    fresh: bool,
    threads: int | None,
    encoding: str | None,
) -> Result:
    """Compare reading with Temp-LoRA, or generation with llama.cpp.

    Each method runs in a process of its own, on the same tokens. Reading is compared as each
    method ships, and with equal arithmetic. With --dtype alone, every method uses that dtype, and
    Locas keeps its own matrix products.

    The baselines' losses are cached, and the first 4,096 tokens are timed afresh. With --repeats,
    all the tokens are timed, and each finished run is kept, so a stopped command resumes.
    """
    presets = {name: preset for name, preset in _PRESETS.items() if name in (methods or _METHODS)}
    with_lora = TEMP_LORA in (methods or _METHODS) and not (roofline or generation)
    given = _given_flags()
    _check_flags(given)
    arithmetics = _choose_arithmetics(arithmetics, shared.dtype, repeats)
    if with_lora:
        require_extra("Temp-LoRA", "bench", "peft")
    log = partial(click.echo, err=True)  # a spinner would take CPU time from the measurements
    with shared.one_text(file, encoding, "bench") as text:
        if generation:
            from locas.evals.tasks import bench_generation

            rounds = repeats or _GENERATION_REPEATS
            found = bench_generation.measure(
                text, shared, memory, "--model" in given, rounds, threads, log
            )
        elif roofline:
            from locas.evals.roofline import measure

            preset = next(iter(presets.values()), "default")
            found = measure(text, shared, max_tokens, threads, preset, work or _WORK, compile, log)
        else:
            from locas.evals.tasks.bench_reading import Plan, compare

            plan = Plan(
                max_tokens, threads, presets, with_lora, lora_lr, arithmetics, repeats, fresh
            )
            found = compare(text, shared, plan, log)
    return {"eval": "bench", **found}


def _choose_arithmetics(asked: Sequence[str], dtype: str | None, repeats: int | None) -> list[str]:
    if asked and dtype and EQUAL not in asked:
        raise LocasError("As they ship, methods choose their own dtypes. Leave out --dtype.")
    if asked or not dtype:
        return [each for each in ARITHMETICS if each in (asked or ARITHMETICS)]
    return [EQUAL] if repeats else []


def _given_flags() -> set[str]:
    """The long names of the options that are on the command line."""
    context = click.get_current_context()
    return {
        option.opts[-1]
        for option in context.command.params
        if context.get_parameter_source(str(option.name)) is ParameterSource.COMMANDLINE
    }


def _check_flags(given: set[str]) -> None:
    """Refuse an option that the chosen benchmark would ignore."""
    for flag, needed in _NEEDS.items():
        if flag in given and needed not in given:
            raise LocasError(f"{flag} is an option of {needed}. Add that.")
    for mode, unused in _IGNORES.items():
        if mode in given and (extra := sorted(given.intersection(unused.split()))):
            raise LocasError(f"{mode} doesn't take {extra[0]}. Leave one of them out.")


SPEC = EvalSpec(
    name="bench",
    title="Speed and RAM",
    options=[
        click.argument("file"),
        click.option(
            "--max-tokens",
            type=click.IntRange(min=2),
            default=16_384,
            show_default=True,
            help="Tokens to read. The 4,096 after them are scored with the memory frozen.",
        ),
        click.option(
            "--method",
            "methods",
            type=click.Choice(_METHODS),
            multiple=True,
            help="Run only this learner beside the references. Can be repeated.",
        ),
        click.option(
            "--lora-lr",
            type=click.FloatRange(0, 1, min_open=True),
            help="Temp-LoRA's learning rate. Default: the best of three on the first 8K tokens.",
        ),
        click.option(
            "--arithmetic",
            "arithmetics",
            type=click.Choice(ARITHMETICS),
            multiple=True,
            help="Compare only as each method ships, or only with one dtype (--dtype) and torch's "
            "own matrix products for all. Can be repeated.",
        ),
        click.option(
            "--roofline", is_flag=True, help="Instead, compare its work with the device's limit."
        ),
        click.option(
            "--work", type=click.Choice(_WORK), multiple=True, help="With --roofline: only this."
        ),
        "compiled",
        click.option(
            "--generation",
            is_flag=True,
            help="Instead, time prompts, replies and a chat, beside llama.cpp if it is on PATH.",
        ),
        click.option(
            "--memory",
            metavar="NAME",
            help="With --generation: a stored memory. Default: one that reads the start of FILE.",
        ),
        click.option(
            "--repeats",
            type=click.IntRange(min=1),
            help="Time the methods in turn this many times, for a median and range. With --dtype, "
            f"reading has equal arithmetic. Default with --generation: {_GENERATION_REPEATS}.",
        ),
        click.option(
            "--fresh", is_flag=True, help="With --repeats: discard the runs that were kept."
        ),
        click.option(
            "--threads", type=click.IntRange(min=1), help="CPU threads. Default: torch's choice."
        ),
        "encoding",
    ],
    run=run,
    tables=tables,
    top_level=True,
)
