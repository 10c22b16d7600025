import os
import random
import subprocess
import sys
import threading
from dataclasses import replace

import chained
import pytest
import tiny
import torch

import locas
from locas.backbone import backbone as backbone_module
from locas.backbone.backbone import Stream
from locas.backbone.w8a8 import weights
from locas.backbone.w8a8.decoder import Decoder
from locas.generate.engine import Engine, Generation
from locas.generate.generation import Sampling, generate

SHAPE = {"hidden_size": 64, "head_dim": 16, "initializer_range": 0.05}
FULL_ATTENTION = {"sliding_window": None, "use_sliding_window": False}
IDS = torch.arange(2, 90)
KERNELS = pytest.mark.parametrize("blockwise", [False, True], ids=["rowwise", "blockwise"])


def quantised(model, blockwise=False):
    backbone = model._backbone
    backbone.w8a8 = Decoder(backbone.model, weights.Weights(backbone.model, blockwise))
    return backbone


def attached(variant="llama", preset="default", **overrides):
    hf_model = tiny.model(variant, **SHAPE | FULL_ATTENTION | overrides)
    for name, weight in hf_model.named_parameters():
        if "norm" in name:  # gains start at one, which would hide their being left out
            weight.data.uniform_(0.5, 1.5)
    return locas.attach(hf_model, tiny.tokenizer(chat=True), preset=preset)


def strong_memory(model, seed):
    """One that changes the states by far more than rounding does."""
    if not model.memory.width:
        model.read(tiny.STORY[:200])
    values = torch.randn(model.memory.values.shape, generator=torch.Generator().manual_seed(seed))
    return replace(model.memory, values=values, scales=torch.full_like(model.memory.scales, 0.2))


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "MIN_PARAMETERS", 0)
    return tiny.save(tmp_path / "model", **SHAPE)


@KERNELS
@pytest.mark.parametrize("variant", [*weights.MODEL_TYPES, "llama-biased"])
@torch.no_grad()
def test_logits_are_the_stock_models_up_to_rounding(variant, blockwise):
    backbone = quantised(attached(variant, initializer_range=0.08), blockwise)
    cache, w8a8 = backbone.new_cache(), backbone.w8a8
    parts = [
        w8a8.run_batch([Stream(ids, cache, None)])[0] for ids in IDS.tensor_split([40, 41, 42])
    ]
    assert error(w8a8.logits(torch.cat(parts)), backbone.model(IDS[None]).logits[0]) < 0.05


@KERNELS
@torch.no_grad()
def test_sequences_that_join_and_leave_keep_their_own_caches_and_memories(blockwise):
    model = attached(preset=locas.Recipe(depth=1.0, width=8))
    backbone, draw = quantised(model, blockwise), random.Random(0)
    adapters = [None, strong_memory(model, 1), *[strong_memory(model, 2)] * 2, None]
    pairs = [(backbone.new_cache(), backbone.new_cache()) for _ in adapters]
    forks = []
    for _ in range(30):
        chosen = draw.sample(range(len(adapters)), draw.randint(1, len(adapters)))
        ids = [torch.randint(2, 400, (draw.choice([1, 1, 1, 5, 150]),)) for _ in chosen]
        streams = [Stream(x, pairs[n][0], adapters[n]) for n, x in zip(chosen, ids, strict=True)]
        for n, x, states in zip(chosen, ids, backbone.w8a8.run_batch(streams), strict=True):
            assert error(states, backbone.run_batch([Stream(x, pairs[n][1], adapters[n])])) < 0.08
        forks.append([cache.fork() for cache in pairs[chosen[0]]])
    assert max(len(cache) for cache, _ in pairs) > 512  # so the pool has grown
    assert all(error(ours.values[0], exact.values[0]) < 0.05 for ours, exact in forks)
    with_memory, without = (
        backbone.run_batch([Stream(IDS, backbone.new_cache(), each)]) for each in adapters[1::-1]
    )
    assert error(with_memory, without) > 0.5


@KERNELS
def test_direct_slots_recite(blockwise):
    model, reply = chained.model(statements=12, dense=4)
    quantised(model, blockwise)
    answer = model.ask(chained.QUESTION, max_tokens=len(reply), closed_book=True)
    assert answer.text == model.tokenizer.decode(reply).strip()
    assert model._backbone.w8a8._pool.capacity


@torch.no_grad()
def test_generation_goes_on_past_the_window():
    backbone = quantised(attached())
    cache, exact = backbone.new_cache(32), backbone.new_cache(32)
    backbone.model.generation_config.eos_token_id = None
    output = list(generate(backbone, cache, IDS[:8].tolist(), 60, 0.0))
    backbone.prefill(exact, [*IDS[:8].tolist(), *output[:-1]])
    assert len(output) == 60
    assert error(cache.values[0][:, :, -20:], exact.values[0][:, :, -20:]) < 0.05


