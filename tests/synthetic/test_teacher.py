"""The teacher's client, against a scripted server and against the real llama.cpp."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import facts
import openai
import pytest
import tiny
from programs import llama_server

import locas
from locas import Excerpt, LocasError
from locas.backbone.backbone import Backbone
from locas.synthetic.base import QuestionConfig, new_generator
from locas.synthetic.endpoint import KEY_VARIABLE, RETRIES, Endpoint
from locas.synthetic.teacher import pairs_in

FERRY = Excerpt("ferry.txt", "line 1", facts.TEXTS["ferry.txt"])
THINKING = QuestionConfig.teacher_thinking_tokens


def says(content, finish_reason="stop", usage=None, **fields):
    choice = {"message": {"content": content, **fields}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": usage}, {}


def refuses(status, message, headers=None, **fields):
    return status, {"error": {"message": message, **fields}}, headers or {"Retry-After": "0.001"}


def teacher(server, model="large"):
    return Endpoint(server.url, QuestionConfig(teacher_model=model))


def generator(url, model=None, **options):
    config = QuestionConfig(teacher=url, teacher_model=model, **options)
    return new_generator(Backbone(tiny.model(), tiny.tokenizer()), config=config)


@pytest.fixture
def server():
    """A server that gives its `replies` in order, and records its `requests`."""
    replies, requests = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            requests.append(SimpleNamespace(body=sent, headers=self.headers, time=time.monotonic()))
            status, body, headers = replies.pop(0)
            kind = "text/html" if isinstance(body, str) else "application/json"
            self.send_response(status)
            for name, value in {"Content-Type": kind, **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        do_GET = do_POST

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{http.server_port}"
        yield SimpleNamespace(url=url, replies=replies, requests=requests)
        http.shutdown()
    assert replies == []


def test_what_the_source_doesnt_say_is_left_out(server):
    reply = "Q: What is the ferry called?\nA: Zephyrine\nQ: Who built the ferry?\nA: Noah"
    server.replies += [says(reply)]
    taught = generator(server.url, "large")
    asked = {drill.messages[0]["content"]: drill.reply for drill in taught.write(FERRY, 0, 1)}
    assert asked["What is the ferry called?"] == "The Quillhaven ferry is called Zephyrine."
    assert ("Who built the ferry?" in asked, taught.rejected) == (False, 1)


@pytest.mark.slow
def test_a_busy_server_is_left_alone_for_as_long_as_it_asks(server):
    server.replies += [refuses(429, "Slow down", {"Retry-After": "1"}), says("Yes")]
    assert teacher(server)("Hello", 10) == "Yes"
    assert server.requests[1].time - server.requests[0].time >= 1  # the client's own is 0.5


def test_parameters_that_a_reasoning_model_refuses_are_left_out_from_then_on(server):
    server.replies += [
        refuses(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead."),
        refuses(400, "Only the default value is supported.", param="temperature"),
        says("One"),
        says("Two"),
    ]
    ask = teacher(server)
    assert (ask("Hello", 10), ask("Hello", 20)) == ("One", "Two")
    messages = [{"role": "user", "content": "Hello"}]
    assert server.requests[-1].body == {
        "model": "large",
        "messages": messages,
        "max_completion_tokens": 20,
    }


def test_an_older_server_is_limited_by_max_tokens(server):
    detail = [{"type": "extra_forbidden", "loc": ["body", "max_completion_tokens"]}]
    server.replies += [(422, {"detail": detail}, {}), says("Yes")]
    assert teacher(server)("Hello", 10) == "Yes"
    assert server.requests[-1].body["max_tokens"] == 10
    assert "max_completion_tokens" not in server.requests[-1].body


@pytest.mark.parametrize(
    "cut_off",
    [
        says(None, "length"),
        says("<think>Q: Why?\nA: No", "length"),
        says("Q: Wh", "length", reasoning_content="Let me see."),
        says("Q: Wh", "length", usage={"completion_tokens_details": {"reasoning_tokens": 8}}),
    ],
)
def test_a_model_that_thinks_is_given_room(server, cut_off):
    parts = [{"type": "thinking", "thinking": []}, {"type": "text", "text": "Two"}]
    server.replies += [cut_off, says("<think>Hm.</think>One"), says(parts)]
    ask = teacher(server)
    assert (ask("Hello", 10), ask("Hello", 10)) == ("One", "Two")
    limits = [request.body["max_completion_tokens"] for request in server.requests]
    assert limits == [10, 10 + THINKING, 10 + THINKING]


@pytest.mark.parametrize(
    ("replies", "message"),
    [
        ([refuses(401, "sk-secret is wrong")], rf"401.*\[key\] is wrong.*{KEY_VARIABLE}"),
        ([refuses(404, "No model\n\x1b'large'")], "404 Not Found.*No model 'large'"),
        ([refuses(400, "The prompt is too long")], "The prompt is too long"),
        ([(403, "Blocked by the proxy", {})], "Blocked by the proxy"),
        ([refuses(500, "Out of memory")] * (RETRIES + 1), "500.*Out of memory"),
        ([says("", "length")] * 2, "thinking"),
        ([says(None)] * 3, "empty"),
        ([(200, "<h1>Welcome</h1>", {})], "not in OpenAI's form"),
        ([(200, {"choices": []}, {})], "not in OpenAI's form"),
    ],
)
def test_a_failure_is_one_message_with_the_servers_own_words(server, monkeypatch, replies, message):
    monkeypatch.setenv(KEY_VARIABLE, "sk-secret")
    server.replies += replies
    with pytest.raises(LocasError, match=message):
        teacher(server)("Hello", 10)


def test_a_wait_of_a_day_is_reported_and_not_waited_for(server):
    server.replies += [refuses(429, "Daily quota", {"Retry-After": "86400"})] * (RETRIES + 1)
    with pytest.raises(LocasError, match=r"Daily quota.*86400"):
        teacher(server)("Hello", 10)
    retries = RETRIES if openai.__version__.startswith("2.") else 0  # after its usual backoff
    assert len(server.requests) == 1 + retries
    server.replies.clear()


@pytest.mark.parametrize("key", ["", "ours"])
def test_only_the_teachers_own_key_is_sent(server, monkeypatch, key):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv(KEY_VARIABLE, key)
    server.replies += [(200, {"data": [{"id": "only"}]}, {}), says("Yes")]
    assert teacher(server, None)("Hello", 10) == "Yes"
    assert server.requests[-1].body["model"] == "only"
    for request in server.requests:
        assert request.headers["Authorization"] == (f"Bearer {key}" if key else None)
        assert "private" not in str(request.headers)


@pytest.mark.parametrize(("names", "message"), [("", "no models"), ("ab", "2 models, such as a")])
def test_a_model_must_be_named_unless_there_is_one(server, names, message):
    server.replies += [(200, {"data": [{"id": name} for name in names]}, {})]
    with pytest.raises(LocasError, match=f"{message}.*--teacher-model"):
        teacher(server, None)("Hello", 10)


@pytest.mark.parametrize("url", ["http://", "http://[", "http://host:port", "http://a:key@host"])
def test_a_bad_url_is_refused_before_any_request(url):
    with pytest.raises(LocasError, match="URL"):
        Endpoint(url, QuestionConfig())


@pytest.mark.parametrize(
    "reply",
    [
        "1. **Question:** Who?\n**Answer:** Ann",
        "<think>Q: Why?\nA: No</think>Q: Who?\nA: Ann",
        'Sure! ```json\n[{"question": "Who?", "answer": "Ann"}]\n```',
        'Here {as asked}:\n[{"question": "Who?", "answer": "Ann", "difficulty": "easy"}]',
        '[\n {\n  "answer": "Ann",\n  "id": 1,\n  "question": "Who?"\n }\n]',
        '{"pairs": [{"Q": "Who?", "tags": {"a": "b"}, "A": "Ann"}, {"Q": "Why?", "A": "Bec',
        '{"question": "Who?", "answer": "Ann",}',
    ],
)
def test_pairs_are_found_amid_prose(reply):
    assert pairs_in(reply) == [("Who?", "Ann")]


def test_json_lines_keep_their_numbers_and_escapes():
    reply = '{"a": 4.50, "q": "What does \\"Caf\\u00e9\\" cost?"}\n{"a": 212, "q": "How many?"}'
    assert pairs_in(reply) == [('What does "Café" cost?', "4.50"), ("How many?", "212")]


@pytest.mark.slow
def test_llama_server_teaches_and_its_refusals_are_quoted(monkeypatch):
    model = locas.attach(tiny.model(), tiny.tokenizer(chat=True))
    model.read(tiny.SEQUEL, window=64)
    # A grammar makes the random model write one pair, with the answer first and an extra key.
    pair = {"answer": "Zephyrine", "level": 1, "question": "What is the ferry called?"}
    grammar = f"root ::= {json.dumps(json.dumps(pair))}"
    arguments = ["-m", model.export("out.gguf", "gguf").path, "--jinja", "--grammar", grammar]
    with llama_server(*arguments, "--api-key", "right") as real:
        monkeypatch.setenv(KEY_VARIABLE, "right")
        drills = generator(real.url).write(FERRY, 0, 1)
        asked = {drill.messages[0]["content"]: drill.answer_span for drill in drills}
        assert asked[pair["question"]] == "Zephyrine"

        ask = teacher(real, None)
        assert 0 < len(ask("Hello", 4)) < len(ask("Hello", 200)) == len(json.dumps(pair))
        with pytest.raises(LocasError, match=r"400.*context"):
            ask(tiny.STORY * 3, 4)

        monkeypatch.setenv(KEY_VARIABLE, "wrong")
        with pytest.raises(LocasError, match=f"Invalid API Key.*{KEY_VARIABLE}"):
            teacher(real)("Hello", 4)
