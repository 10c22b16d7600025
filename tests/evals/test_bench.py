import json
import math
from pathlib import Path
from statistics import fmean, median

import pytest
import tiny
import torch

import locas
from locas.backbone import cpu_matmul
from locas.backbone.devices import choose_device, choose_dtype, dtype_name
from locas.evals.baselines.hf_reference import (
    piecewise_losses,
    recomputed_chunks,
    recomputed_losses,
)
from locas.evals.baselines.lora import temp_lora
from locas.evals.tasks import bench_reading, bench_runs

IDS = torch.tensor(tiny.tokenizer().encode(tiny.SEQUEL))
FLOAT32 = ("--dtype", "float32")


def test_recomputed_chunks_score_each_token_once_inside_the_window():
    ids = torch.arange(100)
    chunks = list(recomputed_chunks(ids, 32))
    assert torch.equal(torch.cat([tokens[-scored:] for tokens, scored in chunks]), ids[1:])
    assert max(len(tokens) - 1 for tokens, _ in chunks) == 32


@pytest.mark.parametrize("losses", [recomputed_losses, piecewise_losses])
def test_references_are_one_stock_pass_when_the_text_fits(losses):
    model = tiny.model()
    expected = tiny.stock_losses(model, IDS[:60].tolist())
    assert losses(model, IDS[:60], 64).tolist() == pytest.approx(expected, abs=1e-4)


def test_temp_lora_scores_before_it_learns_and_comes_off_cleanly():
    model = tiny.model()
    bare, off = tiny.logits(model), recomputed_losses(model, IDS, 64)

    with temp_lora(model, 1e-3, rank=64, seed=0) as baseline:
        on = torch.cat([baseline.learn(*chunk) for chunk in recomputed_chunks(IDS, 64)])

    torch.testing.assert_close(on[:32], off[:32])
    assert on[32:].mean() < off[32:].mean()
    inputs_and_outputs = 2 * (32 + 32) + 2 * (32 + 16) + 3 * (32 + 96)  # q, o; k, v; the FFN
    assert baseline.parameters == 4 * 64 * inputs_and_outputs
    assert torch.equal(tiny.logits(model), bare)


@pytest.mark.slow
def test_bench_reports_what_the_library_measures_and_caches_only_losses(
    cli, story, tiny_folder, monkeypatch
):
    stages = []

    def here(function, setup, *method):
        stages.append(method[0].name if method else function.__name__)
        return function(setup, *method)

    monkeypatch.setattr(bench_reading, "_in_new_process", here)
    command = ("bench", story, "-m", tiny_folder, "--max-tokens", "400", "--window", "128")
    command += FLOAT32
    first = cli.json(*command)
    assert stages.count("temp-lora") == 4
    stages.clear()
    second = cli.json(*command)
    assert (stages.count("temp-lora"), stages.count("run_recomputed")) == (1, 0)

    rows = {row["method"]: row for row in first["rows"]}
    assert list(rows) == [
        "stock-pass",
        "no-memory",
        "locas",
        "locas-fast",
        "locas-paper",
        "temp-lora",
    ]
    model = locas.load(tiny_folder, dtype="float32")
    following = torch.tensor(model.tokenizer.encode(tiny.STORY)[400:], device=model.hf_model.device)
    bare = piecewise_losses(model.hf_model, following, 128).mean()
    off = model.score(tiny.STORY, 128, max_tokens=400)
    on = model.read(tiny.STORY, window=128, max_tokens=400)
    after = piecewise_losses(model.hf_model, following, 128).mean()
    assert rows["locas"]["gain"] == pytest.approx(fmean(off.losses) - fmean(on.losses))
    assert rows["locas"]["gain_afterwards"] == pytest.approx(float(bare - after), abs=1e-5)
    assert rows["locas"]["parameters"] == model.memory.parameters
    lora = rows["temp-lora"]
    assert lora["gain"] == pytest.approx(
        math.log(first["recomputed_perplexity"] / lora["perplexity"])
    )
    assert first["lora_learning_rate"] == 1e-3  # a random model has much to learn
    assert second["rows"][-1]["gain"] == lora["gain"]
    assert second["rows"][-1]["seconds"] != lora["seconds"]

    options = (
        "--window",
        "128",
        "--checkpoints",
        "385",
        "--method",
        "temp-lora",
        "--lora-lr",
        "1e-3",
        *FLOAT32,
    )
    (point,) = cli.json("eval", "pg19", story, "-m", tiny_folder, *options)["rows"][1][
        "checkpoints"
    ]
    same = cli.json(*command[:4], "--max-tokens", "385", *options[:2], *options[4:])["rows"][-1]
    assert same["perplexity"] == pytest.approx(point["perplexity"], rel=1e-6)


