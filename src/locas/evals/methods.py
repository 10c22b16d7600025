"""The methods that evals compare, and the readers that run them on a stream of tokens."""

import runpy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from locas.backbone.backbone import Backbone
from locas.errors import LocasError, require_extra
from locas.evals.context import EvalContext
from locas.evals.options import LONG_ATTENTION, TEMP_LORA, TRUNCATION, VARIANTS
from locas.learn.initialisers import new_memory, register_initialiser
from locas.learn.learner import new_read_loop
from locas.learn.loop import ReadLoop, Scorer
from locas.memory.slots import Memory
from locas.recipe import INITIALISERS, Recipe, choose_recipe

SEGMENT = 1024  # the most tokens that a reader takes in one call
LORA_RANK = 64


class DivergedError(LocasError):
    """Temp-LoRA's loss was not finite."""


@dataclass(frozen=True)
class LoraSettings:
    """Temp-LoRA's hyperparameters."""

    learning_rate: float
    rank: int
    seed: int


def diverged(lora: LoraSettings) -> DivergedError:
    rate = lora.learning_rate
    return DivergedError(f"Temp-LoRA diverged at a learning rate of {rate:g}. Lower --lora-lr.")


@dataclass(frozen=True)
class Method:
    """A way to read a text: an attention window, and what learns (None for no learning)."""

    name: str
    window: int
    learner: Recipe | LoraSettings | None = None
    label: str = ""  # distinguishes the members of a sweep
    code: str = ""  # the source of a custom initialiser, for the cache key

    @property
    def title(self) -> str:
        return f"{self.name} ({self.label})" if self.label else self.name

    @property
    def segment(self) -> int:
        """The number of tokens in each call of `Reader.read`."""
        half = self.window // 2
        return half if isinstance(self.learner, LoraSettings) else min(SEGMENT, half)

    def settings(self) -> dict[str, Any]:
        return {"window": self.window, **(asdict(self.learner) if self.learner else {})}


class Reader(Protocol):
    """Scores each token of a text and then learns it. Its state can be saved between calls."""

    @property
    def parameters(self) -> int: ...

    def read(self, ids: list[int], start: int, stop: int) -> list[float]:
        """Learn `ids[start + 1 : stop + 1]`, and return their losses from before learning."""

    def state(self) -> dict[str, Tensor]: ...

    def restore(self, ids: list[int], scored: int, state: dict[str, Tensor]) -> None: ...


@contextmanager
def reader_for(backbone: Backbone, method: Method) -> Iterator[Reader]:
    """Yield a new reader. What it learns stays on the backbone until the block ends."""
    if isinstance(method.learner, LoraSettings):
        from locas.evals.baselines.lora import temp_lora

        lora = method.learner
        with temp_lora(backbone.model, lora.learning_rate, lora.rank, lora.seed) as baseline:
            yield _LoraReader(baseline, backbone.device, method.window, lora)
    else:
        memory = new_memory(backbone, method.learner) if method.learner else None
        with backbone.use_adapter(memory):
            yield _LoopReader(backbone, memory, method.window)


class _LoopReader:
    """Locas's own reading loop, with or without a memory."""

    def __init__(self, backbone: Backbone, memory: Memory | None, window: int) -> None:
        self._memory = memory
        self._loop = (
            new_read_loop(backbone, memory, window)
            if memory
            else ReadLoop(backbone, Scorer(backbone), backbone.new_cache(window), Recipe().chunk)
        )

    @property
    def parameters(self) -> int:
        return self._memory.parameters if self._memory else 0

    def read(self, ids: list[int], start: int, stop: int) -> list[float]:
        return self._loop.run(iter(ids[self._loop.position : stop + 1]), None, None).losses

    def state(self) -> dict[str, Tensor]:
        state = self._loop.state()
        if self._memory:
            state["memory"] = torch.frombuffer(
                bytearray(self._memory.to_bytes()), dtype=torch.uint8
            )
        return state

    def restore(self, ids: list[int], scored: int, state: dict[str, Tensor]) -> None:
        if self._memory:
            self._memory.assign(Memory.from_bytes(state["memory"].numpy().tobytes(), "A snapshot"))
        self._loop.resume(iter(ids), scored + 1, state)


