"""What the routes that generate share: starting a chat, and sending a result or a stream."""

import asyncio
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from anyio import to_thread
from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from locas.generate.generation import Sampling
from locas.generate.logprobs import Logprob
from locas.retrieval.evidence import Evidence
from locas.server.access import Caller
from locas.server.citations import footer
from locas.server.errors import ApiError, to_api_error
from locas.server.metrics import Metrics
from locas.server.runtime.chats import Chat
from locas.server.runtime.replies import Reply
from locas.server.runtime.runtime import Runtime
from locas.server.schemas import ChatOptions, Json

STREAMABLE: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


class Exchange(ABC):
    """One request's replies, which a subclass formats as one `result` or as streamed `events`."""

    def __init__(self, request: Request) -> None:
        self.runtime: Runtime = request.app.state.runtime
        self._metrics: Metrics = request.app.state.metrics
        self._learns: bool = request.app.state.learn
        self._cites: bool = request.app.state.cite
        self._key: str = request.scope["locas.key"].sha256
        self._evidence = Evidence()
        self._on_reply: Callable[[str], None] | None = None
        self.id, self.created = secrets.token_hex(12), time.time()
        self.replies: Sequence[Reply] = ()
        self.prompt_tokens = 0
        self.extra: Json = {}  # the fields that Locas adds, and that are known before the reply

    @property
    def cached_tokens(self) -> int:
        return self.replies[0].generation.cached_tokens

    @abstractmethod
    def begin(self, memory: str | None) -> None:
        """Queue the replies."""

    @abstractmethod
    def result(self) -> Json: ...

    @abstractmethod
    def events(self) -> Iterator[str]:
        """The server-sent events."""

    @abstractmethod
    def failure(self, error: ApiError) -> str:
        """The events that end a stream which has failed."""

    def begin_chat(
        self,
        memory: str | None,
        options: ChatOptions,
        chat: Chat,
        sampling: Sampling,
        stops: Sequence[str] = (),
        count: int = 1,
    ) -> None:
        chat = replace(chat, user=(self._key, repr(options.user)))
        self.replies, self._evidence = self.runtime.chat(memory, chat, sampling, stops, count)
        self.prompt_tokens = len(self.replies[0].generation.prompt)
        self.extra = {"sources": list(map(asdict, self._evidence.excerpts)), "remembered": []}
        as_generated = chat.schema is not None or sampling.logprobs is not None
        self._cites = not as_generated and (self._cites if options.cite is None else options.cite)
        if memory is None:
            return
        self._on_reply = partial(self.runtime.background.record_reply, memory, list(chat.messages))
        # The input of a request for JSON is a program's data, and not what a user says.
        if self._learns and not chat.is_json if options.learn is None else options.learn:
            self.extra["remembered"] = self.runtime.remember(memory, list(chat.messages))

    def pieces(self, reply: Reply) -> Iterator[str]:
        for count, piece in enumerate(reply):
            if not count and reply is self.replies[0]:
                self._metrics.first_token.observe(time.time() - self.created)
            yield piece
        if self._on_reply:
            self._on_reply(reply.text)

    def grounding(self, reply: Reply) -> tuple[Json, str]:
        """A finished reply's `status` and `citations`, and what to append to its text."""
        with self.runtime.turns.serving():
            verdict = self._evidence.verdict(reply.text)
        fields = {"status": verdict.status, "citations": list(map(asdict, verdict.citations))}
        return fields, footer(verdict.citations) if self._cites and not reply.calls else ""

    @property
    def reply_tokens(self) -> int:
        return sum(reply.generation.taken for reply in self.replies)

    def token_text(self, token: int) -> str:
        """A token's text, or as in OpenAI's API its escaped bytes, if it splits a character."""
        content = self.runtime.token_bytes(token)
        try:
            return content.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)

    def chat_logprobs(self, logprobs: Sequence[Logprob]) -> list[Json]:
        def entry(token: int, value: float) -> Json:
            content = list(self.runtime.token_bytes(token))
            return {"token": self.token_text(token), "logprob": value, "bytes": content}

        return [
            {**entry(token, value), "top_logprobs": [entry(*each) for each in top]}
            for token, value, top in logprobs
        ]

    def close(self) -> None:
        """Remove the replies from the decode batch, finished or not, and count their tokens."""
        for reply in self.replies:
            reply.generation.cancel()
        self._metrics.tokens.labels("prompt").inc(self.prompt_tokens)
        self._metrics.tokens.labels("completion").inc(self.reply_tokens)


def call_id() -> str:
    """Mistral's templates refuse any id but one of nine letters and digits."""
    return secrets.token_hex(5)[:9]


def event(data: Json, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"


def resolve_memory(caller: Caller, model: str) -> str | None:
    """The memory that a request's `model` names, or None if it names the backbone."""
    if model == caller.runtime.model:
        return None
    caller.memory_dir(model, "model_not_found")
    return model


async def respond(
    exchange: Exchange, caller: Caller, request: Request, model: str, stream: bool | None
) -> Response:
    """Send an exchange's replies. A client that leaves frees their places in the batch."""
    try:
        await to_thread.run_sync(lambda: exchange.begin(resolve_memory(caller, model)))
    except BaseException:
        exchange.close()
        raise
    if stream:
        return _EventStream(_events(exchange), exchange.close)
    result = asyncio.ensure_future(to_thread.run_sync(exchange.result))
    disconnected = asyncio.ensure_future(request.receive())  # nothing else follows the body
    try:
        await asyncio.wait([result, disconnected], return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnected.cancel()
        exchange.close()
    return JSONResponse(await result)


class _EventStream(StreamingResponse):
    def __init__(self, events: AsyncIterator[str], close: Callable[[], None]) -> None:
        self._close = close
        super().__init__(events, 200, {"Cache-Control": "no-cache"}, "text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._close()


async def _events(exchange: Exchange) -> AsyncIterator[str]:
    events = exchange.events()
    try:
        while text := await to_thread.run_sync(next, events, None, abandon_on_cancel=True):
            yield text
    except Exception as error:  # the status has been sent
        yield exchange.failure(to_api_error(error))
