"""Builds each step's batch: augmented drills, replayed drills and reference samples."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, cycle, islice

import torch
from torch import Tensor

from locas.backbone.backbone import Backbone
from locas.backbone.blocks import PREFIX
from locas.backbone.buckets import pad_pieces, repeat_last
from locas.backbone.shared_prefix import SharedPrefixBatch, common_prefix_length
from locas.study.base import Example, tokenise_drill
from locas.study.config import DEFAULTS, GradientConfig
from locas.study.gradient.regulariser import ReferenceSample, ReferenceSet
from locas.synthetic import templates
from locas.text.records import Drill


@dataclass(frozen=True)
class PackedBatch:
    """One forward pass, in which the examples and chats share the chat template's prefix."""

    examples: Sequence[Example]
    chats: Sequence[ReferenceSample]
    prose: Sequence[ReferenceSample]
    kl_weight: float

    def pieces(self) -> dict[int, list[int]]:
        """Token ids of the shared prefix and of each sequence, keyed for `SharedPrefixBatch`."""
        texts = [each.prompt + each.reply[:-1] for each in self.examples]
        texts += [chat.ids for chat in self.chats]
        common = common_prefix_length(
            [e.prompt for e in self.examples] + [chat.prompt for chat in self.chats]
        )
        pieces = {PREFIX: texts[0][:common], **{n: ids[common:] for n, ids in enumerate(texts)}}
        return pieces | {PREFIX - 1 - n: sample.ids for n, sample in enumerate(self.prose)}

    @property
    def tokens(self) -> int:
        """The number of tokens in the pass, not counting any padding."""
        return sum(map(len, self.pieces().values()))

    def run(self, backbone: Backbone) -> tuple[Tensor, Tensor, Tensor]:
        """Return the final hidden states, the loss's gradient at them, and each reply token's loss.

        The first two are (tokens, hidden), and may end in padding, whose gradient is zero. The loss
        is the replies' summed cross-entropy, plus `kl_weight` times the reference tokens' summed KL
        from the bare backbone.
        """
        pieces, device, head = self.pieces(), backbone.device, backbone.head
        hidden = SharedPrefixBatch(backbone, backbone.new_cache()).run(pad_pieces(pieces, device))
        _, *ends = accumulate(map(len, pieces.values()))

        def padded(values: list[int]) -> Tensor:
            """A repeated row is given the same gradient again, which changes nothing."""
            return torch.tensor(repeat_last(values, device), device=device)

        def last_rows(counts: list[int], ends: list[int]) -> Tensor:
            spans = (range(end - count, end) for count, end in zip(counts, ends, strict=False))
            return padded([row for span in spans for row in span])

        replies = last_rows([len(each.reply) for each in self.examples], ends)
        targets = [token for each in self.examples for token in each.reply]
        gradient, states = torch.zeros_like(hidden), hidden.detach()
        losses, gradient[replies] = head.losses_and_gradient(states[replies], padded(targets))
        if bare := [sample.states for sample in (*self.chats, *self.prose)]:
            rows = last_rows([len(each) for each in bare], ends[len(self.examples) :])
            repeated = bare[-1][-1:].expand(len(rows) - sum(map(len, bare)), -1)
            divergence = head.divergence_gradient(states[rows], torch.cat([*bare, repeated]))
            gradient[rows] = self.kl_weight * divergence
        return hidden, gradient, losses[: len(targets)]


