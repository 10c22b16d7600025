"""OpenAI's routes for models, and for completions of a chat or a text, whole or streamed."""

import codecs
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request, Response

from locas.generate.logprobs import Logprob
from locas.server.access import Caller
from locas.server.errors import RESPONSES, ApiError
from locas.server.replying import STREAMABLE, Exchange, call_id, event, resolve_memory, respond
from locas.server.runtime.replies import Reply
from locas.server.schemas import BaseRequest, ChatRequest, CompletionRequest, Json

router = APIRouter(prefix="/v1", responses=RESPONSES)
_DONE = "data: [DONE]\n\n"


@router.get("/models")
def models(caller: Caller) -> Json:
    """List the backbone and each memory."""
    names = [caller.runtime.model, *caller.memory_names()]
    return {"object": "list", "data": [_model_card(caller, name) for name in names]}


@router.get("/models/{model:path}")
def model(model: str, caller: Caller) -> Json:
    resolve_memory(caller, model)
    return _model_card(caller, model)


@router.post("/chat/completions", responses=STREAMABLE)
async def chat(body: ChatRequest, caller: Caller, request: Request) -> Response:
    """Complete a chat. `sources` were in the prompt, and `citations` support the reply."""
    return await respond(_ChatCompletion(body, request), caller, request, body.model, body.stream)


@router.post("/completions", responses=STREAMABLE)
async def completions(body: CompletionRequest, caller: Caller, request: Request) -> Response:
    """Continue or score a text, with no retrieval. Nothing is learned from the prompt."""
    return await respond(_TextCompletion(body, request), caller, request, body.model, body.stream)


class _Completion(Exchange):
    """The envelope, usage and stream that both kinds of completion have."""

    id_prefix: str
    objects: tuple[str, str]  # the `object` of a result, and of a chunk

    def __init__(self, body: BaseRequest, request: Request) -> None:
        super().__init__(request)
        self._body = body

    @abstractmethod
    def choice(self, index: int, reply: Reply) -> Json:
        """The whole of one choice."""

    @abstractmethod
    def chunks(self, index: int, reply: Reply) -> Iterator[Json]:
        """The chunks of one choice."""

    def result(self) -> Json:
        choices = [
            {"index": index, **self.choice(index, reply), "finish_reason": reply.finish_reason}
            for index, reply in enumerate(self.replies)
        ]
        return self._envelope(self.objects[0], choices, usage=self._usage(), **self.extra)

    def events(self) -> Iterator[str]:
        for index, reply in enumerate(self.replies):
            yield from map(event, self.chunks(index, reply))
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield event(self._envelope(self.objects[1], [], usage=self._usage()))
        yield _DONE

    def failure(self, error: ApiError) -> str:
        return event(error.problem.model_dump()) + _DONE

    def chunk(self, index: int, **fields: Any) -> Json:
        choice = {"index": index, "logprobs": None, "finish_reason": None, **fields}
        return self._envelope(self.objects[1], [choice])

    def _envelope(self, kind: str, choices: list[Json], **more: Any) -> Json:
        return {
            "id": f"{self.id_prefix}-{self.id}",
            "object": kind,
            "created": int(self.created),
            "model": self._body.model,
            "choices": choices,
            **more,
        }

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens": self.reply_tokens,
            "total_tokens": self.prompt_tokens + self.reply_tokens,
        }


class _ChatCompletion(_Completion):
    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    _body: ChatRequest

    def begin(self, memory: str | None) -> None:
        body, chat = self._body, self._body.chat()
        logprobs = body.top_logprobs or 0 if body.logprobs else None
        sampling = body.sampling(body.limit, logprobs, chat.is_json)
        self.begin_chat(memory, body, chat, sampling, body.stops, body.n or 1)

    def choice(self, index: int, reply: Reply) -> Json:
        text = "".join(self.pieces(reply))
        grounding, footer = self.grounding(reply)
        grounding["shortened"] = reply.shortened
        self.extra = grounding | self.extra  # the first choice's
        message: Json = {"role": "assistant", "content": text + footer, **grounding}
        if reply.calls:
            message |= {"content": reply.text.strip() or None, "tool_calls": _calls(reply)}
        return {"message": message, "logprobs": self._logprobs(reply)}

    def chunks(self, index: int, reply: Reply) -> Iterator[Json]:
        yield self.chunk(index, delta={"role": "assistant", "content": ""}) | self.extra
        for piece in self.pieces(reply):
            yield self.chunk(index, delta={"content": piece}, logprobs=self._logprobs(reply))
        for number, call in enumerate(_calls(reply)):
            yield self.chunk(index, delta={"tool_calls": [{"index": number, **call}]})
        grounding, footer = self.grounding(reply)
        if footer:
            yield self.chunk(index, delta={"content": footer})
        last = {"logprobs": self._logprobs(reply), "finish_reason": reply.finish_reason}
        yield (
            self.chunk(index, delta={"content": ""}, **last)
            | grounding
            | {"shortened": reply.shortened}
        )

    def _logprobs(self, reply: Reply) -> Json | None:
        if not self._body.logprobs:
            return None
        return {"content": self.chat_logprobs(reply.take_logprobs()), "refusal": None}


