"""The three ways to get a `Model`."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from locas.backbone.frozen import Backbone
from locas.backbone.loading import load_pretrained
from locas.errors import LocasError
from locas.memory.glu import Memory
from locas.model.arguments import check_fits
from locas.model.facade import Model
from locas.model.stored import StoredMemory
from locas.recipe import DEFAULT_MODEL, Recipe, choose_recipe


def load(
    model: str | PathLike[str] = DEFAULT_MODEL,
    *,
    preset: str | Recipe = "default",
    width: int | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
) -> Model:
    """A hub model or a folder with a new memory, on the best device, in its fastest safe dtype."""
    recipe = choose_recipe(preset, width)
    return attach(*load_pretrained(str(model), device, dtype), preset=recipe, width=width)


def attach(
    hf_model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    *,
    preset: str | Recipe = "default",
    width: int | None = None,
) -> Model:
    """Give a model that you hold a new memory. Its dtype, device and weights stay as they are."""
    recipe = choose_recipe(preset, width)
    with _hooked(hf_model, tokenizer) as backbone:
        return Model(backbone, _new_memory(backbone, recipe, width))


def open(
    name: str,
    *,
    create: bool = False,
    model: str | PathLike[str] | None = None,
    preset: str | Recipe | None = None,
    width: int | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
) -> Model:
    """A stored memory on its own backbone. What it reads is stored.

    With `create`, a memory that doesn't exist is started from `model`, `preset` and `width`.
    One that exists must agree with those that are given.
    """
    stored = StoredMemory(name)
    if not stored.exists() and create:
        recipe = choose_recipe(preset or "default", width)
        with _hooked(*load_pretrained(str(model or DEFAULT_MODEL), device, dtype)) as backbone:
            return Model(backbone, _new_memory(backbone, recipe, width), stored)
    memory = stored.current()
    _check_same_recipe(name, memory, preset, width)
    with _hooked(*load_pretrained(str(model or memory.model), device, dtype)) as backbone:
        advice = "Leave out -m" if model else "Name a copy of the original with -m"
        check_fits(memory, backbone, name, f"{advice}, or start a new memory for this model.")
        return Model(backbone, memory.to(backbone.device), stored)


@contextmanager
def _hooked(hf_model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Iterator[Backbone]:
    """A backbone whose hooks come off again if the block fails."""
    backbone = Backbone(hf_model, tokenizer)
    try:
        yield backbone
    except BaseException:
        backbone.detach()
        raise


def _new_memory(backbone: Backbone, recipe: Recipe, width: int | None) -> Memory:
    if width is not None and width > backbone.ffn_width:
        raise LocasError(
            f"A width of {width} is more than the {backbone.ffn_width} slots that "
            f"{backbone.name} has to clone in a layer."
        )
    return Memory.empty(backbone.name, backbone.fingerprint, backbone.activation, recipe)


def _check_same_recipe(
    name: str, memory: Memory, preset: str | Recipe | None, width: int | None
) -> None:
    own_width = memory.width or memory.recipe.width
    if width is not None and width != own_width:
        raise LocasError(
            f"{name} has a width of {own_width}, which can't become {width}. "
            "Leave out --width, or start a new memory."
        )
    if isinstance(preset, Recipe):
        preset = choose_recipe(preset, width)
    if preset not in (None, memory.recipe, memory.recipe.name):
        raise LocasError(
            f"{name} was started with the {memory.recipe.name} preset, and keeps it. "
            "Leave out --preset, or start a new memory."
        )