class BatchSampler:
    """Samples batches from `drills`: the `due` ones have epochs left, and the rest are replayed."""

    def __init__(
        self,
        backbone: Backbone,
        drills: Sequence[Drill],
        seed: int,
        config: GradientConfig = DEFAULTS.gradient,
    ) -> None:
        self._backbone, self._rng, self._config = backbone, random.Random(seed), config
        self._drills_per_reply = Counter(drill.reply for drill in drills)
        self._replies = sorted({drill.reply for drill in drills if drill.answer_span})
        self.due = [drill for drill in drills if drill.epochs < self.target_epochs(drill)]
        self._learned = [drill for drill in drills if drill.epochs >= self.target_epochs(drill)]

    def target_epochs(self, drill: Drill) -> int:
        """A user's example, or a drill whose reply few others share, gets twice the epochs."""
        rare = self._drills_per_reply[drill.reply] <= self._config.rare_reply_drills
        return self._config.epochs * (2 if rare or not drill.answer_span else 1)

    def batches(
        self, reference: ReferenceSet, extra_samples: int = 1
    ) -> Iterator[tuple[list[Drill], PackedBatch]]:
        """Yield each step's due drills and its batch. A drill's epochs are evenly spaced.

        If the reference set includes facts, each batch has `extra_samples` more reference samples.
        """
        rng, config = self._rng, self._config
        schedule = [
            ((epoch + rng.random()) / self.target_epochs(drill), drill)
            for drill in self.due
            for epoch in range(drill.epochs, self.target_epochs(drill))
        ]
        waiting = [drill for _, drill in sorted(schedule, key=lambda item: -item[0])]
        total, round_robin = sum(map(self.target_epochs, self.due)), self._round_robin()
        size = max(2, min(config.batch_size, total // config.min_steps))
        while waiting:
            drills: list[Drill] = []
            examples: list[Example] = []
            while waiting and len(drills) < size and sum(map(len, examples)) < config.batch_tokens:
                drills.append(waiting.pop())
                examples.append(self._augment(drills[-1]))
            examples += self._replay(len(drills), len(waiting) / total, round_robin)
            chats = rng.choices(reference.chats, k=config.reference_chats)
            chats[1:] = [chat.truncated(config.prefix_tokens) for chat in chats[1:]]
            prose = [rng.choice(reference.prose)]
            if facts := reference.facts:
                count = min(extra_samples, config.max_fact_samples)
                fact_chats = sum(rng.random() < config.fact_chat_share for _ in range(count))
                chats += rng.choices(facts.chats, k=fact_chats)
                prose += rng.choices(facts.prose, k=count - fact_chats)
                prose += rng.choices(reference.prose + facts.prose, k=extra_samples - count)
            yield drills, PackedBatch(examples, chats, prose, config.kl_weight)

    def _replay(self, new: int, share_left: float, round_robin: Iterator[Drill]) -> list[Example]:
        """The learned drills to replay beside `new` due ones.

        In a large memory each reply is seldom replayed, and its middle and end fade first. So
        replies are then replayed in full, and mostly late, when fewer updates follow.
        """
        config, learned, due = self._config, len(self._learned), len(self.due)
        if learned >= config.full_replay_from * due:
            first, last = config.full_replay_ratio
            count = min(learned, math.ceil((last + (first - last) * share_left) * new))
            return [self._augment(drill, full=True) for drill in islice(round_robin, count)]
        high = learned >= config.high_replay_from * due
        count = math.ceil((config.high_replay_ratio if high else config.replay_ratio) * new)
        return list(map(self._augment, self._rng.sample(self._learned, min(learned, count))))

    def _round_robin(self) -> Iterator[Drill]:
        """Cycle through the learned replies, taking the next drill of each."""
        by_reply = defaultdict(list)
        for drill in self._rng.sample(self._learned, len(self._learned)):
            by_reply[drill.reply].append(drill)
        replies = [cycle(drills) for drills in by_reply.values()]
        while replies:
            yield from map(next, self._rng.sample(replies, len(replies)))

    def _augment(self, drill: Drill, full: bool = False) -> Example:
        """Vary the question at random, and usually truncate a reply that many drills share.

        The question decides only how a reply begins, so the rest needs fewer repeats.
        """
        rng, config, (*earlier, last) = self._rng, self._config, drill.messages
        span, question = drill.answer_span, last["content"]
        is_statement = span not in ("", drill.reply)  # and not a user's example, or a bare date
        if is_statement and span in drill.reply and rng.random() < config.with_template:
            question = templates.span_question(drill.reply, span, rng)
        elif span:
            question = templates.drop_words(question, config.word_dropout, rng)
        question = templates.with_instruction(question, config.with_instruction, rng)
        if is_statement and rng.random() < config.with_context:
            context = rng.choices(self._replies, k=rng.randint(0, 2))
            context.insert(0 if rng.random() < config.context_first else len(context), drill.reply)
            question = "\n\n".join([*context, question])
        messages = [*earlier, {**last, "content": question}]
        example = tokenise_drill(self._backbone, replace(drill, messages=messages))
        chance = config.full_replies / self._drills_per_reply[drill.reply]
        full |= not is_statement or rng.random() < chance
        return example if full else Example(example.prompt, example.reply[: config.prefix_tokens])
