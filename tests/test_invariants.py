"""What must hold on every architecture. The gradient checks are in learn/ and study/."""

from dataclasses import replace

import pytest
import tiny
import torch

import locas
from locas.recipe import PRESETS

TEXT = tiny.STORY[:330]
SMALL_CHUNKS = replace(PRESETS["default"], chunk=16)
CYCLES = locas.Recipe(name="nl-svd", write="nl-svd", width=24)


def test_a_new_disabled_or_detached_memory_leaves_the_backbone_exact(pair):
    hf_model, tokenizer = pair
    bare = tiny.logits(hf_model)
    weights = {name: weight.clone() for name, weight in hf_model.state_dict().items()}

    model = locas.attach(hf_model, tokenizer)
    assert torch.equal(tiny.logits(hf_model), bare)
    model.read(TEXT)
    learned = tiny.logits(hf_model)
    assert not torch.equal(learned, bare)
    with model.disable_memory():
        assert torch.equal(tiny.logits(hf_model), bare)
    assert torch.equal(tiny.logits(hf_model), learned)
    assert hf_model.state_dict().keys() == weights.keys()
    model.detach()

    assert torch.equal(tiny.logits(hf_model), bare)
    assert all(torch.equal(w, weights[name]) for name, w in hf_model.state_dict().items())
    assert all(weight.grad is None for weight in hf_model.parameters())
    assert not any(module._forward_hooks for module in hf_model.modules())


def test_at_learning_rate_zero_reading_is_one_stock_forward_pass(pair):
    hf_model, tokenizer = pair
    ids = tokenizer.encode(TEXT)
    bare, expected = tiny.logits(hf_model), tiny.stock_losses(hf_model, ids)
    model = locas.attach(
        hf_model, tokenizer, preset=replace(SMALL_CHUNKS, learning_rate=0.0, epsilon=0.0)
    )

    report = model.read(TEXT, window=len(ids))

    assert report.tokens == len(ids)
    assert report.losses == pytest.approx(expected, abs=2e-4)
    assert model.score(TEXT).losses == pytest.approx(expected, abs=2e-4)
    assert model.memory.parameters > 0
    assert torch.equal(tiny.logits(hf_model), bare)  # slots were cloned, and change nothing


def test_later_text_never_changes_an_earlier_score(pair):
    hf_model, tokenizer = pair
    runs = []
    for ending in (" one two three four five six", " six five four three two one"):
        model = locas.attach(hf_model, tokenizer, preset=SMALL_CHUNKS)
        runs.append(model.read(TEXT + ending, window=48).losses)
        model.detach()
    shared = len(tokenizer.encode(TEXT)) - 2

    assert shared > 48
    assert runs[0][:shared] == pytest.approx(runs[1][:shared], abs=1e-4)
    assert runs[0][shared:] != runs[1][shared:]


def test_a_saved_memory_gives_the_live_logits(pair):
    hf_model, tokenizer = pair
    model = locas.attach(hf_model, tokenizer)
    model.read(TEXT)
    live = tiny.logits(hf_model)
    model.memory.save("notes.locas")
    model.detach()

    locas.attach(hf_model, tokenizer).load_memory("notes.locas")

    assert torch.equal(tiny.logits(hf_model), live)


@pytest.mark.parametrize("preset", [*PRESETS.values(), CYCLES], ids=lambda recipe: recipe.name)
@pytest.mark.slow
def test_a_resumed_memory_gives_the_live_logits(pair, preset, monkeypatch):
    hf_model, tokenizer = pair
    recipe, text = replace(preset, chunk=16), TEXT[:260]
    monkeypatch.setattr("locas.model.storage.CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr("locas.backbone.backbone.load_pretrained", lambda *_: pair)
    whole = locas.attach(hf_model, tokenizer, preset=recipe)
    losses = whole.read(text, window=32).losses
    live = tiny.logits(hf_model)
    whole.detach()

    def interrupt(now):
        if now.place > 48:
            raise KeyboardInterrupt

    first = locas.open("notes", create=True, preset=recipe)
    with pytest.raises(KeyboardInterrupt):
        first.read(text, window=32, progress=interrupt)
    first.detach()
    rest = locas.open("notes").read(text, window=32)

    assert rest.losses == losses[48:] != []
    assert torch.equal(tiny.logits(hf_model), live)
