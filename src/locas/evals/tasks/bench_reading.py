"""Runs `locas bench`: which methods read, with what arithmetic, in what order, and their ratios."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import fmean, median
from typing import Any, NamedTuple

import torch

from locas.backbone.devices import QUANTISED, choose_dtype, dtype_name
from locas.errors import LocasError
from locas.evals import cache, machine
from locas.evals.context import environment_key, token_ids
from locas.evals.methods import LORA_RANK, DivergedError, LoraSettings, Method
from locas.evals.metrics import ratio_range
from locas.evals.options import EQUAL, SHIPPED, TEMP_LORA
from locas.evals.processes import new_process
from locas.evals.spec import EvalOptions
from locas.evals.tasks.bench_runs import Run, Setup, run_method, run_recomputed, run_stock
from locas.loaders.files import TextFile
from locas.recipe import PRESETS

TIMED_TOKENS = 4096  # without --repeats
AFTERWARDS_TOKENS = 4096
LORA_LEARNING_RATES = (5e-5, 2e-4, 1e-3)
TUNING_TOKENS = 8192  # on which the learning rate is chosen
_STOCK, _NO_MEMORY, _RECOMPUTED = "stock-pass", "no-memory", "recomputed"


@dataclass(frozen=True)
class Plan:
    """What the user asked to compare."""

    max_tokens: int
    threads: int | None
    presets: dict[str, str]  # by the name of each Locas method
    with_lora: bool
    lora_rate: float | None  # None to choose it on the text
    arithmetics: Sequence[str]  # with none, all use the given dtype, and Locas its own route
    repeats: int | None  # with None, the start of the text is timed once
    fresh: bool  # whether to discard the repeats that were kept


class Job(NamedTuple):
    """A method and its arithmetic. Rows with the same job share its runs."""

    method: str
    dtype: str | None  # None for Locas's default, which may not be a float
    stock_route: bool


class Group(NamedTuple):
    """The jobs that are compared with each other."""

    arithmetic: str | None
    no_memory: Job
    learners: list[Job]
    lora: Job | None


def compare(
    text: TextFile, options: EvalOptions, plan: Plan, log: Callable[[str], None]
) -> dict[str, Any]:
    if EQUAL in plan.arithmetics and options.dtype in QUANTISED:
        raise LocasError(
            f"Temp-LoRA can't train through an {options.dtype} backbone, so equal arithmetic needs "
            "--dtype float32 or bfloat16."
        )
    setup = _prepare(text, options, plan)
    groups = [_group(each, setup, plan) for each in plan.arithmetics] or [_group(None, setup, plan)]
    stock = Job(_STOCK, "float32" if plan.arithmetics else setup.dtype, True)
    runner = _Runner(setup, plan, log)
    recomputed = None
    if plan.with_lora or not plan.repeats:
        recomputed = runner.recomputed(setup.dtype)
    if plan.with_lora and not plan.lora_rate:
        runner.choose_lora_rate()
    runs = runner.repeated(stock, groups) if plan.repeats else runner.once(stock, groups)

    rows = [_row(_STOCK, None, runs[stock], None, runs[stock])]
    for group in groups:
        rows += _rows(group, runs, runs[stock], runner)
    return {
        **{name: getattr(setup, name) for name in ("file", "model", "dtype", "window")},
        "tokens": len(setup.ids),
        "timed_tokens": setup.timed_tokens,
        "tokens_afterwards": len(setup.ids_afterwards),
        "hardware": runner.hardware,
        "versions": machine.versions(),
        "arithmetics": list(plan.arithmetics),
        "repeats": plan.repeats,
        "reused_runs": runner.reused,
        "lora_learning_rate": runner.lora_rate if plan.with_lora else None,
        "recomputed_perplexity": math.exp(fmean(recomputed.losses)) if recomputed else None,
        "rows": rows,
    }


def _prepare(text: TextFile, options: EvalOptions, plan: Plan) -> Setup:
    """Resolve every default once, so that all methods run with the same settings."""
    backbone, most = options.load_backbone(), plan.max_tokens
    ids = token_ids(backbone, text, most + AFTERWARDS_TOKENS)
    return Setup(
        file=text.name,
        model=backbone.name,
        environment=environment_key(backbone),
        ids=ids[:most],
        ids_afterwards=ids[most:] if len(ids) > most + 1 else [],
        timed_tokens=min(len(ids), most, most if plan.repeats else TIMED_TOKENS),
        window=backbone.new_cache(options.window).size,
        device=str(backbone.device),
        dtype=backbone.precision,
        threads=plan.threads or torch.get_num_threads(),
    )


def _group(arithmetic: str | None, setup: Setup, plan: Plan) -> Group:
    """Temp-LoRA always has torch's own products. With equal arithmetic, so has Locas."""
    ours = theirs = setup.dtype
    if arithmetic == SHIPPED:
        ours, theirs = None, dtype_name(choose_dtype(None, torch.device(setup.device)))
    no_memory, *learners = (Job(n, ours, arithmetic == EQUAL) for n in (_NO_MEMORY, *plan.presets))
    lora = Job(TEMP_LORA, theirs, True) if plan.with_lora else None
    return Group(arithmetic, no_memory, learners, lora)