class _TextCompletion(_Completion):
    id_prefix, objects = "cmpl", ("text_completion", "text_completion")
    _body: CompletionRequest

    def begin(self, memory: str | None) -> None:
        body, count = self._body, self._body.n or 1
        top = None if body.logprobs is None or body.logprobs is False else int(body.logprobs)
        self._scored = top is not None
        sampling = body.sampling(body.limit, top)
        sampling = replace(sampling, score_prompt=self._scored and bool(body.echo))
        self.replies = self.runtime.complete(memory, body.prompts, sampling, body.stops, count)
        self.prompt_tokens = sum(len(reply.generation.prompt) for reply in self.replies[::count])
        self._texts = [
            prompt if isinstance(prompt, str) else self.runtime.decode(prompt)
            for prompt in body.prompts
            for _ in range(count)
        ]

    def choice(self, index: int, reply: Reply) -> Json:
        parts = [chunk["choices"][0] for chunk in self.chunks(index, reply)]
        logprobs = {
            key: [each for part in parts for each in part["logprobs"][key]]
            for key in parts[0]["logprobs"] or ()
        }
        return {"text": "".join(part["text"] for part in parts), "logprobs": logprobs or None}

    def chunks(self, index: int, reply: Reply) -> Iterator[Json]:
        """An echo goes out with the first piece, by when the prompt has been scored. A stop token
        has an entry too, since lm-evaluation-harness always drops the last one."""
        echo = self._texts[index] if self._body.echo else None
        offsets = _Offsets(0 if self._body.echo else len(self._texts[index]))

        def chunk(piece: str, **fields: Any) -> Json:
            nonlocal echo
            entries: list[Logprob | int] = list(reply.take_logprobs(with_stop_token=bool(fields)))
            if echo is not None:
                entries[:0] = [reply.generation.prompt[0], *reply.generation.prompt_logprobs]
                piece, echo = echo + piece, None
            logprobs = self._logprobs(entries, offsets) if self._scored else None
            return self.chunk(index, text=piece, logprobs=logprobs, **fields)

        yield from map(chunk, self.pieces(reply))
        yield chunk("", finish_reason=reply.finish_reason)

    def _logprobs(self, entries: Sequence[Logprob | int], offsets: "_Offsets") -> Json:
        """A bare id is a prompt's first token, which has no probability."""
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in entries:
            token, value, top = (entry, None, None) if isinstance(entry, int) else entry
            texts = None
            if top is not None:  # with the token itself, and of two with one text, the likelier
                ranked = reversed([*top, (token, value)])
                texts = dict(reversed({self.token_text(id): p for id, p in ranked}.items()))
            shown = self.runtime.token_bytes(token) if self.runtime.decode([token]) else b""
            row = self.token_text(token), value, texts, offsets.advance(shown)
            for column, cell in zip(columns.values(), row, strict=True):
                column.append(cell)
        return columns


class _Offsets:
    """Counts the characters in a stream of tokens' bytes."""

    def __init__(self, start: int) -> None:
        self._count, self._decoder = start, codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, content: bytes) -> int:
        """Returns the offset at which `content` starts."""
        start = self._count
        self._count += len(self._decoder.decode(content))
        return start


def _calls(reply: Reply) -> list[Json]:
    return [{"id": call_id(), "type": "function", "function": c._asdict()} for c in reply.calls]


def _model_card(caller: Caller, name: str) -> Json:
    owner = "backbone" if name == caller.runtime.model else "memory"
    return {"id": name, "object": "model", "created": 0, "owned_by": owner}
