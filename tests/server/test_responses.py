import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

pytestmark = pytest.mark.slow


class Lamp(BaseModel):
    lit: bool


TOOL = {"type": "function", "name": "lamp", "parameters": Lamp.model_json_schema(), "strict": False}


def create(server, input, **options):
    options = {"model": "notes", "max_output_tokens": 12, **options}
    return server.openai.responses.create(input=input, **options)


def checked_events(stream):
    """The client doesn't validate what it receives, so this does, against the client's types."""
    events = [TypeAdapter(ResponseStreamEvent).validate_python(each.to_dict()) for each in stream]
    assert [each.sequence_number for each in events] == list(range(len(events)))
    return events


def test_a_response_is_the_chat_completion_whole_or_streamed(server):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    chat = server.openai.chat.completions.create(model="notes", messages=messages, max_tokens=12)
    whole = Response.model_validate(create(server, "Why?", instructions="Be brief.").to_dict())
    assert whole.output_text == chat.choices[0].message.content
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (chat.usage.prompt_tokens, 12)

    messages[1]["content"] = [{"type": "input_text", "text": "Why?"}]
    events = checked_events(create(server, messages, stream=True))
    assert list(dict.fromkeys(each.type.removeprefix("response.") for each in events)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "incomplete"),
    ]
    streamed = "".join(each.delta for each in events if each.type.endswith("delta"))
    assert streamed == events[-1].response.output_text == whole.output_text


def test_structured_output_parses(server):
    request = {"model": "notes", "input": "Is it lit?", "text_format": Lamp}
    parsed = server.openai.responses.parse(**request).output_parsed
    with server.openai.responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == parsed
    assert isinstance(parsed, Lamp)


def test_a_function_call_is_continued_by_id_or_by_resending(server):
    options = {"tools": [TOOL, {"type": "web_search"}], "max_output_tokens": 80}
    events = checked_events(create(server, "Lit?", tool_choice="required", stream=True, **options))
    first = events[-1].response
    (call,) = first.output
    assert (call.name, first.status) == ("lamp", "completed")
    assert Lamp.model_validate_json(call.arguments)
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "It is."}
    by_id = create(server, [output], previous_response_id=first.id)
    resent = create(server, [{"role": "user", "content": "Lit?"}, call, output])
    assert by_id.output_text == resent.output_text
    uncached = {"exclude": {"input_tokens_details"}}  # the second reuses the first's KV cache
    assert by_id.usage.model_dump(**uncached) == resent.usage.model_dump(**uncached)
    assert by_id.usage.input_tokens > create(server, "Lit?").usage.input_tokens + 30


def test_a_stored_response_goes_when_it_is_deleted_or_a_source_is_forgotten(server):
    (job,) = server("POST", "/notes/sources", json={"text": "灯塔很高。"})["jobs"]
    deleted, forgotten = create(server, "Why?"), create(server, "How?")
    unstored = create(server, "When?", store=False)
    server.openai.responses.delete(deleted.id)
    assert server.openai.responses.retrieve(forgotten.id) == forgotten
    for response in (deleted, unstored, forgotten):
        if response is forgotten:
            server("DELETE", f"/notes/sources/{job['id']}")
        with pytest.raises(openai.NotFoundError, match="whole chat"):
            create(server, "And?", previous_response_id=response.id)


@pytest.mark.parametrize(
    ("input", "options", "words"),
    [
        ([], {}, "empty"),
        ([{"role": "user", "content": [{"type": "input_image"}]}], {}, "Only text"),
        ("Why?", {"tools": [{"type": "function"}]}, "name"),
        ("Why?", {"conversation": "conv_1"}, "conversation"),
    ],
)
def test_bad_input_is_refused(server, input, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        create(server, input, **options)
