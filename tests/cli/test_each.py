import os
import pickle
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import ray
import tiny
import torch
from programs import free_port

import locas
from locas.cluster import workers
from locas.learn.step import step

PARTS = {
    "a.txt": slice(0, 900),
    "b c.md": slice(900, 1200),
    "sub/x.txt": slice(1200, 1700),
    "sub/y.txt": slice(1700, 2500),
}
MEMORIES = {"a": ["a.txt"], "b-c": ["b c.md"], "sub": ["sub/x.txt", "sub/y.txt"]}


@pytest.fixture
def docs():
    Path("docs/sub").mkdir(parents=True)
    for name, part in PARTS.items():
        Path("docs", name).write_text(tiny.STORY[part], encoding="utf-8")
    return "docs"


def assert_same(name, other):
    ours, theirs = locas.open(name, dtype="float32"), locas.open(other, dtype="float32")
    assert ours.memory.tokens == theirs.memory.tokens
    torch.testing.assert_close(
        tiny.logits(ours.hf_model), tiny.logits(theirs.hf_model), atol=2e-3, rtol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["llama", "gpt2"])
def test_each_memory_is_what_it_would_have_been_alone(cli, docs, variant, tmp_path):
    how = [
        "-m",
        tiny.save(tmp_path / "model", variant=variant),
        "--window",
        "128",
        "--dtype",
        "float32",
    ]
    found = cli.json("read", "many", docs, "--each", "--batch", "2", *how)
    assert [each["name"] for each in found["memories"]] == [f"many.{name}" for name in MEMORIES]
    for (name, files), each in zip(MEMORIES.items(), found["memories"], strict=True):
        alone = cli.json("read", name, *(f"docs/{file}" for file in files), *how)
        assert each["perplexity"] == pytest.approx(alone["perplexity"], rel=1e-4)
        assert_same(name, f"many.{name}")
    assert cli.json("read", "many", docs, "--each")["tokens"] == 0
    assert "can't become 3" in cli.error("read", "many", docs, "--each", "--width", "3")


def test_a_width_that_the_backbone_lacks_is_refused(cli, docs, tiny_folder):
    command = "read", "many", docs, "--each", "-m", tiny_folder, "--width", "2000"
    assert "has to clone" in cli.error(*command)


def test_two_files_never_share_a_memory(cli, docs):
    Path("docs/a.md").write_text("Another text.")
    assert "would both be the memory many.a" in cli.error("read", "many", docs, "--each")


@pytest.mark.slow
def test_losses_and_a_token_limit_are_those_of_separate_reads(cli, docs, tiny_folder):
    how = ["-m", tiny_folder, "--dtype", "float32", "--max-tokens", "150", "--date", "2025-03-14"]
    found = cli.json("read", "many", docs, "--each", "--losses", "all.txt", *how)
    expected = []
    for (name, files), each in zip(MEMORIES.items(), found["memories"], strict=True):
        alone = cli.json("read", name, *(f"docs/{f}" for f in files), "--losses", name, *how)
        assert (each.keys(), each["tokens"]) == (alone.keys(), alone["tokens"])
        expected += map(float, Path(name).read_text().split())
    losses = list(map(float, Path("all.txt").read_text().split()))
    assert losses == pytest.approx(expected, abs=1e-3)
    assert cli.json("show", "many.a")["sources"][0]["date"] == "2025-03-14"


def test_the_teacher_and_the_examples_reach_study(cli, docs, tiny_folder, monkeypatch):
    calls = []

    def study(model, **arguments):
        calls.append(arguments)
        raise KeyboardInterrupt

    Path("own.jsonl").write_text('{"question": "Who?", "answer": "Marta."}')
    how = ["--study", "--teacher", tiny_folder, "--teacher-model", "t", "--examples", "own.jsonl"]
    monkeypatch.setattr(locas.Model, "study", study)
    cli.stopped("read", "many", "docs/a.txt", "--each", "-m", tiny_folder, *how)
    assert [(each["teacher"], each["teacher_model"]) for each in calls] == [(tiny_folder, "t")]
    assert [s["name"] for s in cli.json("show", "many.a")["sources"]] == ["docs/a.txt", "own.jsonl"]


