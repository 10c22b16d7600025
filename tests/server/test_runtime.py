import threading

import pytest
import tiny
import torch
from served import eventually

from locas.backbone.loading import load_pretrained
from locas.backbone.sharing import shared_backbones
from locas.generate.generation import Sampling
from locas.server.runtime import Limits
from locas.server.runtime.runtime import Runtime
from locas.store.ingest import SourceMeta
from locas.store.store import Store


@pytest.fixture
def runtime(tiny_folder):
    runtime = Runtime(tiny_folder, "cpu", "float32", Store(), Limits(reply_tokens=40))
    yield runtime
    runtime.close()


def continuation(runtime, max_tokens):
    (reply,) = runtime.complete(None, ["The lamp"], Sampling(max_tokens), (), 1)
    return "".join(reply), reply.generation.taken, reply.finish_reason


def test_max_tokens_is_clamped(runtime):
    assert continuation(runtime, 10**6)[1:] == (40, "length")


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_serving_and_learning_share_every_weight_and_no_adapter(tiny_folder, dtype):
    first, second = shared_backbones(*load_pretrained(tiny_folder, "cpu", dtype), 2)
    places = [[t.data_ptr() for t in each.model.state_dict().values()] for each in (first, second)]
    assert (places[0], first.fingerprint) == (places[1], second.fingerprint)
    before = tiny.logits(first.model)
    with second.use_adapter(lambda _, a: a):
        assert torch.equal(tiny.logits(first.model), before)
        assert not torch.equal(tiny.logits(second.model), before)


@pytest.mark.slow
def test_a_server_that_is_never_idle_learns_and_its_replies_dont_change(runtime):
    expected, seen, done = continuation(runtime, 40), set(), threading.Event()

    def load():
        while not done.is_set():
            seen.add(continuation(runtime, 40))

    runtime.create("notes")
    with runtime.turns.serving():  # so there is no moment without a request
        clients = [threading.Thread(target=load, daemon=True) for _ in range(2)]
        for client in clients:
            client.start()
        runtime.add("notes", ["补给船的船长是白鹭。"], SourceMeta("boat"))
        try:
            eventually(lambda: not runtime.store.has_work("notes"), 300)
        finally:
            done.set()
    for client in clients:
        client.join()
    assert (runtime.cache.get("notes").studied > 0, seen) == (True, {expected})
