"""Collects the bare backbone's states on prompts, with vectors added at their probes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from locas.backbone.backbone import Backbone
from locas.backbone.blocks import PREFIX
from locas.backbone.buckets import pad_pieces
from locas.backbone.early_exit import ffn_inputs
from locas.backbone.shared_prefix import SharedPrefixBatch, common_prefix_length
from locas.generate.prompts import prompt_for, reply_for
from locas.generate.turns import find_probe
from locas.text.records import Messages

Additions = Mapping[int, Tensor]
"""By layer, what to add to the FFN's output at each probe: (hidden,) or (sequences, hidden)."""


@dataclass(frozen=True)
class Prompted:
    """Token ids, and the index of the probe among them."""

    ids: list[int]
    probe: int

    def until_probe(self) -> "Prompted":
        return Prompted(self.ids[: self.probe + 1], self.probe)

    def then(self, reply: Sequence[int]) -> "Prompted":
        return Prompted([*self.ids, *reply], self.probe)


@dataclass(frozen=True)
class Runner:
    backbone: Backbone
    cpu_batch_tokens: int

    def prompt(self, question: str, before: Messages = ()) -> Prompted:  # type: ignore[assignment]
        probe = find_probe(self.backbone.tokens)
        assert probe is not None
        ids = prompt_for(self.backbone.tokens, [*before, *user_turn(question)])
        return Prompted(ids, len(ids) - probe.offset)

    def reply(self, text: str) -> list[int]:
        return reply_for(self.backbone.tokens, text, self.backbone.stop_tokens)

    def capture(
        self, run: Callable[[], object], rows: Tensor, added: Additions, depth: int
    ) -> list[Tensor]:
        """The FFN inputs of the first `depth` layers during `run`, with additions at `rows`."""

        def adapter(layer: int, a: Tensor) -> Tensor | None:
            if layer not in added:
                return None
            return a.new_zeros(a.shape, dtype=torch.float32).index_put((rows,), added[layer])

        return ffn_inputs(self.backbone, run, adapter, depth)

    def states(
        self, sequences: Sequence[Prompted], added: Additions, layers: Sequence[int]
    ) -> Iterator[Tensor]:
        """For each sequence, its FFN inputs from the probe on: (layers, tokens, hidden)."""
        for whole, probe in self.whole_states(sequences, added, layers):
            yield whole[:, probe:].clone()

    def embed(self, prompts: Sequence[Prompted], primer: Tensor) -> Tensor:
        """Each prompt's state at the probe, in the layer after the primer: (prompts, hidden)."""
        cut = [prompt.until_probe() for prompt in prompts]
        return torch.cat([s[0] for s in self.states(cut, dict(enumerate(primer)), [len(primer)])])

    def whole_states(
        self, sequences: Sequence[Prompted], added: Additions, layers: Sequence[int]
    ) -> Iterator[tuple[Tensor, int]]:
        """For each sequence, its FFN inputs after the shared prefix, and the probe's index."""
        shared = common_prefix_length([each.ids[: each.probe + 1] for each in sequences])
        for start, stop in self._batches([len(each.ids) - shared for each in sequences]):
            batch = sequences[start:stop]
            pieces = {PREFIX: batch[0].ids[:shared]}
            pieces |= {n: each.ids[shared:] for n, each in enumerate(batch)}
            lengths = [len(piece) for piece in pieces.values()]
            probes = [each.probe - shared for each in batch]
            rows = torch.tensor(lengths[:-1]).cumsum(0) + torch.tensor(probes)
            own = {layer: v if v.ndim == 1 else v[start:stop] for layer, v in added.items()}
            run = partial(self.new_batch().run, pad_pieces(pieces, self.backbone.device))
            inputs = self.capture(run, rows.to(self.backbone.device), own, max(layers) + 1)
            stacked = torch.stack([inputs[layer] for layer in layers]).float()
            yield from zip(stacked[:, : sum(lengths)].split(lengths, 1)[1:], probes, strict=True)

    def text_states(self, texts: Sequence[list[int]], depth: int) -> Tensor:
        """The FFN inputs of the first `depth` layers on raw texts: (depth, tokens, hidden)."""
        parts = []
        for start, stop in self._batches([len(text) for text in texts]):
            pieces = pad_pieces(dict(enumerate(texts[start:stop])), self.backbone.device)
            inputs = self.capture(partial(self.new_batch().run, pieces), torch.empty(0), {}, depth)
            parts.append(torch.stack(inputs).float()[:, : sum(map(len, texts[start:stop]))])
        return torch.cat(parts, dim=1)

    def new_batch(self) -> SharedPrefixBatch:
        return SharedPrefixBatch(self.backbone, self.backbone.new_cache())

    def _batches(self, lengths: Sequence[int]) -> Iterator[tuple[int, int]]:
        limit = self.cpu_batch_tokens * (1 if self.backbone.device.type == "cpu" else 8)
        start = used = 0
        for index, length in enumerate(lengths):
            if used and used + length > limit:
                yield start, index
                start, used = index, 0
            used += length
        yield start, len(lengths)


def user_turn(content: str) -> Messages:
    return [{"role": "user", "content": content}]
