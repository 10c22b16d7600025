"""Which host a client uses, and what a host keeps. Most hosts here run in the test's process."""

import gc
import os
import shutil
import socket
import stat
import sys
import threading
import weakref
from contextlib import closing
from dataclasses import asdict, replace
from itertools import zip_longest
from pathlib import Path

import psutil
import pytest
import tiny
import torch
from served import eventually, has_ended

from locas.backbone.backbone import Backbone
from locas.backbone.loading import load_pretrained
from locas.resident import client, identity, sockets
from locas.resident.answerer import Answerer, LoadedBackbones, ServedBackbone
from locas.resident.host import Host
from locas.resident.messages import Declined, Request, receiver, send
from locas.retrieval.embeddings import EMBEDDER_SETTING
from locas.store.store import Store

pytestmark = pytest.mark.slow

ASK = ("ask", "notes", "Zebras?", "--max-tokens", "4")


def request(model=None, device=None, dtype=None, question="Zebras?", max_tokens=4):
    return Request(["notes"], question, model, device, dtype, max_tokens, 0.0, False, 60)


def resident_path():
    return sockets.socket_folder(Store()) / identity.resident_name()


@pytest.fixture
def answerer():
    """Of a host that `ask` takes for the resident process."""
    answerer, path = Answerer(Store(), LoadedBackbones()), resident_path()
    with closing(Host(sockets.listen(path), path, lambda: answerer)) as host:
        threading.Thread(target=host.serve, daemon=True).start()
        yield answerer


def test_a_memory_stays_open_until_it_changes(cli, notes, story, answerer):
    cli(*ASK)
    model = weakref.ref(answerer._opened[notes].model)
    memory = weakref.ref(model().memory)
    cli(*ASK)
    assert answerer._opened[notes].model is model()
    cli("forget", notes, story, "--yes")
    eventually(lambda: not answerer._opened)
    gc.collect()
    assert memory() is None


def test_a_backbone_is_loaded_again_when_its_folder_changes(cli, story, answerer):
    cli("read", "notes", story, "-m", tiny.save("model"))
    cli(*ASK)
    assert answerer.backbones.names() == [str(Path("model").resolve())]
    shutil.rmtree("model")
    assert "Can't find the model" in cli.error(*ASK)
    tiny.save("model", seed=1)
    assert "has other weights" in cli.error(*ASK)
    assert "is not a device" in cli.error(*ASK, "--device", "tpu")


def test_answers_that_take_turns_are_those_given_alone(cli, notes, tiny_folder):
    cli("read", "other", "-", "-m", tiny_folder, stdin=tiny.SEQUEL)
    answerer = Answerer(Store(), LoadedBackbones())
    asked = [request(question=each, max_tokens=12) for each in ("Zebras?", "Who is the keeper?")]
    asked.append(replace(asked[0], names=["other"]))
    alone, together = [[] for _ in asked], [[] for _ in asked]
    for each, events in zip(asked, alone, strict=True):
        list(answerer.answer(each, events.append))
    list(zip_longest(*map(answerer.answer, asked, [each.append for each in together])))
    assert [each[-1] for each in together] == [each[-1] for each in alone]
    assert len({each[-1]["result"]["answer"] for each in alone}) == 3


def test_each_client_is_warned_of_a_search_model_that_is_missing(
    cli, notes, encoders, answerer, tmp_path
):
    Store().folder(notes).catalogue.corpus.set_setting(EMBEDDER_SETTING, str(tmp_path / "gone"))
    for _ in range(2):
        assert cli(*ASK).stderr.count("Search goes on by keywords alone.") == 1
    assert answerer.backbones.names()


def test_a_device_that_is_full_is_reported_as_in_the_commands_own_process(
    cli, notes, answerer, monkeypatch
):
    monkeypatch.setattr(answerer.backbones, "load", lambda *_: torch.empty(2**60, dtype=torch.int8))
    assert "ran out of memory" in cli.error(*ASK)


def test_a_server_declines_another_model_device_or_dtype(notes, tiny_folder, other_folder):
    backbone = Backbone(*load_pretrained(tiny_folder, None, "float32"))
    answerer = Answerer(Store(), ServedBackbone(backbone, None, "float32"))
    for fitting in (request(), request(tiny_folder, backbone.device.type, "float32")):
        assert list(answerer.answer(fitting, lambda _: None))
    for other in (request(other_folder), request(device="cuda:9"), request(dtype="int8")):
        with pytest.raises(Declined):
            next(answerer.answer(other, lambda _: None))