@pytest.mark.slow
def test_bench_runs_in_processes_of_its_own_and_prints_a_table(cli, tiny_folder):
    Path("short.txt").write_text(tiny.SEQUEL)
    table = cli("bench", "short.txt", "-m", tiny_folder, "--method", "locas", *FLOAT32).stdout
    (row,) = (line for line in table.splitlines() if line.startswith("locas"))
    assert row.endswith(" GB")
    assert "temp-lora" not in table


@pytest.fixture
def loads(monkeypatch):
    """Runs stay in the test's process. Returns the dtype and route with which each loaded."""
    seen, load = [], bench_runs.load_pretrained

    def here(function, setup, *method):
        seen.append([method[0].name if method else function.__name__])
        return function(setup, *method)

    def recording(name, device, dtype):
        seen[-1] += [dtype, cpu_matmul.ROUTE]
        return load(name, device, dtype)

    monkeypatch.setattr(bench_reading, "_in_new_process", here)
    monkeypatch.setattr(bench_runs, "load_pretrained", recording)
    monkeypatch.setattr(cpu_matmul, "ROUTE", "transposed")
    return seen


@pytest.fixture
def fair(story, tiny_folder):
    command = ("bench", story, "-m", tiny_folder, "--max-tokens", "200", "--window", "128")
    return (*command, "--method", "locas", "--method", "temp-lora", "--lora-lr", "1e-3")


@pytest.mark.slow
def test_repeats_alternate_as_shipped_and_with_equal_arithmetic(cli, fair, loads, monkeypatch):
    monkeypatch.setattr(bench_reading, "TIMED_TOKENS", 64)
    found = cli.json(*fair, "--repeats", "3")
    default = dtype_name(choose_dtype(None, choose_device(None)))
    one_round = [
        ["run_stock", "float32", "transposed"],
        ["locas", None, "transposed"],
        ["locas", default, "stock"],
        ["temp-lora", default, "stock"],  # one run serves both comparisons
    ]
    assert loads[3:] == 3 * one_round
    assert found["timed_tokens"] == found["tokens"] == 200

    rows = {row["method"]: row for row in found["rows"]}
    for suffix in ("", "-equal"):
        ours, lora, bare = (rows[name + suffix] for name in ("locas", "temp-lora", "no-memory"))
        assert ours["gain"] == pytest.approx(math.log(bare["perplexity"] / ours["perplexity"]))
        assert ours["gain_over_lora"] == pytest.approx(ours["gain"] / lora["gain"])
        for key, top, bottom in (
            ("speed_over_lora", lora, ours),
            ("passes", ours, rows["stock-pass"]),
        ):
            each = [
                a / b
                for a, b in zip(top["seconds_by_round"], bottom["seconds_by_round"], strict=True)
            ]
            assert ours[key] == {"median": median(each), "low": min(each), "high": max(each)}
    Path("reading.json").write_text(json.dumps(found))
    cli("report", "reading.json")
    assert "median and range of 3 rounds" in Path("report/index.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_finished_runs_survive_an_interruption_until_they_are_discarded(
    cli, fair, loads, monkeypatch
):
    command, run = (*fair, *FLOAT32, "--repeats", "2"), bench_reading._in_new_process

    def interrupted(*arguments):
        if len(loads) == 6:
            raise KeyboardInterrupt
        return run(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(bench_reading, "_in_new_process", interrupted)
        cli.stopped(*command)
    resumed = cli.json(*command)
    assert loads[6:] == [["locas", "float32", "stock"], ["temp-lora", "float32", "stock"]]
    assert resumed["reused_runs"] == 5
    assert cli.json(*command)["rows"] == resumed["rows"]
    again = cli.json(*command, "--fresh")
    assert again["reused_runs"] == 0
    assert again["rows"][-1]["seconds"] != resumed["rows"][-1]["seconds"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--dtype int8 --repeats 2", "equal arithmetic needs --dtype float32 or bfloat16"),
        ("--dtype float32 --arithmetic shipped", "Leave out --dtype"),
        ("--fresh", "--fresh is an option of --repeats"),
        ("--roofline --repeats 2", "--roofline doesn't take --repeats"),
    ],
)
def test_options_that_contradict_each_other_are_refused(cli, story, options, message):
    assert message in cli.error("bench", story, *options.split())


def test_a_missing_extra_gives_the_install_command(cli, story, monkeypatch):
    monkeypatch.setattr("locas.errors.find_spec", lambda _: None)
    assert 'pip install ".[bench]"' in cli.error("bench", story)
