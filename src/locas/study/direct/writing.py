"""Computes statements' slots in closed form, from forward passes of the bare backbone."""

import hashlib
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, islice

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from locas.backbone.buckets import bucket, power_of_two
from locas.backbone.sublayers import unembedding
from locas.memory.direct import FLOAT16_NORM, Circuit, Statements, Tensors, quantise
from locas.study.config import DirectConfig
from locas.study.direct.entries import Entry
from locas.study.direct.linear import damped, second_moment
from locas.study.direct.states import Prompted, Runner
from locas.synthetic.templates import cue, drop_words

_BLENDS = 3  # shares of a rival code, from none to the most, that the prompts take in turn
_PUSH_BATCH = 256  # tokens
_PUSH_ROUNDS = 2  # lowering some rivals raises others


@dataclass(frozen=True, eq=False)
class Statistics(Tensors):
    """What writing needs to know of the backbone's states, besides the circuit."""

    question_covariance: Tensor  # of the probe's states: (hidden, hidden)
    unrelated: Tensor  # centred states of questions that are not in that covariance: (n, hidden)
    readout_whitener: Tensor  # for the variation of a reply's states with its prompt
    push_whitener: Tensor  # for the rows of the unembedding: (hidden, hidden)


@dataclass(frozen=True)
class Writer:
    runner: Runner
    circuit: Circuit
    statistics: Statistics
    config: DirectConfig
    seed: int = 0

    @torch.no_grad()
    def write(self, entries: Sequence[Entry]) -> Statements:
        """The slots of a batch. An entry's slots depend on no source but its own."""
        device = self.runner.backbone.device
        cues = [self.cues(entry, self.config.cues) for entry in entries]
        replies = [self.runner.reply(entry.reply) for entry in entries]
        codes = torch.stack([code_of(e.id, len(self.circuit.code_writer)) for e in entries]).to(
            device
        )
        states = self.states(entries, replies, codes)
        slots = [self.token_slots(*each) for each in zip(states, replies, strict=True)]
        tokens, readouts = map(torch.cat, zip(*slots, strict=True))
        vocabulary = tokens.unique()
        return Statements(
            torch.tensor([entry.id for entry in entries], device=device),
            torch.ones(len(entries), dtype=torch.bool, device=device),
            self.addresses(entries, cues).half(),
            codes,
            torch.tensor([len(own[0]) for own in slots], device=device),
            tokens,
            *quantise(readouts),
            vocabulary,
            *quantise(self.pushes(vocabulary)),
        )

    def cues(self, entry: Entry, count: int) -> list[str]:
        draw = random.Random(entry.id + self.seed)
        return [cue(entry.text, draw) for _ in range(count)]

    def states(
        self, entries: Sequence[Entry], replies: Sequence[list[int]], codes: Tensor
    ) -> list[Tensor]:
        """Each reply's states after several prompts and pointers: (prompts, tokens, hidden)."""
        config, sizes = self.config, Counter(entry.source for entry in entries)
        counts = [
            max(
                config.prompts,
                min(config.max_prompts, config.source_prompts // sizes[entry.source]),
            )
            for entry in entries
        ]
        prompts, pointers = [], []
        for entry, code, count in zip(entries, codes, counts, strict=True):
            # A real question lacks its answer, so the reply can't copy those words from it.
            draw = random.Random(entry.id)
            cues = [drop_words(each, config.word_dropout, draw) for each in self.cues(entry, count)]
            for n, question in enumerate([*entry.questions[:2], *cues][:count]):
                share = config.rival_share * (n % _BLENDS / (_BLENDS - 1)) ** 0.5
                rival = code_of(entry.id + n, len(code)).to(code)
                pointers.append(self.circuit.pointers_for((1 - share) * code + share * rival))
                prompts.append(self.runner.prompt(question))
        repeated = [
            reply for reply, count in zip(replies, counts, strict=True) for _ in range(count)
        ]
        found = iter(
            reply_states(self.runner, self.circuit, prompts, repeated, torch.stack(pointers))
        )
        return [torch.stack(list(islice(found, count))) for count in counts]

    def addresses(self, entries: Sequence[Entry], cues: Sequence[Sequence[str]]) -> Tensor:
        """Keys, (entries, hidden), on which unrelated questions have a standard deviation of 1."""
        circuit, runner = self.circuit, self.runner

        def embed(texts: Sequence[Sequence[str]]) -> tuple[Tensor, ...]:
            prompts = [runner.prompt(text) for own in texts for text in own]
            states = runner.embed(prompts, circuit.primer) if prompts else circuit.primer[:0]
            return tuple(torch.split(states - circuit.question_mean, [len(own) for own in texts]))

        texts = torch.cat(embed([[entry.text] for entry in entries]))
        is_statement = texts.new_tensor([not entry.given for entry in entries])[:, None]
        texts += is_statement * (circuit.question_mean - circuit.statement_mean)
        cued, asked = embed(cues), embed([entry.questions for entry in entries])
        keys, start = [], 0
        for _, run in groupby(entries, lambda entry: entry.source):
            own = slice(start, start := start + len(list(run)))
            keys.append(self.source_keys(entries[own], texts[own], cued[own], asked[own]))
        joined = torch.cat(keys)
        return joined / (self.statistics.unrelated @ joined.T).square().mean(0).sqrt()[:, None]

    def source_keys(
        self,
        entries: Sequence[Entry],
        texts: Tensor,
        cues: Sequence[Tensor],
        questions: Sequence[Tensor],
    ) -> Tensor:
        """Whitened means of each entry's embeddings. The source's own covariance is part of the
        whitening, so that words which are common in the source count for less."""
        config = self.config
        share = config.source_covariance * min(1, len(entries) / 100)
        covariance = self.statistics.question_covariance + share * second_moment(torch.cat([*cues]))
        lower = torch.linalg.cholesky(damped(covariance, config.key_damping))

        def white(rows: Tensor) -> Tensor:
            return normalize(torch.linalg.solve_triangular(lower.T, rows, upper=True, left=False))

        keys = white(texts) + config.cue_weight * white(torch.stack([x.sum(0) for x in cues]))
        keys += config.question_weight * white(torch.stack([x.sum(0) for x in questions]))
        keys = normalize(keys)
        pairs = zip(entries[1:], entries, strict=False)
        follows = keys.new_tensor(
            [0, *(entry.excerpt == before.excerpt for entry, before in pairs)]
        )
        context = config.previous_weight * follows[:, None] * keys.roll(1, 0)
        context += config.source_weight * normalize(keys.mean(0), dim=0)
        solved: Tensor = torch.linalg.solve_triangular(
            lower, keys + context, upper=False, left=False
        )
        return solved

    def token_slots(self, states: Tensor, reply: list[int]) -> tuple[Tensor, Tensor]:
        """A reply's distinct tokens, and their slots' keys, from (prompts, tokens, hidden).

        The keys U are the ridge regression of one-hot next tokens Y on the whitened states X W:
        U = W (X W)^T (X W W^T X^T + ridge * n * I)^-1 Y.
        """
        tokens, index = torch.tensor(reply).unique(return_inverse=True)
        index, device = index.repeat(len(states)), states.device
        n, rows = len(index), power_of_two(len(index), device)
        x = states.new_zeros(rows, states.shape[2])  # rows of zeros add nothing to the regression
        x[:n] = states.flatten(0, 1)
        columns = torch.arange(power_of_two(len(tokens), device))
        targets = (pad(index, (0, rows - n), value=-1)[:, None] == columns).to(x)
        white, identity = x @ self.statistics.readout_whitener, torch.eye(rows, device=device)
        dual = torch.linalg.solve(white @ white.T + self.config.ridge * n * identity, targets)
        keys = dual.T @ white @ self.statistics.readout_whitener.T
        keys = keys / ((x @ keys.T * targets).sum(0) / targets.sum(0))[:, None]
        return tokens.to(device), keys[: len(tokens)]

    def pushes(self, tokens: Tensor) -> Tensor:
        """Directions of the residual stream that raise these tokens' logits and few others.

        Each starts as the token's whitened row of the unembedding. Ridge regression then lowers the
        logits of its nearest rivals, such as " this" for "This".
        """
        rows, white = unembedding(self.runner.backbone), self.statistics.push_whitener
        rows -= rows.mean(0)
        config, pushes = self.config, []
        for own in tokens.split(_PUSH_BATCH):
            chunk = pad(own, (0, bucket(len(own), own.device) - len(own)))
            start, chosen = rows[chunk] @ white, chunk[:, None]
            push, ridge = start @ white.T, config.push_ridge * start.square().sum(1)[:, None, None]
            for _ in range(_PUSH_ROUNDS):
                logits = (push @ rows.T).scatter_(1, chosen, -torch.inf)
                chosen = torch.cat([chosen, logits.topk(config.push_rivals).indices], dim=1)
                rivals = rows[chosen[:, 1:]] @ white
                gram = rivals @ rivals.mT + ridge * torch.eye(rivals.shape[1], device=rows.device)
                overlap = rivals.mT @ torch.linalg.solve(gram, rivals @ start[:, :, None])
                push = (start - overlap[:, :, 0]) @ white.T
            pushes.append((push / (push * rows[chunk]).sum(1, keepdim=True))[: len(own)])
        typical = rows[:: len(rows) // _PUSH_BATCH + 1] @ white
        lengths = (typical @ white.T).norm(dim=1) / typical.square().sum(1)
        return torch.cat(pushes) / float(lengths.median())


def reply_states(
    runner: Runner,
    circuit: Circuit,
    prompts: Sequence[Prompted],
    replies: Sequence[list[int]],
    pointers: Tensor,
) -> list[Tensor]:
    """The last FFN's inputs that predict each reply, as if its address slot had fired."""
    if runner.backbone.dtype == torch.float16:
        pointers = normalize(pointers) * FLOAT16_NORM
    sequences = [prompt.then(reply[:-1]) for prompt, reply in zip(prompts, replies, strict=True)]
    added = {**dict(enumerate(circuit.primer)), circuit.address_layer: pointers}
    states = runner.states(sequences, added, [int(circuit.last_layer)])
    return [x[0, -len(reply) :] for x, reply in zip(states, replies, strict=True)]


def code_of(statement: int, size: int) -> Tensor:
    """A statement's random signs. They depend on its id alone, so memories merge with no clash."""
    digest = hashlib.shake_128(statement.to_bytes(8)).digest(size)
    return (torch.tensor(list(digest)) % 2 * 2 - 1).to(torch.int8)
