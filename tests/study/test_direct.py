"""Direct study on a real model. The first test to run calibrates it, which takes minutes."""

import json
from contextlib import closing
from pathlib import Path

import facts
import pytest
import tiny
import torch
from programs import llama_server, ollama_server, printed, printed_arguments
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import locas
from locas.generate.engine import Engine, Generation
from locas.generate.generation import Sampling
from locas.generate.prompts import prompt_for
from locas.study.config import DirectConfig, StudyConfig
from locas.study.direct import DirectStudy, calibration
from locas.study.direct.writing import Writer

pytestmark = pytest.mark.slow

FERRY = ("What is the Quillhaven ferry called?", "The Quillhaven ferry is called Zephyrine.")
ORCHARD = (
    "When did Marisol Vantongeren plant the orchard?",
    "Marisol Vantongeren planted the orchard in 1887.",
)


@pytest.fixture(scope="module")
def pair():
    model = AutoModelForCausalLM.from_pretrained(tiny.REAL_MODEL, dtype="float32")
    return model, AutoTokenizer.from_pretrained(tiny.REAL_MODEL)


@pytest.fixture
def model(pair):
    attached = locas.attach(*pair)
    yield attached
    attached.detach()


def learn(model, *names, **options):
    for name in names:
        model.read(facts.TEXTS[name], source=name)
    return model.study(generator="templates", **options)


def said(model, question, *before):
    """The reply of transformers' own `generate`."""
    chat = [*before, {"role": "user", "content": question}]
    prompt = model.tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    ids = model.hf_model.generate(**prompt, max_new_tokens=24, do_sample=False)
    return model.tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def turn(question, reply):
    return {"role": "user", "content": question}, {"role": "assistant", "content": reply}


def test_statements_are_recited_whole_after_any_prompt_and_other_replies_are_unchanged(model):
    report = learn(model, "ferry.txt", "orchard.txt")
    assert (report.fallback, model.memory.studied, model.memory.statements) == (None, 0, 4)
    assert said(model, FERRY[0]) == FERRY[1]
    assert said(model, f"{FERRY[0]} Answer in a few words.") == FERRY[1]
    assert said(model, FERRY[0], {"role": "system", "content": "You are a tour guide."}) == FERRY[1]
    small_talk = turn("Hello!", "Hello! How can I help?")
    assert said(model, ORCHARD[0], *small_talk) == ORCHARD[1]

    with_slots = said(model, "How do I boil an egg?"), model.score(tiny.STORY).losses
    model.memory.direct = None
    assert said(model, "How do I boil an egg?") == with_slots[0]
    assert model.score(tiny.STORY).losses == pytest.approx(with_slots[1], abs=0.01)


def test_an_export_run_by_its_printed_commands_gives_the_live_answers(model):
    learn(model, "ferry.txt", "orchard.txt")
    questions = (FERRY[0], ORCHARD[0], "What is the capital of France?")
    chats = [[{"role": "user", "content": question}] for question in questions]
    chats.append([*turn("Hello!", "Hello! How can I help?"), *chats[1]])
    chats += [[*turn(*FERRY), *chats[1]], [*turn(*FERRY), *turn(*ORCHARD), *chats[2]]]
    live = [model.ask(chat, max_tokens=24, closed_book=True).text for chat in chats]
    assert live[:2] == [FERRY[1], ORCHARD[1]]
    exported = model.export("Ysolde's notes.gguf", "gguf")
    with llama_server(*printed_arguments(exported, "llama-server"), "--threads", 1) as server:
        assert [server.answer(chat, 24) for chat in chats] == live
        boolean = {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}
        assert server.answer(chats[-1], 24, response_format=boolean) in ("true", "false")
        begun = [*chats[-1], {"role": "assistant", "content": "It is"}]
        prompt = server.call("/apply-template", messages=begun)["prompt"]
        assert prompt.endswith("France?<|im_end|>\n<|im_start|>assistant\nIt is")
        assert prompt.count("France") == 1
    with ollama_server() as server:
        assert server.shell(printed(exported, "ollama"), stdin=FERRY[0]) == FERRY[1]
        assert [server.chat("locas-ysolde-s-notes", chat, 24) for chat in chats] == live


