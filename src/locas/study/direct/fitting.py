"""Fits a backbone's circuit and statistics, on the package's own text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize

from locas.backbone.blocks import PREFIX
from locas.backbone.shared_prefix import common_prefix_length
from locas.backbone.sublayers import Sublayers, unembedding
from locas.memory.direct import CONTEXT_WEIGHT, FLOAT16_NORM, MIN_CODE, RELEASE_DELAY, Circuit
from locas.study.config import DirectConfig
from locas.study.direct import pointer
from locas.study.direct.corpus import Corpus, Passage
from locas.study.direct.linear import bias_direction, damped, second_moment, separator, whitener
from locas.study.direct.primer import CachedPrompts, cache_group, embed_cached, train_primer
from locas.study.direct.states import Runner, user_turn
from locas.study.direct.writing import Statistics, code_of, reply_states
from locas.synthetic.templates import cue
from locas.text.records import Messages

HELD_OUT_PASSAGES = 10  # the last ones, for unrelated questions and the self-check
# In lengths of the last layer's residual stream.
_POINTER_NORM, _RELEASE_NORM, _PUSH_NORM = 2000.0, 100.0, 100.0
_IDLE_MARGIN = 0.35  # how much lower a token slot's gate is with no pointer, where a code gives 1
_SWITCH_MARGIN = 10.0  # standard deviations of an address score away from the probe
_PRIMER_NOISE = 0.03  # the standard deviation of each primer vector's strength
_PROBE_MARGIN, _TOKEN_MARGIN = 0.5, 5.0  # of the release detector, where it must not fire
_RANDOM_TEXTS, _RANDOM_TOKENS = 128, 32
_REPLIES, _REPLY_TOKENS = 48, 64
_CHATS, _RELEASE_CHATS, _GENERAL_PROMPTS, _PER_HISTORY = 32, 84, 64, 16

Advance = Callable[[float], None]
"""Reports that a share of the whole calibration has been done."""


@dataclass(frozen=True)
class Addressing:
    """The first half of a calibration: all that finds a statement."""

    tensors: dict[str, Tensor]  # fields of the circuit
    covariance: Tensor
    unrelated: Tensor
    others: Tensor  # the release layer's FFN inputs at tokens that are not the probe


def fit_addressing(
    runner: Runner,
    corpus: Corpus,
    config: DirectConfig,
    advance: Advance,
    given_primer: Tensor | None = None,
) -> Addressing:
    backbone, settings = runner.backbone, config.calibration
    primed = max(2, round(settings.address_depth * backbone.depth))
    depth = (primed if given_primer is None else len(given_primer)) + 1
    groups = []
    for passage in corpus.passages:
        for version in (passage, corpus.swapped(passage)):
            groups.append(cache_group(runner, corpus, version, depth))
        advance(0.3 / len(corpus.passages))
    trained = groups[: -2 * HELD_OUT_PASSAGES]
    if given_primer is None:
        primer = train_primer(
            runner, corpus, trained, primed, lambda: advance(0.3 / settings.primer_steps)
        )
    else:
        primer = given_primer.to(backbone.device)
        advance(0.3)

    def embed_all(cached: Sequence[CachedPrompts]) -> Tensor:
        """The primer's strength varies, as it does when slots add it."""
        chunks = [cached[n : n + 10] for n in range(0, len(cached), 10)]
        return torch.cat([embed_cached(runner, c, primer, _PRIMER_NOISE) for c in chunks], 1)

    asked, stated = (
        embed_all([g.questions for g in groups]),
        embed_all([g.statements for g in groups]),
    )
    count = sum(len(group.questions.probes) for group in trained)
    general = runner.embed([runner.prompt(corpus.framed(p)) for p in corpus.prompts], primer)
    known = torch.cat([asked[-1, :count], general[::2]])
    mean, statement_mean = known.mean(0), stated[-1].mean(0)
    covariance = second_moment(torch.cat([known - mean, stated[-1] - statement_mean]))
    unrelated = torch.cat([asked[-1, count:], general[1::2]]) - mean

    on = torch.cat([asked, stated], 1)
    *off, others = _other_tokens(runner, corpus, primer, depth + RELEASE_DELAY)
    off = [torch.cat([off[0], _vocabulary_states(runner, corpus)]), *off[1:depth]]
    detectors = [separator(*pair, 1, 10, 0.003) for pair in zip(on[:-1], off[:-1], strict=True)]
    bias, switch = bias_direction(on[-1], 1e-5), separator(on[-1], off[-1], 0, 3000, 0.2)
    # The switch must outweigh any key's score at any other token.
    keys = torch.linalg.solve(damped(covariance, config.key_damping), unrelated.T).T[::4]
    keys /= (unrelated @ keys.T).std(0)[:, None]
    scores = off[-1] @ (keys - (keys @ mean + config.threshold)[:, None] * bias).T
    needed = (scores.mean(1) + _SWITCH_MARGIN * scores.std(1)) / (-off[-1] @ switch).clamp_min(0.3)
    advance(0.05)
    tensors = {
        "probe_detectors": torch.stack(detectors),
        "probe_biases": torch.stack([bias_direction(x, 0.003) for x in on[:-1]]),
        "primer": primer,
        "question_mean": mean,
        "statement_mean": statement_mean,
        "address_bias": bias,
        "address_switch": switch * needed.quantile(0.99),
        "threshold": mean.new_tensor([config.threshold, config.threshold_slope]),
    }
    return Addressing(tensors, covariance, unrelated, others)


