"""Learning while generating: is a name from the prompt likelier four windows later?

Each seed's prompt gives an invented name once, and the model writes on with `learn=True`. The name
is then scored after the text's last window and a cue, with the memory and with learning off. Both
see the same text, so only the memory differs. Another invented name is the control.

The seeds share their passes, for speed. A test checks that this gives what `complete` does.
"""

import argparse
import json
import statistics
import sys
from itertools import cycle, islice, product

import torch

import locas
from locas.backbone.backbone import Backbone, Stream
from locas.backbone.loading import load_pretrained
from locas.generate.generation import DecodeState, Sampling, step
from locas.learn.batched import run_batched
from locas.learn.initialisers import new_memory
from locas.learn.learner import new_read_loop
from locas.memory.slots import Memory

FIRST = ["Ysolde", "Maribel", "Thessaly", "Orlanda", "Bryony"]
LAST = ["Tarrow", "Quenneville", "Ashgrove", "Pellham"]
CONTROL = "Corisande Vantry"
PROMPT = "A young woman named {} {} came to our village. We called her Miss"
CUE = "\n\nThe young woman's name was"


def write_all(
    backbone: Backbone, prompts: list[list[int]], tokens: int, window: int, temperature: float
) -> list[tuple[list[int], Memory]]:
    """Each prompt's ids and memory after `complete(prompt, learn=True, seed=its index)`, with all
    the texts in one batch, and no stop token."""
    memories = [new_memory(backbone, locas.Recipe()) for _ in prompts]
    loops = [new_read_loop(backbone, memory, window) for memory in memories]
    texts = [list(prompt) for prompt in prompts]
    generators = [torch.Generator().manual_seed(seed) for seed in range(len(prompts))]
    ends = [len(prompt) + tokens for prompt in prompts]
    while running := [n for n, loop in enumerate(loops) if loop.position < ends[n]]:
        stops = {n: min(max(loops[n].position, 1) + loops[n].chunk, ends[n]) for n in running}
        sequences, contexts = {}, {}
        for n, stop in stops.items():
            if stop > len(texts[n]):
                pending = texts[n][max(loops[n].position - 1, 0) :]
                sampling = Sampling(stop - len(texts[n]), temperature)
                sequences[n] = DecodeState(pending, sampling, (), generators[n])
                contexts[sequences[n]] = loops[n].cache.fork(), memories[n]
        while active := {s: each for s, each in contexts.items() if not s.finish_reason}:
            step(backbone, active, sys.maxsize)
        for n, sequence in sequences.items():
            texts[n] += sequence.output
        reads = [loops[n].steps(iter(texts[n][loops[n].position :]), stops[n], None) for n in stops]
        list(run_batched(reads, len(reads)))
        print(f"{loops[0].position} of {ends[0]} tokens", file=sys.stderr)
    return list(zip(texts, memories, strict=True))


@torch.no_grad()
def measure(backbone: Backbone, ids: list[int], memory: Memory, name: str, window: int) -> dict:
    """The log-probabilities of the name and the control, in the window that ends with each."""
    row, streams, targets = {}, [], {}
    for label, scored in (("name", name), ("control", CONTROL)):
        cue, own = backbone.tokens.encode(CUE), backbone.tokens.encode(f" {scored}")
        seen = torch.tensor((ids + cue + own)[-window:], device=backbone.device)
        for arm, adapter in (("on", memory), ("off", None)):
            streams.append(Stream(seen[:-1], backbone.new_cache(window), adapter))
            targets[f"{label}_{arm}"] = seen[-len(own) :]
    states = backbone.run_batch(streams).chunk(len(streams))
    for (key, own), hidden in zip(targets.items(), states, strict=True):
        row[key] = -float(backbone.head.losses(hidden[-len(own) :], own).sum())
    return row


def summary(label: str, rows: list[dict], scored: str = "name") -> str:
    gains = [row[f"{scored}_on"] - row[f"{scored}_off"] for row in rows]
    if len(gains) < 2:
        return f"{label}: {len(gains)} seeds"
    error = statistics.stdev(gains) / len(gains) ** 0.5
    off, on = (statistics.mean(row[f"{scored}_{arm}"] for row in rows) for arm in ("off", "on"))
    return (
        f"{label}: log p {off:.2f} off, {on:.2f} on; gain {on - off:+.2f} ± {error:.2f} nats; "
        f"likelier in {sum(gain > 0 for gain in gains)} of {len(gains)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--window", type=int, default=32)
    parser.add_argument("--temperature", type=float, default=0.8)
    options = parser.parse_args()
    backbone, window, rows = (
        Backbone(*load_pretrained(options.model, None, None)),
        options.window,
        [],
    )
    names = list(islice(cycle(product(FIRST, LAST)), options.seeds))
    prompts = [list(backbone.tokens.stream([PROMPT.format(*name)])) for name in names]
    written = write_all(backbone, prompts, 4 * window, window, options.temperature)
    for name, (ids, memory) in zip(names, written, strict=True):
        text, recent = (backbone.tokens.decode(ids[-count:]) for count in (4 * window, window))
        uses, in_window = sum(map(text.count, name)), any(part in recent for part in name)
        scores = measure(backbone, ids, memory, " ".join(name), window)
        rows.append({"name": name, "uses": uses, "in_window": in_window, **scores, "text": text})
        print(json.dumps(rows[-1]), flush=True)
    print(summary("Every seed", rows))
    print(summary("The text uses the name", [row for row in rows if row["uses"]]))
    print(summary("The last window lacks it", [row for row in rows if not row["in_window"]]))
    print(summary("The control", rows, "control"))


if __name__ == "__main__":
    main()
