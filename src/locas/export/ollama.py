"""A GGUF export's Ollama Modelfile, and the command that runs it."""

import json
import re
import shlex
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from locas.backbone.backbone import Backbone
from locas.backbone.tokens import Tokens
from locas.errors import LocasError
from locas.export import chat_template
from locas.memory.slots import Memory

_MARK = "LOCASMARK"  # stands for a message's content while a chat template is rendered
_LONGEST_NAME = 80  # of a model in Ollama


def modelfile(backbone: Backbone, memory: Memory, file: str) -> str:
    """A Modelfile with the live memory's prompts, stop tokens and greedy decoding."""
    tokens = backbone.tokens
    stops = [tokens.tokenizer.decode([stop]) for stop in sorted(backbone.stop_tokens)]
    if not tokens.has_chat_template:
        stops.append("\n")
    lines = [
        f"FROM {json.dumps(f'./{file}', ensure_ascii=False)}",
        f'TEMPLATE """{_go_template(chat_template.for_gguf(tokens, memory))}"""',
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
        *(f'PARAMETER stop "{stop}"' for stop in stops),  # a Modelfile has no escapes
    ]
    return "\n".join([*lines, ""])


def place_beside(file: Path, content: bytes) -> Path:
    """Where the Modelfile goes in a shared folder. It never replaces one with other content."""
    numbered = (f"{file.stem}-{number}.Modelfile" for number in count(2))
    places = map(file.with_name, chain(["Modelfile", f"{file.stem}.Modelfile"], numbered))
    return next(p for p in places if not p.exists() or (p.is_file() and p.read_bytes() == content))


def command(export: Path, modelfile: Path) -> str:
    """`ollama create` replaces a model of the same name, so the name has a prefix."""
    name = re.sub(r"[^a-z0-9_-]+", "-", f"locas-{export.stem}".lower())[:_LONGEST_NAME].rstrip("-")
    return f"ollama create {name} -f {shlex.quote(str(modelfile))} && ollama run {name}"


def _go_template(tokens: Tokens) -> str:
    """A Go template, built from the text that the chat template puts around each role."""

    def around(*roles: str) -> list[str]:
        text = tokens.chat_text([{"role": role, "content": _MARK} for role in roles])
        text = text.removeprefix(str(tokens.tokenizer.decode(tokens.opening)))  # Ollama adds it
        return re.sub(r'\{\{|"(?="")', lambda found: f"{{{{ `{found[0]}` }}}}", text).split(_MARK)

    def from_the_end(place: int, special: str, usual: str) -> str:
        """`special` in the message that is so many from the end, and `usual` in the others."""
        condition = f"{{{{ if eq (len (slice $.Messages $i)) {place} }}}}"
        return (
            usual if special == usual else f"{condition}{special}{{{{ else }}}}{usual}{{{{ end }}}}"
        )

    turns = around("user", "assistant", "user", "assistant", "user")
    opening, after_question, after_reply, _, after_last_reply, ending = turns
    with suppress(LocasError, ValueError):  # a template may have no place for a system message
        before, after, _ = around("system", "user")
        opening = "{{ if .System }}" + before + "{{ .System }}" + after + "{{ else }}" + opening
        opening += "{{ end }}"
    after_question = from_the_end(1, ending, after_question)  # such as an empty <think> block
    after_reply = from_the_end(2, after_last_reply, after_reply)
    user = '{{ if eq .Role "user" }}{{ .Content }}' + after_question
    assistant = '{{ else if eq .Role "assistant" }}{{ .Content }}' + after_reply
    return opening + "{{ range $i, $_ := .Messages }}" + user + assistant + "{{ end }}{{ end }}"
