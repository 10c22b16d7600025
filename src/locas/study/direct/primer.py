"""Trains the primer: one vector per early layer, which turns the probe into a text embedding.

The vectors change the probe's attention queries, so that it pools the words of the last message.
Only the probe's own position needs a gradient, so all other tokens are run once and cached.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import log

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize, pad

from locas.backbone.blocks import PREFIX
from locas.backbone.shared_prefix import SharedPrefixBatch, common_prefix_length, run_packed
from locas.study.direct.corpus import Corpus, Passage
from locas.study.direct.linear import second_moment, whitener
from locas.study.direct.states import Prompted, Runner

_PROMPTS_PER_GROUP = 2  # general requests, beside a passage's questions
_MATCHED, _UNMATCHED = 4, 2  # groups per step whose passage is, and is not, among the candidates


@dataclass(frozen=True)
class CachedPrompts:
    """Prompts with a shared prefix, run up to the token before their probes."""

    batch: SharedPrefixBatch
    probes: dict[int, list[int]]


@dataclass(frozen=True)
class Group:
    """One passage's statements, and its questions after one history."""

    statements: CachedPrompts
    questions: CachedPrompts  # two for each statement, then the general requests


def cache_group(runner: Runner, corpus: Corpus, passage: Passage, depth: int) -> Group:
    history, draw = corpus.history(), corpus.random
    # Real statements are often longer than these, so some get a second, unrelated half.
    extra = [f" {draw.choice(draw.choice(corpus.passages))[0]}" for _ in passage]
    statements = [
        row[0] + more * (draw.random() < 0.25) for row, more in zip(passage, extra, strict=True)
    ]
    questions = [question for row in passage for question in row[1:]]
    questions += draw.sample(corpus.prompts, _PROMPTS_PER_GROUP)
    return Group(
        _cache(runner, [runner.prompt(statement) for statement in statements], depth),
        _cache(runner, [runner.prompt(corpus.framed(q), history) for q in questions], depth),
    )


def embed_cached(
    runner: Runner, cached: Sequence[CachedPrompts], primer: Tensor, noise: float = 0
) -> Tensor:
    """The probes' FFN inputs, up to the layer after the primer: (layers, prompts, hidden).

    Each primer vector is multiplied by 1 plus Gaussian noise with a standard deviation of `noise`.
    """
    run = partial(run_packed, [each.batch.fork() for each in cached], [c.probes for c in cached])
    rows = torch.arange(sum(len(each.probes) for each in cached), device=primer.device)
    draws = torch.randn(
        len(primer), len(rows), 1, generator=torch.Generator().manual_seed(len(rows))
    )
    added = primer[:, None] * (1 + noise * draws.to(primer))
    return torch.stack(runner.capture(run, rows, dict(enumerate(added)), len(primer) + 1)).float()


def train_primer(
    runner: Runner,
    corpus: Corpus,
    groups: Sequence[Group],
    layers: int,
    on_step: Callable[[], None],
) -> Tensor:
    """Minimise the cross-entropy of choosing each question's statement, or none.

    With W the whitener of the questions' embeddings q, and s the statements' embeddings,

        logit(i) = temperature * (W q . W s_i / |W s_i| - threshold),    logit(none) = 0.

    q is not normalised, since an FFN slot can only apply a threshold to a linear function.
    """
    backbone, prompt = runner.backbone, runner.prompt(corpus.prompts[0])
    probed = backbone.probe(torch.tensor(prompt.ids, device=backbone.device), backbone.new_cache())
    scale = float(probed[layers - 1][1][prompt.probe].float().square().mean().sqrt())
    start = torch.zeros(layers, backbone.hidden_size, device=backbone.device)
    config, primer = corpus.config, start.clone().requires_grad_()
    head = start.new_tensor([0.2, log(20)]).requires_grad_()  # threshold, log temperature
    optimiser = torch.optim.Adam([{"params": [primer]}, {"params": [head]}], 0.02, (0.8, 0.95))
    first = embed_cached(runner, [group.questions for group in groups[:48]], start)[-1]
    recent = deque((first - first.mean(0)).chunk(8), maxlen=16)
    for step in range(config.primer_steps):
        if step % 4 == 0:
            white = whitener(second_moment(torch.cat(list(recent))), 0.05)
        decay = min(1, 2 * (1 - step / config.primer_steps))
        optimiser.param_groups[0]["lr"] = config.primer_lr * scale * decay
        chosen = corpus.random.sample(groups, _MATCHED + _UNMATCHED)
        cached = [g.statements for g in chosen[:_MATCHED]] + [g.questions for g in chosen]
        count = sum(len(each.probes) for each in cached[:_MATCHED])
        with torch.enable_grad():
            embedded = embed_cached(runner, cached, primer)[-1]
            statements, questions = (x - x.mean(0) for x in (embedded[:count], embedded[count:]))
            recent.append(questions.detach())
            questions = questions @ white
            scores = (
                questions
                @ normalize(statements @ white).T
                / questions.square().sum(1).mean().sqrt()
            )
            logits = pad(head[1].exp() * (scores - head[0]), (0, 1))
            loss = cross_entropy(logits, _targets(chosen, count).to(logits.device))
            optimiser.zero_grad()
            loss.backward()
        optimiser.step()
        on_step()
    return primer.detach()


def _targets(groups: Sequence[Group], none: int) -> Tensor:
    """The index of each question's statement, or `none`."""
    targets, start = [], 0
    for number, group in enumerate(groups):
        count = len(group.statements.probes)
        targets += [start + n // 2 if number < _MATCHED else none for n in range(2 * count)]
        targets += [none] * _PROMPTS_PER_GROUP
        start += count
    return torch.tensor(targets)


def _cache(runner: Runner, prompts: Sequence[Prompted], depth: int) -> CachedPrompts:
    before = [prompt.ids[: prompt.probe] for prompt in prompts]
    shared, batch = common_prefix_length(before), runner.new_batch()
    pieces = {PREFIX: before[0][:shared]} | {n: ids[shared:] for n, ids in enumerate(before)}
    runner.capture(partial(batch.run, pieces), torch.empty(0), {}, depth)
    return CachedPrompts(batch, {n: [p.ids[p.probe]] for n, p in enumerate(prompts)})
