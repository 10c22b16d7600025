"""Method names, and the command-line options that several evals share."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from locas.recipe import INITIALISERS, PRESETS

TRUNCATION, LONG_ATTENTION, TEMP_LORA = "truncation", "long-attention", "temp-lora"
ARITHMETICS = SHIPPED, EQUAL = ("shipped", "equal")  # the ways to compare Locas with Temp-LoRA
VARIANTS: dict[str, dict[str, str]] = {  # the fields of a preset's recipe that each overrides
    "locas": {},  # GLU or MLP slots, to match the backbone's FFNs
    "locas-glu": {"kind": "glu"},
    "locas-mlp": {"kind": "mlp", "mlp": "paper"},
    "locas-closed-form": {"write": "closed-form"},
    "locas-nl-svd": {"write": "nl-svd"},
}
LEARNERS = (*VARIANTS, TEMP_LORA)
DATA = click.Path(exists=True, path_type=Path)


def token_count(text: str) -> int:
    """Parse a count such as 16384, 50K or 1M."""
    match = re.fullmatch(r"([0-9]{1,12})([KM]?)", text.strip().upper())
    count = int(match[1]) * {"": 1, "K": 1000, "M": 10**6}[match[2]] if match else 0
    if count < 2:
        raise click.BadParameter(f"{text!r} is not a count of 2 or more, such as 16384 or 50K.")
    return count


def token_counts(text: str) -> list[int]:
    return [token_count(part) for part in text.split(",")]


def token_option(flag: str, help: str, default: str | None = None) -> Callable[[Any], Any]:
    """An option whose value is a `token_count`."""
    return click.option(
        flag, type=token_count, default=default, show_default=True, metavar="N", help=help
    )


def method_options(
    default: Sequence[str], choices: Sequence[str] = LEARNERS
) -> list[Callable[[Any], Any]]:
    """The options that fill a `methods.Sweep`. `default` and `choices` are those of --method."""
    return [
        click.option(
            "--method",
            "names",
            type=click.Choice(choices),
            multiple=True,
            default=default,
            show_default=True,
            help="Can be repeated.",
        ),
        click.option(
            "--preset",
            "presets",
            type=click.Choice(list(PRESETS)),
            multiple=True,
            default=["default"],
            help="Locas's recipe. Can be repeated.",
        ),
        click.option(
            "--width",
            "widths",
            type=click.IntRange(min=1),
            multiple=True,
            help="Locas's width and Temp-LoRA's rank. Repeat it to sweep.",
        ),
        click.option(
            "--initialiser",
            "initialisers",
            multiple=True,
            help=f"{', '.join(INITIALISERS)}, all, or FILE.py:FUNCTION. Repeat it to sweep.",
        ),
        click.option("--learning-rate", type=float, help="Locas's. Default: the preset's."),
        click.option(
            "--lora-lr",
            "lora_rate",
            type=click.FloatRange(0, 1, min_open=True),
            default=2e-4,
            show_default=True,
            help="Temp-LoRA's learning rate.",
        ),
    ]