@pytest.mark.slow
def test_studying_each_equals_studying_alone(cli, tiny_folder, by_rule):
    Path("own.jsonl").write_text('{"question": "Who?", "answer": "Marta."}')
    Path("x.txt").write_text("The bell is called Margery.")
    Path("y.txt").write_text("The boat comes on Fridays.")
    how = ["-m", tiny_folder, "--dtype", "float32", "--study", "--effort", "0.25"]
    how += ["--examples", "own.jsonl"]
    found = cli.json("read", "many", "x.txt", "y.txt", "--each", "--batch", "1", *how)
    alone = cli.json("read", "y", "y.txt", *how)
    assert found["memories"][1]["study"]["drills"] == alone["study"]["drills"] > 0
    assert_same("y", "many.y")


def test_compiling_takes_one_memory_at_a_time(cli, docs, tiny_folder, monkeypatch):
    batches = []

    def compiled_step(backbone, updates):
        batches.append(len(updates))
        return step(backbone, updates)

    monkeypatch.setattr("locas.learn.learner.compiled_step", compiled_step)
    command = "read", "many", docs, "--each", "-m", tiny_folder, "--compile"
    assert "Leave out --batch" in cli.error(*command, "--batch", "2")
    assert all(each["tokens"] for each in cli.json(*command)["memories"])
    assert set(batches) == {1}


@pytest.mark.slow
def test_a_cluster_job_carries_its_text_and_examples(cli, tiny_folder, by_rule, monkeypatch):
    class InProcess:
        """Runs each job as a worker would: pickled, elsewhere, and with a store of its own."""

        def __init__(self, backbone):
            self.backbone = backbone

        def map(self, jobs):
            for number, job in enumerate(jobs):
                with tempfile.TemporaryDirectory() as folder, monkeypatch.context() as patch:
                    patch.chdir(folder)
                    patch.setenv("LOCAS_HOME", folder)
                    result = pickle.dumps(pickle.loads(pickle.dumps(job))(self.backbone))
                yield number, pickle.loads(result)

    monkeypatch.setattr("locas.cluster.workers.joined", lambda _, b: nullcontext(InProcess(b)))
    Path("own.jsonl").write_text('{"question": "Who?", "answer": "Marta."}')
    Path("x.txt").write_text("The bell is called Margery.")
    command = "read", "far", "x.txt", "--each", "-m", tiny_folder, "--ray", "in-process"
    tokens = cli.json(*command, "--losses", "losses.txt")["tokens"]
    assert len(Path("losses.txt").read_text().split()) == tokens - 1
    found = cli.json(*command, "--study", "--effort", "0.25", "--examples", "own.jsonl")
    assert (found["tokens"], found["memories"][0]["study"]["drills"] > 0) == (0, True)
    assert [s["name"] for s in cli.json("show", "far.x")["sources"]] == ["x.txt", "own.jsonl"]


@contextmanager
def ray_node(*role, gpus=0):
    """A node on loopback with one core. Ray would swap 127.0.0.1 for the outside address."""
    command = [str(Path(sys.executable).with_name("ray")), "start", *role, "--block"]
    command += ["--num-cpus=1", f"--num-gpus={gpus}", "--object-store-memory=100000000"]
    command += ["--node-ip-address=127.0.0.2", "--disable-usage-stats"]
    environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    node = psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
    try:
        assert any("Ray runtime started" in line for line in node.stdout)
        yield node
    finally:
        for process in [*node.children(recursive=True), node]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.fixture(scope="module")
def cluster():
    """The address of two nodes, with one worker each, and their processes."""
    port = free_port()
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={folder}"]
        roles = head, [f"--address=127.0.0.2:{port}"]
        yield f"127.0.0.2:{port}", [stack.enter_context(ray_node(*role)) for role in roles]


def as_on_a_mac(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)


