"""OpenAI's Responses API, with text, function calls and structured output, whole or streamed."""

from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field, ValidationError

from locas.generate.tools import Message, ToolCall
from locas.server.access import Caller
from locas.server.errors import RESPONSES, ApiError
from locas.server.replying import STREAMABLE, Exchange, call_id, event, respond
from locas.server.response_store import ResponseStore, StoredResponse, sources_of
from locas.server.schemas import (
    ChatOptions,
    Function,
    FunctionCall,
    Json,
    JsonSchema,
    Limit,
    Part,
    ResponseFormat,
    text_of,
)
from locas.text.records import ROLES

router = APIRouter(prefix="/v1/responses", responses=RESPONSES)


class Item(BaseModel):
    """A message, a function call or a call's output, by `type`."""

    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[Part] | None = None
    call_id: str = ""
    name: str | None = None
    arguments: str = "{}"
    output: str | list[Part] = ""


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None


class TextOptions(BaseModel):
    format: TextFormat | None = None


class ResponseRequest(ChatOptions):
    input: str | Annotated[list[Item], Field(max_length=4096)]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = Field(None, description="Keep it in RAM, to be continued. Default: true.")
    max_output_tokens: Limit = None
    tools: list[Json] | None = Field(None, max_length=128, description="Only functions are used.")
    text: TextOptions | None = None
    include: list[str] | None = None
    metadata: dict[str, str] | None = None
    conversation: None = Field(None, description="Not supported. Use previous_response_id.")

    def messages(self) -> list[Message]:
        items = [Item(content=self.input)] if isinstance(self.input, str) else self.input
        messages: list[Message] = []
        for item in items:
            if item.type == "message":
                messages.append(
                    {"role": ROLES[item.role], "content": text_of(item.content, "input")}
                )
            elif item.type == "function_call_output":
                content = text_of(item.output, "input")
                messages.append({"role": "tool", "content": content, "tool_call_id": item.call_id})
            elif item.type == "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": ""})
                call = FunctionCall(name=item.name or "", arguments=item.arguments)
                messages[-1].setdefault("tool_calls", []).append(call.for_template(item.call_id))
        return messages

    def functions(self) -> list[Function]:
        given = (tool for tool in self.tools or () if tool.get("type") == "function")
        try:
            return list(map(Function.model_validate, given))
        except ValidationError as error:
            first = error.errors()[0]
            message = f"A function's {first['loc'][0]}: {first['msg']}."
            raise ApiError(400, message, param="tools") from error


@router.post("", responses=STREAMABLE)
async def create(body: ResponseRequest, caller: Caller, request: Request) -> Response:
    """Respond to an input, with retrieval, as a chat completion does."""
    exchange = _Response(body, caller, request)
    return await respond(exchange, caller, request, body.model, body.stream)


@router.get("/{id}")
def retrieve(id: str, caller: Caller, request: Request) -> Json:
    store: ResponseStore = request.app.state.responses
    return store.get(id, caller).response


@router.delete("/{id}")
def delete(id: str, caller: Caller, request: Request) -> Json:
    retrieve(id, caller, request)
    request.app.state.responses.remove(id)
    return {"id": id, "object": "response", "deleted": True}


