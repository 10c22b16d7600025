import pytest
import tiny
import torch
from torch.nn.functional import normalize, silu

import locas
from locas.learn import initialisers
from locas.recipe import INITIALISERS

TEXT = tiny.STORY[:200]


@pytest.fixture(autouse=True)
def nothing_registered(monkeypatch):
    monkeypatch.setattr(initialisers, "_initialisers", dict(initialisers._initialisers))


def started(initialiser, text=TEXT, variant="llama", **options):
    recipe = locas.Recipe(initialiser=initialiser, **{"width": 8, "learning_rate": 0.0, **options})
    model = locas.attach(tiny.model(variant), tiny.tokenizer(), preset=recipe)
    model.read(text)
    return model


@pytest.fixture
def top_layer():
    hf_model, seen = tiny.model().requires_grad_(False), []
    mlp = hf_model.model.layers[-1].mlp
    mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0][0]))
    hf_model(torch.tensor([tiny.tokenizer().encode(TEXT)[:-1]]))
    return mlp, seen[0]


def matches(rows, candidates):
    found = (rows @ normalize(candidates).T).max(1)
    return set(found.indices[found.values > 0.9999].tolist())


@pytest.mark.parametrize(("name", "largest"), [("most-active", True), ("least-active", False)])
def test_slots_are_cloned_by_activity(top_layer, name, largest):
    (mlp, a), memory = top_layer, started(name).memory
    activity = (silu(mlp.gate_proj(a)) * mlp.up_proj(a)).abs().mean(0)
    expected = set(activity.topk(8, largest=largest).indices.tolist())
    assert matches(memory.gates[-1], mlp.gate_proj.weight) == expected
    assert matches(memory.keys[-1], mlp.up_proj.weight) == expected


@pytest.mark.parametrize(
    ("name", "slots", "inputs"), [("random", 8, 0), ("gaussian", 0, 0), ("activations", 0, 8)]
)
def test_the_others_draw_from_their_own_pools_by_the_seed(top_layer, name, slots, inputs):
    (mlp, a), memory = top_layer, started(name).memory
    assert len(matches(memory.keys[-1], mlp.up_proj.weight)) == slots
    assert len(matches(memory.keys[-1], a)) == inputs
    assert tiny.same_weights(memory, started(name).memory)
    assert not tiny.same_weights(memory, started(name, seed=1).memory)


@pytest.mark.parametrize("variant", ["llama", "gpt2"])
@pytest.mark.parametrize("name", INITIALISERS)
def test_each_starts_silent_at_full_width_even_on_a_short_text(name, variant):
    model = started(name, "A lamp.", variant, width=20)
    assert model.memory.width == 20
    assert torch.equal(tiny.logits(model.hf_model), tiny.logits(tiny.model(variant)))


def test_a_researchers_own_initialiser_is_used_and_its_memory_opens_without_it(top_layer):
    def principal(layer, width):
        directions = torch.linalg.svd(layer.inputs).Vh[:width]
        layer.gates.zero_()  # which must not reach the backbone
        return directions, directions

    locas.register_initialiser("principal", principal)
    model = started("principal")
    cosines = (model.memory.keys[-1] * torch.linalg.svd(top_layer[1]).Vh[:8]).sum(1)
    torch.testing.assert_close(cosines.abs(), torch.ones(8))
    assert torch.equal(tiny.logits(model.hf_model), tiny.logits(tiny.model()))

    model.memory.save("mine.locas")
    del initialisers._initialisers["principal"]
    model.load_memory("mine.locas")
    assert model.read(tiny.SEQUEL).tokens > 0


def test_an_unknown_or_faulty_initialiser_is_named():
    with pytest.raises(locas.LocasError, match="'unheard-of' is not an initialiser"):
        started("unheard-of")
    locas.register_initialiser("mine", lambda layer, width: layer.keys[:width])
    with pytest.raises(locas.LocasError, match=r"mine must give .* \(8, 32\)"):
        started("mine")