@pytest.mark.slow
def test_on_ray_with_a_worker_killed_every_memory_equals_a_local_one(
    cli, docs, tiny_folder, cluster, monkeypatch
):
    address, nodes = cluster
    how = ["--each", "-m", tiny_folder, "--window", "128", "--dtype", "float32"]
    killed, ended = [], threading.Event()

    def kill_one_at_work():
        while not killed and not ended.is_set():
            for process in nodes[1].children(recursive=True):
                with suppress(psutil.Error):
                    if not killed and "ray::_Worker.run" in " ".join(process.cmdline()):
                        process.send_signal(signal.SIGKILL)
                        killed.append(process)
            time.sleep(0.02)

    cli("read", "local", docs, *how, "--max-tokens", "65")
    cli("cp", "local.sub", "far.sub")
    cli("read", "local", docs, *how)
    threading.Thread(target=kill_one_at_work).start()
    try:
        with monkeypatch.context() as patch:
            as_on_a_mac(patch)
            cli("read", "far", docs, *how, "--ray", address)
    finally:
        ended.set()

    assert killed
    assert_same("far.sub", "local.sub")
    cli("read", "whole", docs, *how)
    for name in ("a", "b-c"):
        assert_same(f"far.{name}", f"whole.{name}")
    assert cli.json("ask", "far.sub", "Who is Corvin Ashgrove?", "--max-tokens", "1")["sources"]


@pytest.mark.slow
def test_an_eval_on_ray_equals_a_local_one(cli, story, tiny_folder, cluster, monkeypatch):
    command = [
        "eval",
        "pg19",
        story,
        "-m",
        tiny_folder,
        "--window",
        "64",
        "--checkpoints",
        "200",
        "--method",
        "locas",
        "--dtype",
        "float32",
    ]
    local = cli.json(*command)
    monkeypatch.setenv("LOCAS_HOME", "elsewhere")
    as_on_a_mac(monkeypatch)
    monkeypatch.setattr(
        "locas.evals.methods._LoopReader.read", lambda *_: pytest.fail("The driver read")
    )
    for ours, theirs in zip(
        cli.json(*command, "--ray", cluster[0])["rows"], local["rows"], strict=True
    ):
        assert ours["checkpoints"][0]["perplexity"] == pytest.approx(
            theirs["checkpoints"][0]["perplexity"], rel=1e-4
        )


@pytest.fixture
def bare_workers(monkeypatch):
    """Workers that load no backbone, and so need no real GPU."""

    class Worker:
        def __init__(self, *_):
            pass

        def start(self):
            pass

        def run(self, job):
            return job()

    monkeypatch.setattr(workers, "_Worker", Worker)


def driver_on(device):
    return SimpleNamespace(
        name="", device=torch.device(device), precision="", fingerprint="", w8a8=None
    )


@pytest.mark.slow
def test_a_job_that_fails_or_keeps_killing_its_worker_ends_the_run(
    cluster, bare_workers, monkeypatch
):
    monkeypatch.setattr(workers, "RETRIES", 1)
    with workers.joined(cluster[0], driver_on("cpu")) as connection:
        with pytest.raises(locas.LocasError, match="A worker failed: division by zero"):
            list(connection.map([lambda: 1 / 0]))
        with pytest.raises(locas.LocasError, match=r"A worker failed: .* died"):
            list(connection.map([lambda: os._exit(1)]))


@pytest.mark.slow
def test_a_cuda_driver_needs_a_gpu_and_a_worker_holds_its_own_between_jobs(cluster, bare_workers):
    def where():
        return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]

    with workers.joined(cluster[0], driver_on("cuda")) as connection:
        with pytest.raises(locas.LocasError, match="no node of the Ray cluster has one"):
            list(connection.map([where]))
        with ray_node(f"--address={cluster[0]}", gpus=1):  # Ray doesn't look for the GPU
            found = dict(connection.map([where] * 3))
            another_users = ray.remote(num_cpus=0, num_gpus=1)(where).remote()
            assert not ray.wait([another_users], timeout=2)[0]
            found[3] = dict(connection.map([where]))[0]
    assert found == dict.fromkeys(range(4), (found[0][0], "0"))


@pytest.mark.slow
def test_a_cluster_that_isnt_there_is_said_at_once(cli, docs, tiny_folder):
    assert "Can't join" in cli.error(
        "read", "far", docs, "--each", "-m", tiny_folder, "--ray", f"127.0.0.1:{free_port()}"
    )