class _Runner:
    """Runs each job in a new process, and caches what need not be measured again."""

    def __init__(self, setup: Setup, plan: Plan, log: Callable[[str], None]) -> None:
        self._setup, self._plan, self._log = setup, plan, log
        self.hardware = machine.hardware(torch.device(setup.device), setup.threads)
        self.lora_rate = plan.lora_rate or 0.0
        self.reused = 0  # timed runs that came from the cache

    def recomputed(self, dtype: str | None) -> Run:
        job = Job(_RECOMPUTED, dtype, True)
        found = cache.cached(self._key(job), lambda: asdict(self._run(job, "Scoring")))
        return Run(**found)

    def choose_lora_rate(self) -> None:
        """Take the learning rate with the lowest loss on the start of the text."""
        job = Job(TEMP_LORA, self._setup.dtype, True)

        def loss() -> float:
            try:
                stage = f"Trying a learning rate of {self.lora_rate:g} (slow, then cached)"
                return fmean(self._run(job, stage, TUNING_TOKENS).losses)
            except DivergedError:
                return math.inf

        losses = {}
        for rate in LORA_LEARNING_RATES:
            self.lora_rate = rate
            losses[rate] = cache.cached(self._key(job, TUNING_TOKENS, "tuning"), loss)
        self.lora_rate = min(losses, key=losses.__getitem__)

    def once(self, stock: Job, groups: Sequence[Group]) -> dict[Job, list[Run]]:
        """Time each job once. Temp-LoRA's losses are cached, and no time is."""
        before = self._run(stock, "Timing", self._setup.timed_tokens)
        ours = (job for group in groups for job in (group.no_memory, *group.learners))
        runs = {job: [self._run(job, "Reading")] for job in ours}
        # The stock pass is timed before and after the Locas runs, because a machine's speed varies.
        after = self._run(stock, "Timing again", self._setup.timed_tokens)
        runs[stock] = [replace(before, seconds=(before.seconds + after.seconds) / 2)]
        for job in dict.fromkeys(group.lora for group in groups if group.lora):
            runs[job] = [self._lora_once(job)]
        return runs

    def repeated(self, stock: Job, groups: Sequence[Group]) -> dict[Job, list[Run]]:
        """Time the jobs in turn on all the tokens, in each of the rounds.

        Each finished run is cached under its round, so a stopped command resumes, and one with more
        rounds or rows adds only those. With no memory, one round gives all that is needed.
        """
        timed = [stock, *(job for group in groups for job in group.learners)]
        timed += dict.fromkeys(group.lora for group in groups if group.lora)
        rounds, length = self._plan.repeats or 1, len(self._setup.ids)
        order = [(1, group.no_memory) for group in groups]
        order += [(number, job) for number in range(1, rounds + 1) for job in timed]
        keys = [self._key(job, None, n, self.hardware, self._setup.threads) for n, job in order]
        for key in keys if self._plan.fresh else ():
            cache.path_for(key).unlink(missing_ok=True)
        self.reused = sum(cache.path_for(key).exists() for key in keys)

        def measure(number: int, job: Job) -> dict[str, Any]:
            # The tokens afterwards are not timed, so only the first round scores them.
            stage = f"Round {number} of {rounds}"
            return asdict(self._run(job, stage, None if number == 1 else length))

        runs: dict[Job, list[Run]] = {}
        for key, (number, job) in zip(keys, order, strict=True):
            found = cache.cached(key, partial(measure, number, job))
            runs.setdefault(job, []).append(Run(**found))
        return runs

    def _lora_once(self, job: Job) -> Run:
        fresh = list[Run]()

        def read_all() -> list[list[float]]:
            fresh.append(self._run(job, "Reading (slow, then cached)"))
            return [fresh[0].losses, fresh[0].losses_afterwards]

        losses, afterwards = cache.cached(self._key(job), read_all)
        timed = fresh[0] if fresh else self._run(job, "Timing", self._setup.timed_tokens)
        return replace(timed, losses=losses, losses_afterwards=afterwards, seconds_in_all=None)

    def _run(self, job: Job, stage: str, tokens: int | None = None) -> Run:
        """With `tokens`, only that many are read, and none is scored afterwards."""
        route = "torch's" if job.stock_route else "Locas's"
        self._log(f"{stage}: {job.method}, {job.dtype or 'default dtype'}, {route} products")
        setup = self._setup_for(job, tokens)
        if job.method in (_STOCK, _RECOMPUTED):
            return _in_new_process(run_stock if job.method == _STOCK else run_recomputed, setup)
        return _in_new_process(run_method, setup, self._method(job))

    def _setup_for(self, job: Job, tokens: int | None) -> Setup:
        setup = replace(self._setup, dtype=job.dtype, stock_route=job.stock_route)
        if tokens is None:
            return setup
        ids = setup.ids[:tokens]
        timed = min(setup.timed_tokens, len(ids))
        return replace(setup, ids=ids, ids_afterwards=[], timed_tokens=timed)

    def _method(self, job: Job) -> Method:
        if job.method == TEMP_LORA:
            settings = LoraSettings(self.lora_rate, LORA_RANK, seed=0)
            return Method(TEMP_LORA, self._setup.window, settings)
        preset = self._plan.presets.get(job.method)
        return Method(job.method, self._setup.window, PRESETS[preset] if preset else None)

    def _key(self, job: Job, tokens: int | None = None, *more: object) -> list[Any]:
        setup, settings = self._setup_for(job, tokens), self._method(job).settings()
        return [setup.environment, *job, settings, setup.ids, setup.ids_afterwards, *more]