def test_reading_runs_the_lower_layers_on_it_and_learns_the_same(monkeypatch):
    monkeypatch.setattr(backbone_module, "W8A8_AFTER_TOKENS", 64)
    exact, fast = (attached(preset=locas.Recipe(chunk=64)) for _ in range(2))
    quantised(fast)
    bare = fast.score(tiny.STORY * 2, window=128).losses
    ours, theirs = (torch.tensor(m.read(tiny.STORY * 2, window=128).losses) for m in (fast, exact))
    assert torch.equal(ours[:64], theirs[:64])
    assert 0 < (ours - theirs).abs().max() < 0.05
    gains = [sum(bare) - float(each.sum()) for each in (ours, theirs)]
    assert gains[0] == pytest.approx(gains[1], rel=0.05)


@pytest.mark.slow
def test_a_traced_step_does_not_replay_the_copys_results(monkeypatch):
    monkeypatch.setattr(backbone_module, "W8A8_AFTER_TOKENS", 16)
    monkeypatch.setattr(torch, "compile", lambda graph, **_: graph)
    exact, traced = attached(), attached()
    quantised(traced)
    expected = exact.read(tiny.SEQUEL, window=64).losses
    assert traced.read(tiny.SEQUEL, window=64, compile=True).losses == pytest.approx(
        expected, abs=0.05
    )


def test_torchs_default_dtype_changes_nothing():
    first, second = attached(), attached()
    for model in (first, second):
        quantised(model)
    expected = first.ask("Who?", max_tokens=6, closed_book=True).text
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert second.ask("Who?", max_tokens=6, closed_book=True).text == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_only_a_load_with_no_dtype_makes_the_copy(folder):
    assert locas.load(folder, device="cpu")._backbone.w8a8
    assert locas.open("notes", create=True, model=folder, device="cpu")._backbone.w8a8
    assert not locas.load(folder, dtype="float32")._backbone.w8a8
    assert not locas.load(folder, dtype="int8")._backbone.w8a8
    assert not locas.attach(tiny.model(**SHAPE), tiny.tokenizer())._backbone.w8a8


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("mistral", {}),
        ("granite", {}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"head_dim": 8}),
    ],
)
def test_a_model_that_the_graph_does_not_describe_gets_no_copy(variant, options, folder):
    assert not weights.suits(tiny.model(variant, **SHAPE | options))


@pytest.mark.parametrize("change", ["weight", "hook", "module"])
def test_a_users_change_to_the_model_is_seen(folder, change):
    model = locas.load(folder, device="cpu")
    before, hf_model = model.ask("Who?", max_tokens=8).text, model.hf_model
    ffn = hf_model.model.layers[0].mlp
    if change == "weight":
        ffn.down_proj.weight.detach().mul_(-30)
    elif change == "hook":
        ffn.register_forward_hook(lambda _, __, output: -30 * output)
    else:
        ffn.act_fn = torch.nn.Softplus(0.1)
    after = model.ask("Who?", max_tokens=8).text
    model._backbone.w8a8 = None
    assert before != after == model.ask("Who?", max_tokens=8).text


def test_a_scored_prompt_gets_the_models_own_weights_beside_a_quantised_reply():
    backbone = quantised(attached())
    scored = Generation(IDS.tolist(), lambda: None, Sampling(0, score_prompt=True))
    other = Generation(IDS.tolist(), lambda: None, Sampling(3))
    engine = Engine(backbone, 2)
    engine.submit([scored, other], 0)
    assert [len(list(each)) for each in (scored, other)] == [0, 3]
    engine.close()
    expected = tiny.stock_losses(backbone.model, IDS.tolist())
    assert [-each.value for each in scored.prompt_logprobs] == pytest.approx(expected, abs=1e-4)


def test_torch_keeps_its_threads_in_the_caller_and_in_later_threads():
    before, seen = torch.get_num_threads(), []
    torch.set_num_threads(2)
    try:
        seen.append(quantised(attached()).w8a8.single_threaded(torch.get_num_threads))
        later = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
        later.start()
        later.join()
        assert [*seen, torch.get_num_threads()] == [1, 2, 2]
    finally:
        torch.set_num_threads(before)


@pytest.mark.slow
def test_telemetry_is_off_before_onnx_runtime_is_imported():
    code = """if True:
        import os, sys
        sys.addaudithook(
            lambda event, args: event == "import" and args[0] == "onnxruntime"
            and print(os.environ.get("ORT_DISABLE_TELEMETRY"))
        )
        import locas.backbone.w8a8.graph
    """
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.split() == ["1"]


@pytest.mark.slow
@KERNELS
@torch.no_grad()
def test_a_real_models_predictions_barely_change(blockwise):
    backbone = quantised(locas.load(tiny.REAL_MODEL, device="cpu", dtype="float32"), blockwise)
    ids, w8a8 = torch.tensor(backbone.tokens.encode(tiny.STORY)[:200]), backbone.w8a8
    p = backbone.model(ids[None]).logits[0].log_softmax(1)
    q = w8a8.logits(*w8a8.run_batch([Stream(ids, backbone.new_cache(), None)])).log_softmax(1)
    assert 0 < (p.exp() * (p - q)).sum(1).mean() < 0.02
