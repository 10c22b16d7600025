"""An export's chat template, which gives the live memory's prompts with no options set."""

import copy
import json

from transformers import PreTrainedTokenizerBase

from locas.backbone.tokens import Tokens
from locas.generate.prompts import LABELS, messages_of, prompt_for
from locas.generate.turns import find_probe
from locas.memory.slots import Memory

_NO_THINKING = "{% set enable_thinking = false %}"
_QUESTIONS_AND_ANSWERS = (
    "{% for message in messages %}"
    f"{{{{ {json.dumps(LABELS)}[message.role] + message.content + '\\n' }}}}"
    "{% endfor %}Answer:"
)


def for_transformers(tokens: Tokens, memory: Memory | None) -> PreTrainedTokenizerBase:
    """A copy of the tokenizer, whose chat template has thinking off unless it is asked for."""
    default = f"{{% if enable_thinking is not defined %}}{_NO_THINKING}{{% endif %}}"
    tokenizer = copy.copy(tokens.tokenizer)
    if tokens.has_chat_template:
        template = _with_one_probe(tokens, memory, _without_thinking(tokens, default))
        named = tokenizer.chat_template
        tokenizer.chat_template = (
            named | {"default": template} if isinstance(named, dict) else template
        )
    return tokenizer


def for_gguf(tokens: Tokens, memory: Memory | None) -> Tokens:
    """A copy with a chat template that never thinks, even for a base model that had none.

    A default would not do, since llama.cpp passes `enable_thinking=true` if a request doesn't say.
    """
    tokenizer = copy.copy(tokens.tokenizer)
    if tokens.has_chat_template:
        template = _without_thinking(tokens, _NO_THINKING)
    else:
        template = _QUESTIONS_AND_ANSWERS
    tokenizer.chat_template = _with_one_probe(tokens, memory, template)
    return Tokens(tokenizer)


def _with_one_probe(tokens: Tokens, memory: Memory | None, template: str) -> str:
    """A template that keeps the memory's direct slots from firing in a chat's earlier turns.

    The live memory runs those turns without the slots, which an engine can't do. So the template
    puts a space before each earlier turn's probe, which makes it another token if it is a word.
    """
    probe = find_probe(tokens) if memory and memory.direct else None
    if probe is None or not tokens.tokenizer.decode([probe.token]).isalpha():
        return template
    prompt = prompt_for(tokens, messages_of("?"))
    before, token = prompt[-probe.offset - 1], probe.token
    header, start = (tokens.tokenizer.decode(ids) for ids in ([before, token], [before]))
    last, earlier = json.dumps(header), json.dumps(f"{start} {header.removeprefix(start)}")
    whole = template.removesuffix("\n")  # as Jinja does with one final newline
    return (
        f"{{% set locas_prompt %}}{{{{ '' }}}}{whole}{{{{ '' }}}}{{% endset %}}"
        f"{{% for part in locas_prompt.split({last}) %}}"
        f"{{% if not loop.first %}}{{{{ {last} if loop.last else {earlier} }}}}{{% endif %}}"
        "{{ part }}{% endfor %}"
    )


def _without_thinking(tokens: Tokens, setting: str) -> str:
    template: str = tokens.tokenizer.get_chat_template()
    question = [{"role": "user", "content": "?"}]
    if closing := prompt_for(tokens, question)[len(tokens.encode_chat(question)) :]:
        # The template opens a <think> block whatever it is told. Jinja drops one final newline.
        text = json.dumps(tokens.tokenizer.decode(closing, clean_up_tokenization_spaces=False))
        close = f"{{{{ {text} if add_generation_prompt and not enable_thinking else '' }}}}"
        template = template.removesuffix("\n") + close
    if "enable_thinking" not in template or template.startswith(setting):
        return template
    return f"{setting}\n{template}"