def fit_recitation(
    runner: Runner, corpus: Corpus, config: DirectConfig, addressing: Addressing, advance: Advance
) -> tuple[Circuit, Statistics]:
    """The second half of a calibration: all that recites a statement once it is found."""
    backbone, settings, primer = runner.backbone, config.calibration, addressing.tensors["primer"]
    last = backbone.depth - 1
    layers = [Sublayers(backbone, layer) for layer in range(len(primer) + 1, backbone.depth)]
    chats = pointer.record(backbone, layers, [_chat(runner, corpus) for _ in range(_CHATS)], primer)
    prompts = [runner.prompt(prompt) for prompt in corpus.prompts[:_GENERAL_PROMPTS]]
    general = torch.cat(
        [
            chats.last_inputs,
            runner.text_states(_documents(corpus), backbone.depth)[last],
            *(x[0] for x, _ in runner.whole_states(prompts, dict(enumerate(primer)), [last])),
        ]
    )
    advance(0.1)
    flag, directions = pointer.carried_directions(layers[-1], general, settings.code_size)
    shared, release = pointer.train_pointer(
        layers, chats, flag, directions, settings, lambda: advance(0.1 / settings.pointer_steps)
    )
    norm = chats.residual_norm
    circuit = Circuit(
        **addressing.tensors,
        pointer=_POINTER_NORM * norm * shared,
        release=_RELEASE_NORM * norm * release,
        code_writer=_POINTER_NORM * norm * settings.code_share * directions,
        push_norm=shared.new_tensor(_PUSH_NORM * norm),
        last_layer=torch.tensor(last, device=backbone.device),
        # These three are fitted below, on states that the vectors above give.
        release_detector=flag,
        code_reader=directions,
        token_bias=flag,
    )

    def recite(
        rows: Passage, questions: list[str], pointers: Tensor, history: Messages
    ) -> list[Tensor]:
        replies = [runner.reply(row[0])[: settings.max_reply_tokens] for row in rows]
        prompts = [runner.prompt(question, history) for question in questions]
        return reply_states(runner, circuit, prompts, replies, pointers.expand(len(rows), -1))

    rows = [row for passage in corpus.passages for row in passage[:2]][: settings.noise_statements]
    rows = [[corpus.with_names(row[0]), *row[1:]] for row in rows]
    codes = torch.stack([code_of(n, settings.code_size) for n in range(len(rows))]).to(shared)
    plain = recite(
        rows, [cue(row[0], corpus.random) for row in rows], circuit.pointers_for(codes), []
    )
    # The second run has another wording and history, and a pointer blended with a rival's.
    blend = 0.4 * torch.rand(len(rows), 1, generator=torch.Generator().manual_seed(0)).to(codes)
    blended, varied = circuit.pointers_for((1 - blend) * codes + blend * codes.roll(1, 0)), []
    for start in range(0, len(rows), _PER_HISTORY):
        own = slice(start, start + _PER_HISTORY)
        questions = [corpus.framed(row[1]) for row in rows[own]]
        varied += recite(rows[own], questions, blended[own], corpus.history())
    rows = [passage[-1] for passage in corpus.passages[:_PER_HISTORY]]
    codeless, released = (
        torch.cat(recite(rows, [row[2] for row in rows], vector, []))
        for vector in (circuit.pointer, circuit.release)
    )
    advance(0.1)

    idle, reciting = torch.cat([general, released]), torch.cat([*plain, *varied, codeless])
    reader = pointer.code_reader(layers[-1], directions, torch.cat([idle, codeless]))
    strengths = torch.cat(
        [x @ (code @ reader) / len(code) for x, code in zip(plain, codes, strict=True)]
    )
    idle_bias = 1 + _IDLE_MARGIN / (MIN_CODE + CONTEXT_WEIGHT)
    covariance = damped(second_moment(reciting) + second_moment(idle), 1e-3)
    noise = second_moment(torch.cat(plain) - torch.cat(varied)) / 2
    noise += settings.general_weight * second_moment(general)
    statistics = Statistics(
        addressing.covariance,
        addressing.unrelated,
        whitener(noise, settings.readout_damping),
        whitener(torch.cov(unembedding(backbone).T), settings.push_damping),
    )
    circuit = replace(
        circuit,
        release_detector=_release_detector(runner, corpus, circuit, addressing.others),
        code_reader=reader / strengths.median(),
        token_bias=torch.linalg.solve(covariance, reciting.mean(0) + idle_bias * idle.mean(0)),
    )
    return circuit, statistics


