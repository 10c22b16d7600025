"""The drift guard: general text, with what the bare backbone does on it as the target."""

import random
from collections import defaultdict
from dataclasses import dataclass
from importlib.resources import files
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from locas.backbone.attention import TRUNK
from locas.backbone.branches import Branches, common_start
from locas.backbone.frozen import Backbone
from locas.learn.initialisers import top_layers
from locas.recall.batches import continue_all
from locas.recall.prompts import prompt_for
from locas.study.cues import framed

DEPTH = 1 / 3  # the share of the layers that study trains. Lower ones add drift, and little recall
CHAT_TOKENS, PROSE_TOKENS = 28, 48  # that the backbone writes after a prompt or an opening
TEMPERATURE = 0.9
_BATCH = 32


@dataclass(frozen=True)
class Anchor:
    ids: list[int]
    states: Tensor  # the bare backbone's final ones, from the last token of its start on

    @property
    def start(self) -> list[int]:
        """The prompt or opening that the rest was written after."""
        return self.ids[: len(self.ids) - len(self.states) + 1]

    def cut(self, tokens: int) -> "Anchor":
        return Anchor(self.ids[: len(self.start) + tokens], self.states[: tokens + 1])


@dataclass(frozen=True)
class Guard:
    """Chats and prose that the bare backbone has written itself."""

    chats: list[Anchor]
    prose: list[Anchor]
    layers: tuple[int, ...]
    inputs: Tensor  # those layers' FFNs' on all of it: (layers, tokens, hidden)
    sizes: Tensor  # the usual length of the residual stream after each: (layers,)


_guards: WeakKeyDictionary[Backbone, Guard] = WeakKeyDictionary()


def guard_for(backbone: Backbone) -> Guard:
    """It depends on nothing else, so a backbone writes it once."""
    guard = _guards.get(backbone)
    if guard is None or (guard.inputs.device, guard.inputs.dtype) != (
        backbone.device,
        backbone.dtype,
    ):
        with torch.inference_mode(False), torch.no_grad(), backbone.adding(None):
            guard = _guards[backbone] = _new_guard(backbone)
    return guard


def _new_guard(backbone: Backbone) -> Guard:
    tokens, draw, layers = backbone.tokens, random.Random(0), top_layers(backbone, DEPTH)
    generator = torch.Generator().manual_seed(0)
    seen: dict[int, list[Tensor]] = defaultdict(list)

    def note(layer: int, a: Tensor) -> None:
        if layer in layers:
            seen[layer].append(a.to(backbone.dtype))

    def written(starts: list[list[int]], count: int) -> list[Anchor]:
        starts = [start for start in starts if len(start) < backbone.positions] or [starts[0][:8]]
        rests = continue_all(backbone, starts, count, TEMPERATURE, generator)
        texts = [(a + b)[: backbone.positions] for a, b in zip(starts, rests, strict=True)]
        common, anchors = common_start(starts), []
        for first in range(0, len(texts), _BATCH):
            batch = texts[first : first + _BATCH]
            pieces = {TRUNK: starts[0][:common], **{n: ids[common:] for n, ids in enumerate(batch)}}
            with backbone.adding(note):
                states = Branches(backbone, backbone.window(None)).run(pieces)
            _, *own = states.split([len(piece) for piece in pieces.values()])
            for ids, start, found in zip(batch, starts[first:], own, strict=False):
                anchors.append(Anchor(ids, found[len(start) - 1 - common :]))
        return anchors

    prompts, openings = files(__package__).joinpath("general.txt").read_text("utf-8").split("\n\n")
    asked = [[{"role": "user", "content": framed(line, draw)}] for line in prompts.splitlines()]
    chats = written([prompt_for(tokens, each) for each in asked], CHAT_TOKENS)
    prose = written(
        [tokens.opening + tokens.encode(s) for s in openings.splitlines()], PROSE_TOKENS
    )
    longest = torch.tensor(max((each.ids for each in prose), key=len), device=backbone.device)
    probed = backbone.probe(longest, backbone.window(None))
    sizes = torch.stack([probed[layer][1].float().norm(dim=1).median() for layer in layers])
    return Guard(chats, prose, layers, torch.stack([torch.cat(seen[n]) for n in layers]), sizes)
