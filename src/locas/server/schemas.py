"""The request bodies of the completion routes. Fields that aren't listed here are ignored."""

import json
import sys
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from locas.errors import require_text
from locas.generate import tools
from locas.generate.generation import Sampling
from locas.server.citations import without_footer
from locas.server.errors import ApiError
from locas.server.runtime.chats import Chat
from locas.text.records import ROLES

DEFAULT_MAX_TOKENS = 512

Json = dict[str, Any]
Stop = Annotated[str, Field(max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=20)]
Limit = Annotated[int | None, Field(ge=0, description="Clamped to the server's limit.")]


class Part(BaseModel):
    type: str
    text: str = ""


def text_of(content: str | Sequence[Part] | None, param: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    for part in content:
        if part.type not in ("text", "input_text", "output_text", "refusal"):
            raise ApiError(400, f"Only text is supported, and not {part.type!r}.", param=param)
    return "\n".join(part.text for part in content)


class FunctionCall(BaseModel):
    name: str
    arguments: str | Json = "{}"

    def for_template(self, id: str) -> Json:
        """Templates take arguments as an object. A client may resend text that isn't one."""
        arguments: object = self.arguments
        try:
            arguments = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            arguments = {"arguments": arguments}
        function = {"name": self.name, "arguments": arguments}
        return {"id": id, "type": "function", "function": function}


class ToolCall(BaseModel):
    id: str = ""
    function: FunctionCall


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part] | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> tools.Message:
        message = {
            "role": ROLES.get(self.role, "tool"),
            "content": text_of(self.content, "messages"),
        }
        if message["role"] == "tool":
            return {**message, "tool_call_id": self.tool_call_id or ""}
        if self.tool_calls:
            calls = [call.function.for_template(call.id) for call in self.tool_calls]
            return {**message, "tool_calls": calls}
        return message


class Function(BaseModel):
    name: str = Field(pattern=r"^[\w.:/-]{1,128}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def tool(self) -> tools.Tool:
        none = {"type": "object", "properties": {}, "additionalProperties": False}
        parameters = self.parameters or none
        return tools.Tool(self.name, self.description or "", parameters, bool(self.strict))


class Tool(BaseModel):
    type: str = "function"
    function: Function | None = Field(None, description="Other kinds of tool are ignored.")


class JsonSchema(BaseModel):
    schema_: Json | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class SampledRequest(BaseModel):
    """The fields of every route that generates."""

    model: str = Field(description="A memory's name, or the backbone's for no memory.")
    temperature: float | None = Field(None, ge=0, le=2, description="Default: 0.")
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: int | None = None
    stream: bool | None = None

    def sampling(
        self, max_tokens: int | None, logprobs: int | None, is_json: bool = False
    ) -> Sampling:
        """JSON is of no use when it is cut short, so its default is the server's limit."""
        default = sys.maxsize if is_json else DEFAULT_MAX_TOKENS
        return Sampling(
            default if max_tokens is None else max_tokens,
            self.temperature or 0.0,
            1.0 if self.top_p is None else self.top_p,
            max(0, self.top_k or 0),
            self.presence_penalty or 0.0,
            self.frequency_penalty or 0.0,
            self.seed,
            logprobs,
        )


class ChatOptions(SampledRequest):
    """The fields that chat completions and responses share."""

    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    top_logprobs: TopLogprobs | None = None
    user: Any = Field(None, description="The end user. Users never share a chat's KV cache.")
    closed_book: bool = Field(False, description="Answer from the weights alone.")
    learn: bool | None = Field(None, description="Default: whether the server has --learn.")
    cite: bool | None = Field(
        None, description="End the text with its citations. Default: true, unless --no-cite."
    )

    def chat_of(
        self,
        messages: list[tools.Message],
        functions: list[Function],
        format: ResponseFormat | None,
    ) -> Chat:
        for reply in (each for each in messages if each["role"] == "assistant"):
            reply["content"] = without_footer(reply["content"])
        offered, required = self._chosen([function.tool() for function in functions])
        given = (format and format.json_schema) or JsonSchema(schema=None, strict=None)
        schema = None
        if format and format.type != "text":
            schema = {"type": "object"} if format.type == "json_object" else given.schema_
            if schema is None:
                raise ApiError(400, "The format json_schema needs a schema.", param="schema")
        every = [messages, schema, [tool.for_template() for tool in offered]]
        require_text("The request", json.dumps(every, ensure_ascii=False))
        if not any(each["content"].strip() or "tool_calls" in each for each in messages):
            raise ApiError(400, "The question is empty.")
        parallel = self.parallel_tool_calls is not False and not isinstance(self.tool_choice, dict)
        strict = bool(given.strict)
        return Chat(messages, self.closed_book, schema, strict, offered, required, parallel)

    def _chosen(self, offered: list[tools.Tool]) -> tuple[list[tools.Tool], bool]:
        """The tools that `tool_choice` allows, and whether one must be called."""
        required = self.tool_choice == "required"
        match self.tool_choice:
            case "none":
                offered = []
            case {"function": {"name": name}} | {"name": name}:
                offered, required = [tool for tool in offered if tool.name == name], True
            case dict():
                raise ApiError(400, "Only a function can be chosen.", param="tool_choice")
        if required and not offered:
            raise ApiError(400, "tool_choice needs a function from `tools`.", param="tool_choice")
        return offered, required


class BaseRequest(SampledRequest):
    """The fields that chat and text completions share."""

    max_tokens: Limit = None
    max_completion_tokens: Limit = None
    n: int | None = Field(None, ge=1, le=8)
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    stream_options: StreamOptions | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class ChatRequest(BaseRequest, ChatOptions):
    messages: list[Message] = Field(min_length=1, max_length=4096)
    tools: list[Tool] | None = Field(None, max_length=128)
    response_format: ResponseFormat | None = None
    logprobs: bool | None = None

    def chat(self) -> Chat:
        functions = [tool.function for tool in self.tools or () if tool.function]
        messages = [message.for_template() for message in self.messages]
        return self.chat_of(messages, functions, self.response_format)


class CompletionRequest(BaseRequest):
    prompt: str | Annotated[list[str] | list[int] | list[list[int]], Field(min_length=1)]
    echo: bool | None = None
    logprobs: TopLogprobs | bool | None = None

    @property
    def prompts(self) -> list[str | list[int]]:
        """Each prompt, as text or as token ids."""
        prompt: Any = self.prompt
        return [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