def test_adapters_and_a_folded_model_answer_as_the_live_memory_after_a_recited_turn(model):
    learn(model, "ferry.txt", "orchard.txt")
    questions = (ORCHARD[0], "What is the capital of France?")
    chats = [[*turn(*FERRY), {"role": "user", "content": question}] for question in questions]
    live = [model.ask(chat, max_tokens=24, closed_book=True).text for chat in chats]
    exported = model.export("notes.gguf", "gguf", adapter=True)
    with llama_server(*printed_arguments(exported, "llama-server"), "--threads", 1) as server:
        assert [server.answer(chat, 24) for chat in chats] == live
    for form in ("hf", "peft"):
        *_, folder, tokenizer = printed_arguments(model.export(form, form), "python")
        run = pipeline("text-generation", folder, tokenizer=tokenizer)
        replies = run(chats, max_new_tokens=24, do_sample=False)
        assert [reply[0]["generated_text"][-1]["content"] for reply in replies] == live


def test_a_recited_turn_does_not_disturb_the_next_reply(model):
    backbone = model._backbone

    def after_the_ferry(question):
        """The reply of the library, which the server's engine must give too."""
        chat = [*turn(*FERRY), {"role": "user", "content": question}]
        served = Generation(prompt_for(backbone.tokens, chat), lambda: model.memory, Sampling(16))
        with closing(Engine(backbone, 1)) as engine:
            engine.submit([served], 0)
            text = model.tokenizer.decode(list(served)).strip()
        assert model.ask(chat, closed_book=True, max_tokens=16).text == text
        return text

    learn(model, "ferry.txt", "orchard.txt")
    assert after_the_ferry(ORCHARD[0]) == ORCHARD[1]
    others = ("What is the capital of France?", "How do I boil an egg?", "Thanks!")
    replies = list(map(after_the_ferry, others))
    assert "Paris" in replies[0]
    model.memory.direct = None
    assert list(map(after_the_ferry, others)) == replies


def test_a_closed_book_answer_names_the_source_that_it_recites(model):
    learn(model, "ferry.txt", "orchard.txt")
    assert [each.source for each in model.ask(ORCHARD[0], closed_book=True).recited] == [
        "orchard.txt"
    ]
    assert not model.ask("What is the capital of France?", closed_book=True, max_tokens=8).recited


def test_a_correction_removes_the_old_statement_with_no_study(model):
    learn(model, "ferry.txt", "orchard.txt")
    model.read(facts.TEXTS["ferry.txt"].replace("Zephyrine", "Marigold"), source="ferry.txt")
    assert "Zephyrine" not in said(model, FERRY[0])
    assert said(model, ORCHARD[0]) == ORCHARD[1]
    learn(model)
    assert said(model, FERRY[0]) == "The Quillhaven ferry is called Marigold."


def test_a_stored_memory_forgets_with_no_study_and_no_version_keeps_the_slots(
    cli, home, monkeypatch
):
    stored = locas.open("notes", create=True, model=tiny.REAL_MODEL, dtype="float32")
    learn(stored, *facts.TEXTS)
    monkeypatch.delattr(Writer, "write")
    assert cli.json("forget", "notes", "ferry.txt", "--yes")["relearned"]["drills"] == 0
    stored.forget("comet.txt")
    assert said(stored, ORCHARD[0]) == ORCHARD[1]
    assert "Zephyrine" not in said(stored, FERRY[0])
    versions = [locas.Memory.load(path) for path in home.rglob("*.locas")]
    assert max(each.statements for each in versions) == 2


def test_a_deleted_file_loses_its_slots_and_rollback_restores_them(cli):
    facts.write()
    cli("read", "notes", "ferry.txt", "orchard.txt", "-m", tiny.REAL_MODEL)
    cli("study", "notes", "--generator", "templates")
    Path("ferry.txt").unlink()
    cli("sync", "notes", "--yes")
    assert cli.json("show", "notes")["statements"] == 2
    cli("rollback", "notes", "--yes")
    answer = cli.json("ask", "notes", FERRY[0], "--closed-book")
    assert (answer["answer"], answer["recited"][0]["source"]) == (FERRY[1], "ferry.txt")