class _Response(Exchange):
    def __init__(self, body: ResponseRequest, caller: Caller, request: Request) -> None:
        super().__init__(request)
        self._body, self._caller, self._sequence = body, caller, count()
        self._store: ResponseStore = request.app.state.responses
        self._output: list[Json] = []

    def begin(self, memory: str | None) -> None:
        body, previous = self._body, self._body.previous_response_id
        earlier = self._store.get(previous, self._caller).messages if previous else ()
        self._messages, self._memory = [*earlier, *body.messages()], memory
        self._sources = sources_of(self._caller, memory)
        system = [{"role": "system", "content": body.instructions}] if body.instructions else []
        given = body.text.format if body.text else None
        format = ResponseFormat(type=given.type, json_schema=given) if given else None
        chat = body.chat_of([*system, *self._messages], body.functions(), format)
        scored = "message.output_text.logprobs" in (body.include or ())
        logprobs = body.top_logprobs or 0 if scored else None
        sampling = body.sampling(body.max_output_tokens, logprobs, chat.is_json)
        self.begin_chat(memory, body, chat, sampling)

    def result(self) -> Json:
        *_, last = self._run()
        response: Json = last["response"]
        return response

    def events(self) -> Iterator[str]:
        return map(self._numbered, self._run())

    def failure(self, error: ApiError) -> str:
        detail = {"code": "server_error", "message": error.problem.error.message}
        return self._numbered(_event("failed", response=self._response("failed", error=detail)))

    def _numbered(self, data: Json) -> str:
        return event({**data, "sequence_number": next(self._sequence)}, data["type"])

    def _run(self) -> Iterator[Json]:
        (reply,) = self.replies
        yield _event("created", response=self._response("in_progress"))
        yield _event("in_progress", response=self._response("in_progress"))
        yield from self._message()
        for call in reply.calls:
            yield from self._call(call)
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.reply_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": self.prompt_tokens + self.reply_tokens,
        }
        details = {"reason": "max_output_tokens"} if self._status == "incomplete" else None
        self.extra["shortened"] = reply.shortened
        response = self._response(self._status, usage=usage, incomplete_details=details)
        if response["store"]:
            said = ResponseRequest.model_validate({"model": "", "input": self._output}).messages()
            messages, owner = [*self._messages, *said], self._caller.key.sha256
            self._store.add(StoredResponse(response, messages, owner, self._memory, self._sources))
        yield _event(self._status, response=response)

    def _message(self) -> Iterator[Json]:
        """The events of the reply's text. A reply that only calls functions has none."""
        (reply,) = self.replies
        item: Json = {"id": f"msg_{self.id}", "type": "message", "role": "assistant"}
        at: Json = {"item_id": item["id"], "output_index": 0, "content_index": 0}
        part: Json = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        begun = {**item, "status": "in_progress", "content": []}
        opening = [
            _event("output_item.added", output_index=0, item=begun),
            _event("content_part.added", **at, part=part),
        ]
        text, logprobs = "", list[Json]()
        for piece in self.pieces(reply):
            yield from () if text else opening
            new = self.chat_logprobs(reply.take_logprobs())
            text, logprobs = text + piece, logprobs + new
            yield _event("output_text.delta", **at, delta=piece, logprobs=new)
        if reply.calls and not text:
            return
        yield from () if text else opening
        grounding, footer = self.grounding(reply)
        self.extra |= {"citations": grounding["citations"], "grounding": grounding["status"]}
        names = dict.fromkeys(each["source"] for each in grounding["citations"])
        cited = [
            {"type": "file_citation", "file_id": name, "filename": name, "index": len(text)}
            for name in names
        ]
        if footer:
            yield _event("output_text.delta", **at, delta=footer, logprobs=[])
        for n, each in enumerate(cited):
            yield _event("output_text.annotation.added", **at, annotation_index=n, annotation=each)
        text += footer
        part = {**part, "text": text, "logprobs": logprobs, "annotations": cited}
        self._output.append({**item, "status": self._status, "content": [part]})
        yield _event("output_text.done", **at, text=text, logprobs=logprobs)
        yield _event("content_part.done", **at, part=part)
        yield _event("output_item.done", output_index=0, item=self._output[0])

    def _call(self, call: ToolCall) -> Iterator[Json]:
        id, index = call_id(), len(self._output)
        item = {"id": f"fc_{id}", "type": "function_call", "call_id": id, **call._asdict()}
        at: Json = {"item_id": item["id"], "output_index": index}
        begun = {**item, "arguments": "", "status": "in_progress"}
        self._output.append({**item, "status": "completed"})
        yield _event("output_item.added", output_index=index, item=begun)
        yield _event("function_call_arguments.delta", **at, delta=call.arguments)
        yield _event("function_call_arguments.done", **at, **call._asdict())
        yield _event("output_item.done", output_index=index, item=self._output[-1])

    @property
    def _status(self) -> str:
        return "incomplete" if self.replies[0].finish_reason == "length" else "completed"

    def _response(self, status: str, **fields: Any) -> Json:
        body = self._body
        echoed = {"model", "instructions", "max_output_tokens", "previous_response_id", "top_p"}
        format = body.text.format if body.text else None
        shown = format.model_dump(by_alias=True, exclude_none=True) if format else {"type": "text"}
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": int(self.created),
            "status": status,
            "output": list(self._output),
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **body.model_dump(include=echoed),
            "temperature": body.temperature or 0.0,
            "metadata": body.metadata or {},
            "store": body.store is not False,
            "text": {"format": shown},
            "tools": [{"type": "function", **each.model_dump()} for each in body.functions()],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            **self.extra,
            **fields,
        }


def _event(name: str, /, **fields: Any) -> Json:
    return {"type": f"response.{name}", **fields}
