"""Turns a chat, with its tools and its reply's schema, into a prompt and a format for replies."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from locas.backbone.backbone import Backbone
from locas.generate.answers import Prompt, prepare_prompt, reply_pieces
from locas.generate.constraints import Grammars, Schema, describe_schema, json_rule
from locas.generate.prompts import prompt_for
from locas.generate.tools import CallSyntax, Message, Tool, call_syntax, describe_tools
from locas.retrieval.evidence import gather_evidence
from locas.retrieval.registry import SyncedRetriever
from locas.server.runtime.replies import ReplyFormat


@dataclass(frozen=True)
class Chat:
    """A request for the assistant's next turn, from any route."""

    messages: Sequence[Message]
    closed_book: bool = False
    schema: Schema | None = None  # that the reply's text must fit
    strict: bool = False  # whether to refuse a schema that can't be enforced in full
    tools: Sequence[Tool] = ()
    call_required: bool = False
    parallel_calls: bool = True
    user: Hashable = None  # who asks. Only they reuse this chat's KV cache, and None never does.

    @property
    def is_json(self) -> bool:
        return self.call_required or self.schema is not None


class ChatFormatter:
    def __init__(self, backbone: Backbone) -> None:
        self._backbone, self.grammars = backbone, Grammars(backbone)

    def prompt(self, chat: Chat, retriever: SyncedRetriever | None, limit: int) -> Prompt:
        """The prompt, with the retrieved excerpts that fit in `limit` tokens."""
        messages, tools = list(chat.messages), self._callable(chat)
        if any(each["role"] == "tool" or "tool_calls" in each for each in messages):
            messages = self._syntax.as_text(messages)
        retriever = retriever if chat.messages[-1]["role"] == "user" else None
        if not tools and chat.schema is None:
            return prepare_prompt(self._backbone, messages, retriever, limit)
        # A refusal would fit no schema, and a tool may know what the sources don't.
        evidence = replace(gather_evidence(retriever, messages), unanswered=False)
        tokens, notes = self._backbone.tokens, describe_schema(chat.schema or {})
        if tools and self._syntax.offers_tools:
            tokens = tokens.with_tools([tool.for_template() for tool in tools])
        else:
            notes += describe_tools(tools)
        preface = ["\n".join(["Reply in JSON.", *notes])] if notes else []
        while True:
            ids = prompt_for(tokens, messages, [*preface, *evidence.passages()])
            if not evidence.excerpts or len(ids) <= limit * 7 // 8:
                return Prompt(ids, evidence)
            evidence = replace(evidence, excerpts=evidence.excerpts[:-1])

    def format(self, chat: Chat) -> ReplyFormat:
        tokens = self._backbone.tokens
        rule = None if chat.schema is None else json_rule(chat.schema, chat.strict)
        if tools := self._callable(chat):
            grammar = self._syntax.grammar(
                self.grammars, tools, chat.call_required, chat.parallel_calls, rule
            )
            decode = tokens.with_special_tokens().decode_stream
            return ReplyFormat(
                decode, self.grammars.compile(grammar), chat.is_json, self._syntax, tools
            )
        if rule:
            return ReplyFormat(tokens.decode_stream, self.grammars.compile(f"start: {rule}"), True)
        return ReplyFormat(partial(reply_pieces, tokens))

    def _callable(self, chat: Chat) -> Sequence[Tool]:
        """A model whose template has no tools is shown them only when it must call one."""
        shown = chat.tools and (chat.call_required or self._syntax.offers_tools)
        return chat.tools if shown else ()

    @cached_property
    def _syntax(self) -> CallSyntax:
        return call_syntax(self._backbone)
