"""Runs `locas bench`. Each method gets a new process, so that its peak RAM is its own."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from locas.backbone.backbone import Backbone
from locas.backbone.loading import load_pretrained
from locas.evals import machine
from locas.evals.baselines.hf_reference import piecewise_losses, recomputed_losses, stock_pass
from locas.evals.cache import cached
from locas.evals.context import environment_key, token_ids
from locas.evals.methods import LORA_RANK, DivergedError, LoraSettings, Method, reader_for
from locas.evals.options import TEMP_LORA
from locas.evals.processes import new_process
from locas.evals.spec import EvalOptions
from locas.loaders.files import TextFile
from locas.recipe import PRESETS

TIMED_TOKENS = 4096
AFTERWARDS_TOKENS = 4096
LORA_LEARNING_RATES = (5e-5, 2e-4, 1e-3)
TUNING_TOKENS = 8192  # on which the learning rate is chosen
_WARM_UP_TOKENS = 64


@dataclass(frozen=True)
class Setup:
    """The text, model and settings that all methods share."""

    file: str
    model: str
    environment: str  # the start of each cache key
    ids: list[int]  # to be read
    ids_afterwards: list[int]  # scored after reading, with learning off
    window: int
    device: str
    dtype: str
    threads: int

    @property
    def timed_tokens(self) -> int:
        return min(TIMED_TOKENS, len(self.ids))


@dataclass(frozen=True)
class Run:
    losses: list[float] = field(default_factory=list)
    losses_afterwards: list[float] = field(default_factory=list)
    seconds: float = 0.0  # for the timed tokens
    seconds_in_all: float | None = None
    parameters: int = 0
    peak_ram_gb: float | None = None


def prepare(text: TextFile, options: EvalOptions, max_tokens: int, threads: int | None) -> Setup:
    """Resolve every default once, so that all methods run with the same settings."""
    backbone = options.load_backbone()
    ids = token_ids(backbone, text, max_tokens + AFTERWARDS_TOKENS)
    return Setup(
        file=text.name,
        model=backbone.name,
        environment=environment_key(backbone),
        ids=ids[:max_tokens],
        ids_afterwards=ids[max_tokens:] if len(ids) > max_tokens + 1 else [],
        window=backbone.new_cache(options.window).size,
        device=str(backbone.device),
        dtype=backbone.precision,
        threads=threads or torch.get_num_threads(),
    )


def compare(
    setup: Setup,
    presets: dict[str, str],
    with_lora: bool,
    lora_rate: float | None,
    log: Callable[[str], None],
) -> dict[str, Any]:
    """Run the references, a Locas method for each {name: preset}, and Temp-LoRA if asked."""

    def isolated(stage: str, function: Callable[..., Run], *arguments: Any) -> Run:
        log(stage)
        return _in_new_process(function, *arguments)

    def recompute() -> list[list[float]]:
        done = isolated("Scoring with the window recomputed", run_recomputed, setup)
        return [done.losses, done.losses_afterwards]

    recomputed = Run(*cached(_key("recomputed", setup), recompute))
    lora_rate = (lora_rate or _best_lora_rate(setup, isolated)) if with_lora else None
    stock = isolated("Timing the stock pass", run_stock, setup)
    no_memory = isolated(
        "Reading with no memory", run_method, setup, Method("no-memory", setup.window)
    )
    off = replace(no_memory, losses_afterwards=recomputed.losses_afterwards)
    runs: list[tuple[str, Run, Run | None]] = [("no-memory", no_memory, None)]
    for name, preset in presets.items():
        method = Method(name, setup.window, PRESETS[preset])
        runs.append((name, isolated(f"Reading with {name}", run_method, setup, method), off))
    # The stock pass is timed before and after the Locas runs, because a machine's speed varies.
    again = isolated("Timing the stock pass again", run_stock, setup)
    stock = replace(stock, seconds=(stock.seconds + again.seconds) / 2)
    if lora_rate is not None:
        runs.append((TEMP_LORA, _temp_lora(setup, lora_rate, isolated), recomputed))
    return {
        **{name: getattr(setup, name) for name in ("file", "model", "dtype", "window")},
        "tokens": len(setup.ids),
        "timed_tokens": setup.timed_tokens,
        "tokens_afterwards": len(setup.ids_afterwards),
        "hardware": machine.hardware(torch.device(setup.device), setup.threads),
        "versions": machine.versions(),
        "lora_learning_rate": lora_rate,
        "recomputed_perplexity": math.exp(fmean(recomputed.losses)),
        "rows": [_row(*each, stock) for each in [("stock-pass", stock, None), *runs]],
    }


def _lora_method(setup: Setup, rate: float) -> Method:
    return Method(TEMP_LORA, setup.window, LoraSettings(rate, LORA_RANK, seed=0))


def _best_lora_rate(setup: Setup, isolated: Callable[..., Run]) -> float:
    """The learning rate with the lowest loss on the start of the text."""
    short = replace(setup, ids=setup.ids[:TUNING_TOKENS], ids_afterwards=[])

    def loss_at(rate: float) -> float:
        stage = f"Trying Temp-LoRA at {rate:g} on {len(short.ids):,} tokens (slow, then cached)"
        try:
            return fmean(isolated(stage, run_method, short, _lora_method(short, rate)).losses)
        except DivergedError:
            return math.inf

    return min(
        LORA_LEARNING_RATES,
        key=lambda rate: cached(_key("tuning", short, rate), lambda: loss_at(rate)),
    )


def _temp_lora(setup: Setup, rate: float, isolated: Callable[..., Run]) -> Run:
    """Temp-LoRA's losses, which are cached, with its time and RAM measured afresh."""
    method, fresh = _lora_method(setup, rate), list[Run]()

    def read_all() -> list[list[float]]:
        fresh.append(
            isolated("Reading with temp-lora (slow, then cached)", run_method, setup, method)
        )
        return [fresh[0].losses, fresh[0].losses_afterwards]

    losses, afterwards = cached(_key(TEMP_LORA, setup, rate), read_all)
    if not all(map(math.isfinite, afterwards)):
        raise DivergedError(f"Temp-LoRA diverged at a learning rate of {rate:g}. Lower --lora-lr.")
    if not fresh:
        short = replace(setup, ids=setup.ids[: setup.timed_tokens], ids_afterwards=[])
        fresh.append(isolated("Timing temp-lora", run_method, short, method))
    return replace(fresh[0], losses=losses, losses_afterwards=afterwards, seconds_in_all=None)