class _LoraReader:
    def __init__(
        self, baseline: Any, device: torch.device, window: int, lora: LoraSettings
    ) -> None:
        self._baseline, self._device, self._window, self._lora = baseline, device, window, lora
        self.parameters: int = baseline.parameters

    def read(self, ids: list[int], start: int, stop: int) -> list[float]:
        torch.manual_seed(self._lora.seed + start)  # so that dropout is the same after a resume
        first = max(0, start + self._window // 2 - self._window)
        tokens = torch.tensor(ids[first : stop + 1], device=self._device)
        losses: Tensor = self._baseline.learn(tokens, stop - start)
        if not losses.isfinite().all():
            raise diverged(self._lora)
        return losses.tolist()

    def state(self) -> dict[str, Tensor]:
        return dict(self._baseline.state())

    def restore(self, ids: list[int], scored: int, state: dict[str, Tensor]) -> None:
        self._baseline.restore(state)


@dataclass(frozen=True)
class Sweep:
    """The methods that a user asked for. Widths and initialisers are varied one at a time."""

    names: Sequence[str]
    presets: Sequence[str] = ("default",)
    widths: Sequence[int] = ()  # which are also Temp-LoRA's ranks
    initialisers: Sequence[str] = ()  # names, "all", or FILE.py:FUNCTION
    learning_rate: float | None = None
    lora_rate: float = 2e-4
    long_window: int = 16_384


def expand(sweep: Sweep, context: EvalContext) -> list[Method]:
    """Expand a sweep into distinct methods. A bad choice raises `LocasError` before any reading."""
    methods: list[Method] = []
    for name in dict.fromkeys(sweep.names):
        for method in _methods_named(name, sweep, context):
            if not any(_same(method, other) for other in methods):
                methods.append(method)
    return methods


def _methods_named(name: str, sweep: Sweep, context: EvalContext) -> Iterator[Method]:
    if name == TRUNCATION:
        yield Method(name, context.window)
    elif name == LONG_ATTENTION:
        window = min(sweep.long_window, context.backbone.context_length)
        if window > context.window:  # or it would be truncation again
            yield Method(name, window, label=f"{window:,}")
    elif name == TEMP_LORA:
        require_extra("Temp-LoRA", "bench", "peft")
        for rank in sweep.widths or [LORA_RANK]:
            label = f"r={rank}" if sweep.widths else ""
            yield Method(
                name, context.window, LoraSettings(sweep.lora_rate, rank, context.seed), label
            )
    else:
        for preset in sweep.presets:
            yield from _locas_methods(name, preset, sweep, context)


def _locas_methods(name: str, preset: str, sweep: Sweep, context: EvalContext) -> Iterator[Method]:
    base = choose_recipe(preset, **VARIANTS[name], learning_rate=sweep.learning_rate)
    base = replace(base, kind=base.kind_on(context.backbone.gated), seed=context.seed)
    variants = []
    if base.write == "backprop":
        groups = (INITIALISERS if given == "all" else [given] for given in sweep.initialisers)
        for given in chain.from_iterable(groups):
            initialiser, code = _load_initialiser(given)
            is_default = (
                base.kind == "glu" or base.mlp == "cloned"
            ) and initialiser == "most-active"
            recipe = base if is_default else replace(base, initialiser=initialiser)
            variants.append((recipe, initialiser, code))
    variants += [(replace(base, width=width), f"r={width}", "") for width in sweep.widths]
    for recipe, label, code in variants or [(base, "", "")]:
        new_memory(context.backbone, recipe, exact_width=recipe.width != base.width)
        labels = [each for each in (preset, label) if each not in ("default", "")]
        yield Method(name, context.window, recipe, ", ".join(labels), code)


def _load_initialiser(given: str) -> tuple[str, str]:
    """Return an initialiser's name and, for FILE.py:FUNCTION, register it and return its source."""
    file, colon, function = given.rpartition(":")
    if not colon:
        return given, ""
    if not Path(file).is_file():
        raise LocasError(f"There is no file at {file!r}. Give an initialiser as FILE.py:FUNCTION.")
    found = runpy.run_path(file).get(function)
    if not callable(found):
        raise LocasError(f"{file} defines no function named {function!r}.")
    register_initialiser(function, found)
    return function, Path(file).read_bytes().decode(errors="replace")


def _same(first: Method, second: Method) -> bool:
    return (first.window, first.learner, first.code) == (second.window, second.learner, second.code)
