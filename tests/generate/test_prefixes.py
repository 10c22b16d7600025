from dataclasses import replace

import chained
import pytest
import tiny
import torch

import locas
from locas.backbone.w8a8.decoder import Decoder
from locas.backbone.w8a8.weights import Weights
from locas.generate import generation
from locas.generate.engine import Engine, Generation
from locas.generate.generation import Sampling
from locas.generate.prefixes import PrefixCache
from locas.generate.prompts import prompt_for

QUESTIONS = ["Who kept the lamp?", "Who lit it?", "Where did the boat go?", "Why?"]
FIRST = [{"role": "user", "content": "Who kept the lamp on the rock in the winter?"}]
SECOND = [*FIRST, {"role": "assistant", "content": "She did."}, {"role": "user", "content": "Why?"}]


@pytest.fixture
def run(monkeypatch):
    """The number of prompt tokens that each generation had to run."""
    counts, original = [], generation.DecodeState.__init__

    def record(self, pending, sampling, *rest, **named):
        counts.extend([len(pending)] if sampling.max_tokens else [])
        original(self, pending, sampling, *rest, **named)

    monkeypatch.setattr(generation.DecodeState, "__init__", record)
    return counts


def having_read(variant="llama", **overrides):
    model = locas.attach(tiny.model(variant, **overrides), tiny.tokenizer(chat=True))
    model.read(tiny.STORY[:300])
    return model


def chat(model, reuse=True):
    messages = []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        if not reuse:
            model._prefixes.drop()
        reply = model.ask(messages, max_tokens=5, closed_book=True).text
        messages.append({"role": "assistant", "content": reply})
    return messages


def length(model, messages):
    return len(prompt_for(model._backbone.tokens, messages))


@pytest.mark.parametrize("variant", ["llama", "gpt2", "gemma2", "lfm2"])
def test_a_chat_gets_the_replies_that_it_gets_with_no_reuse(variant, run):
    model = having_read(variant)
    assert chat(model) == chat(model, reuse=False)
    if variant != "lfm2":  # whose state can't be cut where a random reply is tokenised anew
        assert run[3] < run[7] / 2


def test_earlier_turns_are_kept_without_direct_slots():
    model, _ = chained.model(statements=12)
    messages = chat(model)
    (kept,) = model._prefixes._kept
    backbone, reply, distances = model._backbone, slice(length(model, messages[:-1]), None), []
    for memory in (replace(model.memory, direct=None), model.memory):
        with backbone.use_adapter(memory):
            backbone.prefill(cache := backbone.new_cache(), kept.ids)
        distances.append((kept.cache.values[5] - cache.values[5])[:, :, reply].norm())
    assert distances[0] < distances[1] / 20


@pytest.mark.parametrize("w8a8", [False, True])
@torch.no_grad()
def test_two_chats_that_start_alike_each_get_their_own_keys(w8a8):
    model = having_read(hidden_size=64, initializer_range=0.05)
    backbone, other = model._backbone, [{**FIRST[0], "content": "Who kept the boat?"}, *SECOND[1:]]
    backbone.w8a8 = Decoder(backbone.model, Weights(backbone.model, False)) if w8a8 else None
    for messages in (FIRST, SECOND, other, SECOND + SECOND[1:], other + SECOND[1:]):
        model.ask(messages, max_tokens=3, closed_book=True)
    assert len(model._prefixes._kept) == 2
    for kept in model._prefixes._kept:
        backbone.prefill(exact := backbone.new_cache(), kept.ids)
        assert torch.allclose(kept.cache.keys[3], exact.keys[3], atol=0.05 if w8a8 else 1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.read(tiny.SEQUEL),
        lambda model: model.memory.values.mul_(2),
        lambda model: model.memory.scales.mul_(2),
        lambda model: model.memory.trainable(),
        lambda model: model.hf_model.model.layers[0].mlp.up_proj.weight.detach().mul_(2),
        lambda model: setattr(model._backbone, "adapter", None),
    ],
    ids=["read", "values", "scales", "trainable", "backbone", "disabled"],
)
def test_nothing_is_reused_once_a_weight_may_have_changed(change, run):
    model = having_read()
    model.ask(FIRST, max_tokens=2, closed_book=True)
    change(model)
    model.ask(SECOND, max_tokens=2, closed_book=True)
    assert run[-1] == length(model, SECOND)


def test_a_first_turn_reuses_nothing(run):
    model = having_read()
    for _ in range(2):
        model.ask(FIRST, max_tokens=2, closed_book=True)
    assert run == [length(model, FIRST)] * 2


def test_the_engine_reuses_a_cache_only_for_its_owner_and_its_memory(run):
    model = having_read()
    engine, copy = Engine(model._backbone, 2), model.memory.cloned()

    def tokens_run(messages, owner, memory=model.memory):
        prompt = prompt_for(model._backbone.tokens, messages)
        engine.submit([request := Generation(prompt, lambda: memory, Sampling(2), None, owner)], 1)
        list(request)
        return run[-1]

    whole = length(model, SECOND)
    tokens_run(FIRST, "ada")
    tokens_run(FIRST, None)
    assert [tokens_run(SECOND, "bo"), tokens_run(SECOND, None)] == [whole, whole]
    assert tokens_run(SECOND, "ada", copy) == whole
    assert tokens_run(SECOND, "ada") <= whole - length(model, FIRST) + 1
    engine.close()


def test_the_least_recently_used_caches_make_room():
    model = having_read()
    model.ask(FIRST, max_tokens=1, closed_book=True)
    size = model._prefixes._kept[0].cache.bytes
    model._prefixes = PrefixCache(model._backbone, 2 * size)
    for _ in range(4):
        model.ask(FIRST, max_tokens=1, closed_book=True)
    assert len(model._prefixes._kept) == 2