def _release_detector(runner: Runner, corpus: Corpus, circuit: Circuit, others: Tensor) -> Tensor:
    """Separates the probes that follow an earlier turn's pointer from all other tokens."""
    depth, draw = circuit.address_layer + RELEASE_DELAY + 1, corpus.random
    codes = [code_of(n, len(circuit.code_writer)) for n in range(_RELEASE_CHATS)]
    pointers = circuit.pointers_for(torch.stack(codes).to(others))
    if runner.backbone.dtype == torch.float16:
        pointers = normalize(pointers) * FLOAT16_NORM
    recited = [
        runner.prompt(prompt).then(runner.reply(corpus.long_reply())[:_REPLY_TOKENS])
        for prompt in corpus.prompts[:_REPLIES]
    ]
    added = {**dict(enumerate(circuit.primer)), circuit.address_layer: pointers}
    tokens = [others, *(x[0, 1:] for x in runner.states(recited, added, [depth - 1]))]
    on, probes = list[Tensor](), list[Tensor]()
    for number, vector in enumerate(pointers):
        statement, question, _ = draw.choice(draw.choice(corpus.passages))
        history = [*user_turn(question), {"role": "assistant", "content": statement}]
        history += [message for message in corpus.history() if message["role"] != "system"]
        prompts = [runner.prompt(prompt, history) for prompt in draw.sample(corpus.prompts, 8)]
        shared = common_prefix_length([prompt.ids for prompt in prompts])
        pieces = {PREFIX: prompts[0].ids[:shared]}
        pieces |= {n: prompt.ids[shared : prompt.probe + 1] for n, prompt in enumerate(prompts)}
        rows = torch.tensor([len(piece) for piece in pieces.values()]).cumsum(0) - 1
        rows[0] = runner.prompt(question).probe
        # The earlier turn has a pointer in two chats of three. The last new turn has its own.
        fired = vector.new_tensor([follows := number % 3 > 0, *[0] * 7, 1])[:, None]
        added = {**dict(enumerate(circuit.primer)), circuit.address_layer: fired * vector}
        run = partial(runner.new_batch().run, pieces)
        states = runner.capture(run, rows.to(vector.device), added, depth)[-1].float()
        unfired = rows[int(follows) : -1]
        (on if follows else probes).append(states[unfired])
        tokens.append(states[~torch.isin(torch.arange(len(states)), unfired)])
    off = torch.cat(
        [torch.cat(tokens) / _TOKEN_MARGIN, torch.cat(probes).repeat(4, 1) / _PROBE_MARGIN]
    )
    return separator(torch.cat(on), off, 1, 10, 0.1)


