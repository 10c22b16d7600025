"""Runs `locas bench --generation`: Locas with a memory, beside llama.cpp with none.

Each engine has a process of its own. They take turns, on the same token ids, so one is always idle.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch

from locas.backbone.backbone import Backbone
from locas.backbone.devices import QUANTISED
from locas.errors import LocasError
from locas.evals import machine
from locas.evals.baselines import llama_cpp
from locas.evals.baselines.llama_cpp import Timing
from locas.evals.context import token_ids
from locas.evals.metrics import median_range, ratio_range
from locas.evals.processes import new_process
from locas.evals.spec import EvalOptions
from locas.evals.timed_engine import TimedEngine, Turn
from locas.learn.initialisers import new_memory
from locas.learn.learner import new_read_loop
from locas.loaders.files import TextFile
from locas.memory.slots import Memory
from locas.model.arguments import check_fits
from locas.model.disk_storage import DiskStorage
from locas.model.load import mismatch_advice
from locas.recipe import PRESETS

CLIENTS = 8
SLOT_TOKENS = 512  # the context of each of llama.cpp's slots, which holds any one workload
READ_TOKENS = 512  # that the default memory has read
CHAT_TURNS, MESSAGE_TOKENS, REPLY_TOKENS = 10, 32, 32
_WARM_UP_TOKENS = 4  # in each reply
_TEXT_TOKENS = 16_384  # from which prompts are cut, starting again if they run out

Generate = Callable[[Sequence[list[int]], int], Timing]


class Workload(NamedTuple):
    clients: int
    prompt_tokens: int
    reply_tokens: int

    def tokens_per_second(self, timing: Timing) -> float:
        """The rate of prompt tokens if a reply is one token, or else of the tokens after it."""
        if self.reply_tokens == 1:
            return self.clients * self.prompt_tokens / timing.prefill
        return self.clients * (self.reply_tokens - 1) / timing.decode


WORKLOADS = {
    "prompt": Workload(1, 500, 1),
    "one_client": Workload(1, 32, 64),
    "eight_clients": Workload(CLIENTS, 32, 64),
}


@dataclass(frozen=True)
class Round:
    """The inputs of one repeat, which are all different stretches of the text."""

    prompts: dict[str, list[list[int]]]  # by workload
    messages: list[str]


def measure(
    text: TextFile,
    options: EvalOptions,
    memory_name: str | None,
    model_given: bool,
    repeats: int,
    threads: int | None,
    log: Callable[[str], None],
) -> dict[str, Any]:
    """Time the workloads and a chat `repeats` times. Without llama.cpp, only Locas is timed."""
    torch.set_num_threads(threads := threads or torch.get_num_threads())
    stored = None if memory_name is None else DiskStorage(memory_name).current()
    if stored is not None and not model_given:
        options = replace(options, model=stored.model)
    # This backbone only prepares the inputs, and llama.cpp's file is made from its float weights.
    dtype = None if options.dtype in QUANTISED else options.dtype
    backbone = replace(options, dtype=dtype).load_backbone()
    ids = token_ids(backbone, text, _TEXT_TOKENS)
    if len(ids) < READ_TOKENS:
        raise LocasError(
            f"{text.name} is too short: it has {len(ids)} tokens, and --generation needs "
            f"{READ_TOKENS}."
        )
    if stored is None:
        log(f"Reading {READ_TOKENS} tokens into a memory")
        memory = _having_read(backbone, ids[:READ_TOKENS])
    else:
        check_fits(memory := stored, backbone, str(memory_name), mismatch_advice(model_given))
    warm_up, *rounds = islice(_rounds(backbone, ids), repeats + 1)
    model, device = backbone.name, backbone.device

    with ExitStack() as stack:
        server, baseline = None, dict[str, str | None](build=None, problem=None)
        try:
            log("Starting llama.cpp")
            file, on_cpu = llama_cpp.quantised_backbone(backbone), device.type == "cpu"
            baseline["build"] = llama_cpp.build()
            banned = llama_cpp.partial_characters(backbone)
            server = stack.enter_context(
                llama_cpp.serving(file, CLIENTS, SLOT_TOKENS, threads, on_cpu, banned)
            )
        except LocasError as error:
            baseline["problem"] = str(error)
        backbone.detach()
        del backbone

        log("Starting Locas")
        call = stack.enter_context(new_process())
        call(_start, model, options.device, options.dtype, memory.to_bytes(), threads)
        engines: dict[str, Generate] = {"locas": partial(call, _use, TimedEngine.generate)}
        if server is not None:
            engines["llama.cpp"] = server.generate
        speeds, chats = _take_turns(
            engines, partial(call, _use, TimedEngine.chat), warm_up, rounds, log
        )
        precision, ram = call(_use, TimedEngine.precision), call(_use, TimedEngine.peak_ram_gb)
        rows = [_row("locas", precision, speeds, ram)]
        if server is not None:
            rows.append(_row("llama.cpp", llama_cpp.QUANTISATION, speeds, server.peak_ram_gb()))
        call(_use, TimedEngine.close)

    return {
        "file": text.name,
        "model": model,
        "dtype": precision,
        "hardware": machine.hardware(device, threads),
        "versions": machine.versions(),
        "repeats": repeats,
        "memory": {
            "name": memory_name,
            "tokens": memory.tokens,
            "studied": bool(memory.studied or memory.direct),
        },
        "workloads": {name: workload._asdict() for name, workload in WORKLOADS.items()},
        "llama_cpp": baseline,
        "rows": rows,
        "ratios": _ratios(speeds, rows) if server is not None else None,
        "chat": _chat_summary(chats),
    }


def _having_read(backbone: Backbone, ids: list[int]) -> Memory:
    memory = new_memory(backbone, PRESETS["default"])
    with backbone.use_adapter(memory):
        new_read_loop(backbone, memory, None).run(iter(ids), None, None)
    return memory


def _rounds(backbone: Backbone, ids: list[int]) -> Iterator[Round]:
    stream = cycle(ids)

    def take(count: int, tokens: int) -> list[list[int]]:
        return [list(islice(stream, tokens)) for _ in range(count)]

    while True:
        prompts = {name: take(w.clients, w.prompt_tokens) for name, w in WORKLOADS.items()}
        yield Round(prompts, list(map(backbone.tokens.decode, take(CHAT_TURNS, MESSAGE_TOKENS))))


Speeds = dict[str, dict[str, list[float]]]  # tokens a second, by engine, workload and round


def _take_turns(
    engines: dict[str, Generate],
    chat: Callable[[list[str], int], list[Turn]],
    warm_up: Round,
    rounds: list[Round],
    log: Callable[[str], None],
) -> tuple[Speeds, list[list[Turn]]]:
    log("Warming up")
    for generate in engines.values():
        for name, workload in WORKLOADS.items():
            generate(warm_up.prompts[name], min(workload.reply_tokens, _WARM_UP_TOKENS))
    chat(warm_up.messages[:2], _WARM_UP_TOKENS)

    speeds: Speeds = {engine: {name: [] for name in WORKLOADS} for engine in engines}
    chats = []
    for number, inputs in enumerate(rounds, 1):
        log(f"Round {number} of {len(rounds)}")
        for name, workload in WORKLOADS.items():
            for engine in engines if number % 2 else reversed(engines):
                timing = engines[engine](inputs.prompts[name], workload.reply_tokens)
                speeds[engine][name].append(workload.tokens_per_second(timing))
        chats.append(chat(inputs.messages, REPLY_TOKENS))
    return speeds, chats


def _row(engine: str, dtype: str, speeds: Speeds, ram: float | None) -> dict[str, Any]:
    rates = {name: median_range(each) for name, each in speeds[engine].items()}
    return {"method": engine, "dtype": dtype, **rates, "peak_ram_gb": ram}


def _ratios(speeds: Speeds, rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Locas's figures over llama.cpp's. Speeds are divided within each round."""
    ours, theirs = (row["peak_ram_gb"] for row in rows)
    rates = {n: ratio_range(speeds["locas"][n], speeds["llama.cpp"][n]) for n in WORKLOADS}
    return {**rates, "peak_ram_gb": ours / theirs if ours and theirs else None}


def _chat_summary(chats: list[list[Turn]]) -> dict[str, Any]:
    first, last = ([chat[turn].first_token_seconds for chat in chats] for turn in (0, -1))
    return {
        "message_tokens": MESSAGE_TOKENS,
        "reply_tokens": REPLY_TOKENS,
        "turns": [
            {
                "turn": number,
                "prompt_tokens": median_range([turn.prompt_tokens for turn in turns]),
                "first_token_seconds": median_range([turn.first_token_seconds for turn in turns]),
            }
            for number, turns in enumerate(zip(*chats, strict=True), 1)
        ],
        "last_over_first": ratio_range(last, first),
    }


# The rest runs in Locas's process, which keeps its engine here between calls.
_engine: TimedEngine


def _start(model: str, device: str | None, dtype: str | None, memory: bytes, threads: int) -> None:
    global _engine
    torch.set_num_threads(threads)
    _engine = TimedEngine(model, device, dtype, Memory.from_bytes(memory, "The memory"), CLIENTS)


def _use(method: Callable[..., Any], *arguments: Any) -> Any:
    return method(_engine, *arguments)
