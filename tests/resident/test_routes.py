"""`locas ask` behaves alike in its own process, by a resident process and through the server."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import facts
import psutil
import pytest
import tiny
from click.testing import CliRunner
from served import eventually, has_ended, serving

import locas
from locas.cli import main
from locas.model.disk_storage import DiskStorage
from locas.resident import client
from locas.resident.identity import resident_name
from locas.resident.sockets import socket_folder
from locas.store.keys import Keys
from locas.store.store import Store

pytestmark = pytest.mark.slow

BRIEF = ("--max-tokens", "6")
ENDLESS = ("--max-tokens", "1000000", "--closed-book")


def outcome(*arguments, stdin=None):
    done = CliRunner().invoke(main, ["ask", *arguments], input=stdin, catch_exceptions=False)
    return done.exit_code, done.stdout, done.stderr


def as_in_its_own_process(*arguments, stdin=None):
    found = outcome(*arguments, *BRIEF, stdin=stdin)
    assert found == outcome(*arguments, *BRIEF, "--no-resident", stdin=stdin)
    return found


def shell(*arguments, python=()):
    command = [sys.executable, *python, "-m", "locas", "ask", *arguments]
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job ignores Ctrl-C, and its children would too.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def pids(cli, kind="resident"):
    return [each["pid"] for each in cli.json("resident")["processes"] if each["kind"] == kind]


@pytest.fixture
def model(cli):
    """The backbone of the memories a, b and c. It never ends an answer."""
    endless = tiny.model(tie_word_embeddings=False)
    endless.lm_head.weight.data[endless.config.eos_token_id] = 0
    endless.save_pretrained("model")
    tiny.tokenizer(chat=True).save_pretrained("model")
    for name, file in zip("abc", facts.write(), strict=True):
        cli("read", name, file, "-m", "model")
    return str(Path("model").resolve())


@pytest.fixture
def home(home, monkeypatch):
    """Its path is too long for a socket's address."""
    monkeypatch.setenv("LOCAS_HOME", str(home := home.with_name("home" * 30)))
    return home


def check_answers(cli, model, *options):
    """Each kind of output and error, and each way in which a memory changes."""

    def same(*arguments, stdin=None):
        return as_in_its_own_process(*arguments, *options, stdin=stdin)

    assert "weights alone" in same("a", "Zebras?")[2]
    assert "Vantonger" in same("b", "-", "--json", stdin="Who planted the orchard?\n")[1]
    assert same("a", "b", "c", "Who planted the orchard?")[2].startswith("Asking b.")
    assert same("a", "b", "c", "Zebras?")[2].startswith("Asking")
    assert same("a", "Zebras?", "-m", os.path.relpath(model), "--device", "cpu")[0] == 0
    assert "tokens long" in same("a", "Zebras? " * 9000)[2]
    assert "not valid Unicode" in same("a", "-", stdin=b"caf\xe9?")[2]
    assert "temperature" in same("a", "Zebras?", "--temperature", "nan")[2]

    question = ("c", "Who keeps the Skerrow Light?", "--json")
    Path("story.txt").write_text(tiny.STORY[:1000], encoding="utf-8")
    before = same(*question, "--closed-book")
    with (storage := DiskStorage("c")).writing():  # a read changes too little to alter the answer
        memory = storage.current()
        storage.commit(replace(memory, values=memory.values + 100), "edit")
    assert (edited := same(*question, "--closed-book")) != before
    cli("rm", "c", "--yes")
    assert "no memory named c" in same(*question)[2]
    cli("read", "c", "comet.txt", "-m", model)
    assert same(*question, "--closed-book") == before != edited
    cli("read", "c", "story.txt")
    assert "story.txt" in same(*question)[1]
    cli("forget", "c", "story.txt", "--yes")
    assert "story.txt" not in same(*question)[1]


def check_shell(*options):
    """The client's imports, a client that has stopped reading, and Ctrl-C."""
    with shell("a", "Zebras?", *BRIEF, *options, python=["-X", "importtime"]) as timed:
        imported = {line.split()[-1] for line in timed.communicate()[1].splitlines()}
    assert timed.returncode == 0
    assert "locas.resident.client" in imported
    slow = {"torch", "transformers", "openai", "numpy", "rich", "filelock", "sqlite3", "regex"}
    assert not imported & {*slow, "locas.evals"}

    with shell("a", "Zebras?", *ENDLESS, *options) as endless:
        try:
            assert endless.stdout.read(1)
            endless.send_signal(signal.SIGSTOP)
            assert as_in_its_own_process("a", "Zebras?", *options)[0] == 0
        finally:
            endless.send_signal(signal.SIGCONT)
            endless.send_signal(signal.SIGINT)
        assert endless.communicate(timeout=300)[1] == "\nStopped.\n"
    assert endless.returncode == 130


def test_a_resident_process_answers_until_it_is_replaced(cli, home, model, monkeypatch):
    with client._start_resident(socket_folder(Store()) / resident_name()):
        (killed,) = pids(cli)
        psutil.Process(killed).kill()  # which leaves its socket
        eventually(lambda: has_ended(killed))

    at_once = [shell("a", "Zebras?", *BRIEF) for _ in range(2)]
    printed = [each.communicate(timeout=300) for each in at_once]  # so no pipe is still held
    assert printed == [outcome("a", "Zebras?", *BRIEF, "--no-resident")[1:]] * 2
    (first,) = pids(cli)
    assert model in cli("resident").stdout

    check_answers(cli, model)
    check_shell()
    assert pids(cli) == [first]

    monkeypatch.setenv("TZ", "Pacific/Chatham")
    assert as_in_its_own_process("a", "Zebras?")[0] == 0
    (second,) = pids(cli)
    eventually(lambda: has_ended(first))
    assert not has_ended(second)
    shutil.rmtree(home)
    eventually(lambda: has_ended(second))


def test_a_server_answers_the_stores_owner_if_it_has_the_model(cli, home, model):
    _, key = Keys(Store()).add("ann", [])
    with serving(home, model, "--reply-tokens", "2", "--prompt-tokens", "8") as server:
        check_answers(cli, model, "--dtype", "float32")
        check_shell("--dtype", "float32")
        assert outcome("a", "Zebras?", *BRIEF) == outcome("a", "Zebras?", *BRIEF, "--dtype=float32")
        assert (pids(cli, "server"), pids(cli)) == ([server.process.pid], [])
        assert cli.json("resident", "--stop")["stopped"] == []
        assert server.http.get("/v1/memories/a").status_code == 401
        assert server.using(key).http.get("/v1/memories/a").status_code == 404

        assert as_in_its_own_process("a", "Zebras?", "--dtype", "bfloat16")[0] == 0
        (resident,) = pids(cli)
        assert outcome("a", "Zebras?", *BRIEF, "--dtype", "bfloat16", "--keep-alive", "1")[0] == 0
        eventually(lambda: has_ended(resident))

        with shell("a", "Zebras?", *ENDLESS) as endless:
            assert endless.stdout.read(1)
            server.process.kill()
            assert "ended before the answer did" in endless.communicate()[1]
        assert endless.returncode == 1


def test_a_memory_may_name_its_model_by_a_relative_path(cli):
    tiny.save("model")
    memory = locas.load("model").memory
    replace(memory, model="./model").save("notes.locas")
    cli("load", "notes", "notes.locas")
    code, *_ = as_in_its_own_process("notes", "Who?")
    assert code == 0
    assert pids(cli)