def test_a_killed_or_suspended_server_is_passed_over(cli, notes, answerer, monkeypatch):
    killed, suspended = (resident_path().with_name(f"{identity.server_name()}-{n}") for n in "01")
    sockets.listen(killed).close()
    monkeypatch.setattr(sockets, "TIMEOUT_SECONDS", 2.0)
    with sockets.listen(suspended) as listener:
        cli(*ASK)
        with listener.accept()[0] as connection:
            assert connection.recv(1) == b""  # it was never sent the question
    assert answerer.backbones.names()
    assert not killed.exists()


def test_the_process_holds_nothing_of_its_callers_and_can_be_stopped(cli, notes):
    with Path("held").open("w") as held:
        os.set_inheritable(held.fileno(), True)
        connection = client._start_resident(path := resident_path())
    with connection:
        process = psutil.Process(pid := receiver(connection)()["pid"])
        assert not process.open_files()
        assert (os.getsid(pid), process.cwd()) == (pid, str(path.parent))
        assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o700, 0o600]
        assert cli.json("resident", "--stop") == {"processes": [], "stopped": [pid]}
        eventually(lambda: has_ended(pid))
    assert cli("resident").stdout == "No resident process is running.\n"


def test_ctrl_c_ends_a_process_that_is_still_loading(notes):
    Path("stalling").mkdir()
    Path("stalling/torch.py").write_text("import time; time.sleep(120)")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend("stalling")
        connection = client._start_resident(resident_path())
    with connection:
        pid = receiver(connection)()["pid"]
        send(connection, {"request": asdict(request())})
    eventually(lambda: has_ended(pid))


@pytest.mark.parametrize("reason", ["flag", "variable", "windows", "link", "owner", "no start"])
def test_the_command_answers_by_itself_where_it_can_have_no_host(
    cli, notes, home, monkeypatch, reason
):
    expected, flags = cli(*ASK, "--no-resident").stdout, []
    with monkeypatch.context() as patch:
        if reason == "flag":
            flags = ["--no-resident"]
        elif reason == "variable":
            patch.setenv("LOCAS_NO_RESIDENT", "1")
        elif reason == "windows":
            patch.delattr(socket, "AF_UNIX")
        elif reason == "link":
            Path("elsewhere").mkdir()
            (home / "sockets").symlink_to(Path("elsewhere").absolute())
        elif reason == "owner":
            patch.setattr(os, "geteuid", lambda: home.stat().st_uid + 1)
        else:
            patch.setattr(sys, "executable", shutil.which("false"))
        assert cli(*ASK, *flags).stdout == expected
    assert cli.json("resident")["processes"] == []
    assert not list(Path().glob("elsewhere/*"))


def test_a_folder_that_others_could_enter_is_closed(home):
    (home / "sockets").mkdir(parents=True)
    (home / "sockets").chmod(0o777)
    assert stat.S_IMODE(sockets.socket_folder(Store()).stat().st_mode) == 0o700


def test_another_users_socket_is_refused(monkeypatch):
    if sys.platform != "linux":
        pytest.skip("Only Linux says who is at the other end.")
    with sockets.listen(path := resident_path()), monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
        with pytest.raises(PermissionError):
            sockets.connect(path)
    path.unlink()


def test_a_hosts_name_changes_with_its_code_and_environment(monkeypatch):
    def names():
        return identity.server_name(), identity.resident_name()

    def changed(change):
        before = names()
        change()
        return [old != new for old, new in zip(before, names(), strict=True)]

    copy = shutil.copytree(identity.PACKAGE, Path("copy").absolute())
    assert changed(lambda: monkeypatch.setattr(identity, "PACKAGE", copy)) == [True, True]
    assert changed((copy / "errors.py").touch) == [True, True]
    assert changed(lambda: monkeypatch.setattr("locas.__version__", "9")) == [True, True]
    assert changed(lambda: monkeypatch.delenv("LOCAS_RETRIEVER")) == [True, True]
    assert changed(lambda: monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")) == [False, True]
    assert changed(lambda: monkeypatch.setenv("LOCAS_KEEP_ALIVE", "7")) == [False, False]
    assert changed(lambda: monkeypatch.chdir(copy)) == [False, False]
    assert changed(lambda: monkeypatch.setenv("HF_HOME", "models")) == [False, True]
    assert changed(lambda: monkeypatch.chdir("..")) == [False, True]


def test_a_bad_time_to_stay_loaded_is_refused(cli, monkeypatch):
    monkeypatch.setenv("LOCAS_KEEP_ALIVE", "soon")
    assert "LOCAS_KEEP_ALIVE" in cli.error(*ASK)
