import json
import os
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import tiny
import torch
from gguf import GGMLQuantizationType, GGUFReader
from programs import program

import locas
from locas.backbone.backbone import Backbone
from locas.evals import timed_engine
from locas.evals.baselines import llama_cpp
from locas.evals.tasks import bench_generation
from locas.generate.engine import Engine


@pytest.fixture
def in_process(monkeypatch):
    """Locas's engine runs in the test's process, and its requests are returned."""
    submitted, submit = [], Engine.submit

    @contextmanager
    def here():
        yield lambda function, *arguments: function(*arguments)

    def recording(self, generations, most_waiting):
        submitted.append(list(generations))
        return submit(self, generations, most_waiting)

    monkeypatch.setattr(bench_generation, "new_process", here)
    monkeypatch.setattr(Engine, "submit", recording)
    return submitted


@pytest.mark.slow
def test_both_engines_do_the_same_work_and_the_ratios_are_of_their_speeds(
    cli, story, tiny_folder, home, in_process, monkeypatch
):
    program("llama-server")
    theirs, dtypes = [], []
    generate, load = llama_cpp.LlamaServer.generate, timed_engine.Backbone.load
    monkeypatch.setattr(
        llama_cpp.LlamaServer, "generate", lambda s, *a: theirs.append(a) or generate(s, *a)
    )
    monkeypatch.setattr(timed_engine.Backbone, "load", lambda *a: dtypes.append(a[2]) or load(*a))
    found = cli.json("bench", story, "-m", tiny_folder, "--generation", "--repeats", "1")

    assert dtypes == [None]
    ours = [([each.prompt for each in batch], batch[0].taken) for batch in in_process]
    assert ours[:3] + ours[5:8] == theirs  # the warm-up and the round, each followed by a chat
    assert [(len(p), len(p[0]), n) for p, n in theirs[3:]] == [
        (1, 500, 1),
        (1, 32, 64),
        (8, 32, 64),
    ]
    assert len({tuple(prompt) for prompt in theirs[-1][0]}) == 8
    assert all(each.memory().width for batch in in_process for each in batch)
    locas_row, llama_row = found["rows"]
    for name in ("prompt", "one_client", "eight_clients"):
        expected = locas_row[name]["median"] / llama_row[name]["median"]
        assert found["ratios"][name]["median"] == pytest.approx(expected)

    chat = [prompts[0] for prompts, _ in ours[8:]]
    assert [turn["prompt_tokens"]["median"] for turn in found["chat"]["turns"]] == [*map(len, chat)]
    assert chat[9][: len(chat[8]) - 1] == chat[8][:-1]
    first, *_, tenth = (turn["first_token_seconds"]["median"] for turn in found["chat"]["turns"])
    assert found["chat"]["last_over_first"]["median"] == pytest.approx(tenth / first)

    assert "llama-server" not in [child.name() for child in psutil.Process().children()]
    (file,) = (home / "bench").glob("*.gguf")
    (up,) = (t for t in GGUFReader(file).tensors if t.name == "blk.0.ffn_up.weight")
    assert (up.tensor_type, list(up.shape)) == (GGMLQuantizationType.Q8_0, [32, 96])
    Path("speed.json").write_text(json.dumps(found))
    cli("report", "speed.json")
    assert "locas / llama.cpp" in Path("report/index.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_without_llama_cpp_a_stored_memory_is_timed_on_its_own_model(
    cli, story, notes, monkeypatch
):
    monkeypatch.setenv("PATH", os.devnull)
    shown = cli("bench", story, "--generation", "--memory", notes, "--repeats", "1").stdout
    assert f"Locas uses notes, which has read {locas.open(notes).memory.tokens:,} tokens" in shown
    assert "PATH has no llama-server or llama-quantize. Install llama.cpp" in shown
    assert "locas / llama.cpp" not in shown
    assert "10 / 1" in shown


@pytest.mark.slow
def test_the_q8_file_is_made_once_and_a_server_that_fails_shows_its_log():
    program("llama-server")
    backbone = Backbone(tiny.model(), tiny.tokenizer())
    file = llama_cpp.quantised_backbone(backbone)
    file.write_bytes(b"damaged")
    assert llama_cpp.quantised_backbone(backbone).read_bytes() == b"damaged"
    assert llama_cpp.quantised_backbone(Backbone(tiny.model(seed=1), tiny.tokenizer())) != file
    with (
        pytest.raises(locas.LocasError, match=r"(?s)llama-server failed.*load"),
        llama_cpp.serving(file, 1, 512, 1, True),
    ):
        pass


def test_a_reply_goes_on_where_the_model_would_stop(tmp_path):
    model, prompt = tiny.model(), [5, 6, 7]
    model.generation_config.eos_token_id = int(model(torch.tensor([prompt])).logits[0, -1].argmax())
    model.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    memory = locas.attach(model, tiny.tokenizer()).memory
    engine = timed_engine.TimedEngine(str(tmp_path), "cpu", "float32", memory, 1)
    try:
        _, (reply,) = engine._timed([engine._request(prompt, 5)])
        assert len(reply) == 5
        with pytest.raises(locas.LocasError, match="needs a context of 2,051 tokens"):
            engine.generate([prompt], 2048)
    finally:
        engine.close()


def test_bad_input_is_named(cli, story, notes, tiny_folder, other_folder):
    Path("short.txt").write_text("The keeper lit the lamp.")
    command = ("bench", story, "--generation")
    assert "too short" in cli.error("bench", "short.txt", "--generation", "-m", tiny_folder)
    assert "absent" in cli.error(*command, "--memory", "absent")
    assert "notes was made with" in cli.error(*command, "--memory", notes, "-m", other_folder)
    assert "--generation doesn't take --window" in cli.error(*command, "--window", "64")
    assert "--memory is an option of --generation" in cli.error("bench", story, "--memory", notes)