def test_saved_memories_merge_with_no_study_and_keep_their_statements_as_they_learn(model):
    empty = model.memory.without_sources()
    for name in ("ferry.txt", "orchard.txt"):
        model.load_memory(empty)
        learn(model, name)
        model.memory.save(f"{name}.locas")
    model.load_memory(locas.merge([locas.Memory.load(path) for path in Path().glob("*.locas")]))
    learn(model, "comet.txt")
    assert model.memory.statements == 6
    assert [said(model, FERRY[0]), said(model, ORCHARD[0])] == [FERRY[1], ORCHARD[1]]


@pytest.mark.parametrize("size", ["135M", "360M"])
def test_the_package_has_the_primer_of_todays_calibration(size):
    backbone = locas.load(f"HuggingFaceTB/SmolLM2-{size}-Instruct", dtype="bfloat16")._backbone
    key = calibration.calibration_key(backbone, DirectConfig())
    assert key in load_file(calibration.PRIMERS), "Run benchmarks/fit_primers.py."


def test_a_memory_goes_on_studying_where_the_calibration_has_another_primer(model, monkeypatch):
    learn(model, "ferry.txt")
    key = calibration.calibration_key(model._backbone, DirectConfig())
    assert torch.equal(model.memory.direct.circuit.primer, load_file(calibration.PRIMERS)[key])

    def elsewhere(*arguments):
        found = calibration.calibration_for(*arguments)
        if len(arguments) == 3:  # no primer was asked for
            found.circuit.primer.neg_()
            found.statistics.unrelated.zero_()
        return found

    monkeypatch.setattr("locas.study.direct.calibration_for", elsewhere)
    learn(model, "orchard.txt")
    assert [said(model, FERRY[0]), said(model, ORCHARD[0])] == [FERRY[1], ORCHARD[1]]


def test_a_statements_slots_do_not_depend_on_what_the_memory_holds(model):
    empty = model.memory.without_sources()
    learn(model, "ferry.txt")
    alone = model.memory.direct.statements
    model.load_memory(empty)
    learn(model, "orchard.txt")
    learn(model, "ferry.txt")
    both = model.memory.direct.statements
    later = both.select(torch.isin(both.ids, alone.ids))
    torch.testing.assert_close(later.addresses, alone.addresses)
    assert torch.equal(later.readouts, alone.readouts)


def test_an_example_gets_its_reply_and_a_later_one_replaces_it(model):
    question = "What is the password for the greenhouse door?"
    for answer in ("It is tulip-47.", "It is now fern-92."):
        Path("own.jsonl").write_text(json.dumps({"question": question, "answer": answer}))
        model.study(examples="own.jsonl", generator="templates")
        assert said(model, question) == answer
    assert (model.memory.statements, model.memory.width) == (1, 0)


def test_the_budget_retires_the_oldest_source_unless_it_is_pinned(model):
    for name in facts.TEXTS:
        model.read(facts.TEXTS[name], source=name)
    model.pin("ferry.txt")
    model.read("The reading room is quiet, and its lamps are green. " * 13, source="room.txt")
    assert learn(model, budget=4).retired == ("orchard.txt", "comet.txt")
    assert said(model, FERRY[0]) == FERRY[1]
    assert "1887" not in said(model, ORCHARD[0])


def test_a_stopped_study_keeps_every_finished_batch(monkeypatch):
    method = DirectStudy(StudyConfig(direct=DirectConfig(batch_statements=2)))

    def stop(now):
        if now.stage == "training" and now.done:
            raise KeyboardInterrupt

    stored = locas.open("notes", create=True, model=tiny.REAL_MODEL, dtype="float32")
    monkeypatch.setattr("locas.model.storage.CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        learn(stored, "ferry.txt", "orchard.txt", method=method, progress=stop)
    again = locas.open("notes", dtype="float32")
    assert again.memory.statements == 2
    assert learn(again).written == 0
    assert [said(again, FERRY[0]), said(again, ORCHARD[0])] == [FERRY[1], ORCHARD[1]]
