"""An export's chat template, which gives the live memory's prompts with no options set."""

import copy
import json

from transformers import PreTrainedTokenizerBase

from locas.backbone.tokens import Tokens
from locas.generate.prompts import LABELS, prompt_for
from locas.generate.turns import Probe, find_probe, first_turn, is_word
from locas.memory.slots import Memory

_NO_THINKING = "{% set enable_thinking = false %}"
_QUESTIONS_AND_ANSWERS = (
    "{% for message in messages %}"
    f"{{{{ {json.dumps(LABELS)}[message.role] + message.content + '\\n' }}}}"
    "{% endfor %}Answer:"
)
# The probe pools the words just before it, so these turns keep the last reply's out of its reach.
# A system message would too, but a small model then loses track of the chat.
_FILLER = json.dumps([{"role": role, "content": "OK."} for role in ("user", "assistant")] * 3)
_ADD_FILLER = (
    "{% if messages|length > 2 and messages[-2].role == 'assistant' "
    "and messages[-1].role == 'user' %}"
    f"{{% set messages = messages[:-1] + {_FILLER} + messages[-1:] %}}{{% endif %}}"
)


def for_transformers(tokens: Tokens, memory: Memory | None) -> PreTrainedTokenizerBase:
    """A copy of the tokenizer, whose chat template has thinking off unless it is asked for."""
    default = f"{{% if enable_thinking is not defined %}}{_NO_THINKING}{{% endif %}}"
    tokenizer = copy.copy(tokens.tokenizer)
    if tokens.has_chat_template:
        template = _for_direct_slots(tokens, memory, _without_thinking(tokens, default))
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
    tokenizer.chat_template = _for_direct_slots(tokens, memory, template)
    return Tokens(tokenizer)


def _for_direct_slots(tokens: Tokens, memory: Memory | None, template: str) -> str:
    """A template that keeps a chat's earlier turns from disturbing the memory's direct slots.

    An inference engine can't do what `generate.turns` does, so the prompt's text has to.
    """
    probe = find_probe(tokens) if memory and memory.direct else None
    if probe is None or not is_word(tokens, probe):
        return template
    return _ADD_FILLER + _with_one_probe(tokens, probe, template)


def _with_one_probe(tokens: Tokens, probe: Probe, template: str) -> str:
    """Put a space before each earlier turn's probe, which makes it another token."""
    before = first_turn(tokens)[-probe.offset - 1]
    header, start = (str(tokens.tokenizer.decode(ids)) for ids in ([before, probe.token], [before]))
    last, earlier = json.dumps(header), json.dumps(f"{start} {header.removeprefix(start)}")
    # llama.cpp needs the text without the generation prompt to be a prefix of the text with it.
    is_last = "loop.last and (add_generation_prompt or messages[-1].role == 'assistant')"
    whole = template.removesuffix("\n")  # as Jinja does with one final newline
    return (
        f"{{% set locas_prompt %}}{{{{ '' }}}}{whole}{{{{ '' }}}}{{% endset %}}"
        f"{{% for part in locas_prompt.split({last}) %}}"
        f"{{% if not loop.first %}}{{{{ {last} if {is_last} else {earlier} }}}}{{% endif %}}"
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