def _vocabulary_states(runner: Runner, corpus: Corpus) -> Tensor:
    """The first FFN's input at every token of the vocabulary. It has little context to go by."""
    prompt = runner.prompt(corpus.prompts[0])
    size = min(len(corpus.tokens.tokenizer), len(runner.backbone.head.weight))
    ids = [n for n in range(size) if n != prompt.ids[prompt.probe]]
    corpus.random.shuffle(ids)
    texts = [ids[n : n + _RANDOM_TOKENS] for n in range(0, len(ids), _RANDOM_TOKENS)]
    return runner.text_states(texts, 1)[0]


def _other_tokens(runner: Runner, corpus: Corpus, primer: Tensor, depth: int) -> Tensor:
    """FFN inputs at tokens that are not the probe: (layers, tokens, hidden).

    They come from chats, documents and random tokens. Among those are the probe's own token and
    its nearest neighbours, out of place, and the template's tokens.
    """
    draw, chats = corpus.random, []
    for passage in corpus.passages:
        statement, question, _ = passage[0]
        system = [message for message in corpus.history() if message["role"] == "system"]
        chats.append(
            runner.prompt(corpus.framed(question), system).then(runner.reply(statement)[:8])
        )
    after = [x[:, 1:] for x in runner.states(chats, dict(enumerate(primer)), range(depth))]
    embeddings = runner.backbone.model.get_input_embeddings().get_parameter("weight").detach()
    probe = chats[0].ids[chats[0].probe]
    similar = (normalize(embeddings.float()) @ embeddings[probe].float()).topk(200).indices.tolist()
    pools = [[probe], similar, chats[0].ids, range(len(embeddings))[:2000], range(len(embeddings))]
    texts = [chat.ids[: chat.probe] for chat in chats[:24]] + _documents(corpus)
    for _ in range(_RANDOM_TEXTS):
        ids = [
            draw.choice(pool) for pool in draw.choices(pools, [1, 3, 2, 8, 10], k=_RANDOM_TOKENS)
        ]
        in_place = [chats[0].ids[chats[0].probe - 1], probe]
        texts.append([token for n, token in enumerate(ids) if ids[n - 1 : n + 1] != in_place])
    return torch.cat([runner.text_states(texts, depth), *after], 1)


def _documents(corpus: Corpus) -> list[list[int]]:
    return [corpus.tokens.opening + corpus.tokens.encode(text)[:128] for text in corpus.documents]


def _chat(runner: Runner, corpus: Corpus) -> pointer.Chat:
    """A chat of two turns, which ends with a long reply."""
    passage, first = corpus.random.choice(corpus.passages), corpus.random.choice(corpus.prompts)
    history = [*user_turn(first), {"role": "assistant", "content": passage[0][0]}]
    prompt = runner.prompt(corpus.framed(passage[1][1]), history)
    reply = runner.reply(corpus.long_reply())[: corpus.config.max_reply_tokens]
    probes = [runner.prompt(first).probe, prompt.probe]
    return pointer.Chat(prompt.ids + reply[:-1], probes, len(prompt.ids) - 1)