def _in_new_process(function: Callable[..., Run], *arguments: Any) -> Run:
    with new_process() as call:
        done: Run = call(function, *arguments)
    return done


def _rows(
    group: Group, runs: dict[Job, list[Run]], stock: list[Run], runner: _Runner
) -> list[dict[str, Any]]:
    def row(job: Job, off: Run | None) -> dict[str, Any]:
        name = f"{job.method}-{EQUAL}" if group.arithmetic == EQUAL else job.method
        return _row(name, group.arithmetic, runs[job], off, stock)

    bare = row(group.no_memory, None)
    learners = [row(job, runs[group.no_memory][0]) for job in group.learners]
    if group.lora is None:
        return [bare, *learners]
    lora = row(group.lora, runner.recomputed(group.lora.dtype))
    for job, ours in zip(group.learners, learners, strict=True):
        ours["speed_over_lora"] = ratio_range(_seconds(runs[group.lora]), _seconds(runs[job]))
        ours["gain_over_lora"] = ours["gain"] / lora["gain"] if lora["gain"] > 0 else None
    return [bare, *learners, lora]


def _row(
    method: str, arithmetic: str | None, runs: list[Run], off: Run | None, stock: list[Run]
) -> dict[str, Any]:
    """Gain is ln(perplexity of `off` / perplexity of the first run), with learning off and on.

    Times are divided within each round.
    """

    def gain(without: list[float], with_learning: list[float]) -> float | None:
        return fmean(without) - fmean(with_learning) if without else None

    on, over_stock = runs[0], ratio_range(_seconds(runs), _seconds(stock[: len(runs)]))
    return {
        "method": method,
        "arithmetic": arithmetic,
        "dtype": on.dtype,
        "route": on.route,
        "perplexity": math.exp(fmean(on.losses)) if on.losses else None,
        "gain": gain(off.losses, on.losses) if off else None,
        "gain_afterwards": gain(off.losses_afterwards, on.losses_afterwards) if off else None,
        "seconds": median(_seconds(runs)),
        "seconds_by_round": _seconds(runs),
        "time_over_stock": over_stock["median"],
        "passes": over_stock if stock[0].dtype == "float32" else None,
        "speed_over_lora": None,
        "gain_over_lora": None,
        "seconds_in_all": on.seconds_in_all,
        "parameters": on.parameters,
        "peak_ram_gb": max((run.peak_ram_gb or 0) for run in runs) or None,
    }


def _seconds(runs: list[Run]) -> list[float]:
    return [run.seconds for run in runs]