def _key(name: str, setup: Setup, *options: float) -> list[Any]:
    return [setup.environment, name, setup.window, setup.ids, setup.ids_afterwards, *options]


def _row(method: str, on: Run, off: Run | None, stock: Run) -> dict[str, Any]:
    """Gain is ln(perplexity of `off` / perplexity of `on`), with learning off and on."""

    def gain(without: list[float], with_learning: list[float]) -> float | None:
        return fmean(without) - fmean(with_learning) if without else None

    return {
        "method": method,
        "perplexity": math.exp(fmean(on.losses)) if on.losses else None,
        "gain": gain(off.losses, on.losses) if off else None,
        "gain_afterwards": gain(off.losses_afterwards, on.losses_afterwards) if off else None,
        "seconds": on.seconds,
        "time_over_stock": on.seconds / stock.seconds,
        "seconds_in_all": on.seconds_in_all,
        "parameters": on.parameters,
        "peak_ram_gb": on.peak_ram_gb,
    }


def _in_new_process(function: Callable[..., Run], *arguments: Any) -> Run:
    with new_process() as call:
        done: Run = call(function, *arguments)
    return done


def run_stock(setup: Setup) -> Run:
    model = _load(setup)[0]
    ids = _tensor(setup, setup.ids[: setup.timed_tokens])
    began = machine.clock(ids.device)
    stock_pass(model, ids, setup.window)
    return Run(seconds=machine.clock(ids.device) - began, peak_ram_gb=machine.peak_ram_gb())


def run_recomputed(setup: Setup) -> Run:
    """The bare backbone in stock transformers, which is also Temp-LoRA with learning off."""
    model = _load(setup)[0]
    losses = recomputed_losses(model, _tensor(setup, setup.ids), setup.window)
    return Run(losses.tolist(), _afterwards(setup, model))


def run_method(setup: Setup, method: Method) -> Run:
    """Read with the same reader as `eval pg19`, then score the following tokens frozen."""
    backbone, last = Backbone(*_load(setup)), len(setup.ids) - 1
    with reader_for(backbone, method) as reader:
        losses: list[float] = []
        seconds, began = None, machine.clock(backbone.device)
        for start in range(0, last, method.segment):
            losses += reader.read(setup.ids, start, min(start + method.segment, last))
            if seconds is None and len(losses) + 1 >= setup.timed_tokens:
                elapsed = machine.clock(backbone.device) - began
                seconds = elapsed * setup.timed_tokens / (len(losses) + 1)
        total, ram = machine.clock(backbone.device) - began, machine.peak_ram_gb()
        afterwards = _afterwards(setup, backbone.model) if method.learner else []
        return Run(losses, afterwards, seconds or total, total, reader.parameters, ram)


def _load(setup: Setup) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load the bare model, and warm up its threads and kernels with a short pass."""
    torch.set_num_threads(setup.threads)
    model, tokenizer = load_pretrained(setup.model, setup.device, setup.dtype)
    stock_pass(model, _tensor(setup, setup.ids[:_WARM_UP_TOKENS]), setup.window)
    return model, tokenizer


def _afterwards(setup: Setup, model: nn.Module) -> list[float]:
    if not setup.ids_afterwards:
        return []
    return piecewise_losses(model, _tensor(setup, setup.ids_afterwards), setup.window).tolist()


def _tensor(setup: Setup, ids: list[int]) -> Tensor:
    return torch.tensor(ids, device=setup.device)
