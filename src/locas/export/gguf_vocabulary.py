"""A tokenizer as GGUF describes it, from the one that the memory was trained with."""

import json
import re
from typing import Any

from gguf import GGUFWriter, TokenType

from locas.backbone.backbone import Backbone
from locas.errors import LocasError
from locas.export import chat_template
from locas.generate.prompts import prompt_for
from locas.memory.slots import Memory

# llama.cpp has its own copy of each way to split text, and knows it by name. These are the parts
# of the regular expressions that tell them apart, most particular first.
_SPLITS = {
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|": "tekken",
    r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?": "llama-bpe",
    r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?": "qwen2",
}


def add_vocabulary(writer: GGUFWriter, backbone: Backbone, memory: Memory | None) -> None:
    tokenizer = backbone.tokens.tokenizer
    backend = getattr(tokenizer, "backend_tokenizer", None)
    spec = json.loads(backend.to_str()) if backend else {"model": {"type": None}}
    if spec["model"]["type"] != "BPE":
        raise _unknown(backbone)
    known = {number: token for token, number in tokenizer.get_vocab().items()}
    tokens = [known.get(n, f"[PAD{n}]") for n in range(backbone.config.vocab_size)]
    kinds = [TokenType.NORMAL if n in known else TokenType.UNUSED for n in range(len(tokens))]
    for number, added in tokenizer.added_tokens_decoder.items():
        kinds[number] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    listed: Any = spec["model"]["merges"]
    merges = [m.split(" ") if isinstance(m, str) else m for m in listed]

    if spec["model"].get("byte_fallback"):  # SentencePiece, which merges by score and not by rank
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
        for number, token in enumerate(tokens):
            if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
                kinds[number] = TokenType.BYTE
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitting(spec["pre_tokenizer"] or {}, backbone))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)

    opening, ends = backbone.tokens.opening, [tokenizer.eos_token_id, *sorted(backbone.stop_tokens)]
    # Engines add BOS to a chat's prompt too, so it is asked for only if the live prompt has it.
    prompt = prompt_for(backbone.tokens, [{"role": "user", "content": "?"}])
    writer.add_add_bos_token(prompt[:1] == opening[:1])
    writer.add_add_eos_token(False)
    stops = [number for number in dict.fromkeys(ends) if number is not None]
    for add, number in (
        (writer.add_bos_token_id, opening[0] if opening else tokenizer.bos_token_id),
        (writer.add_unk_token_id, tokenizer.unk_token_id),
        *zip((writer.add_eos_token_id, writer.add_eot_token_id), stops, strict=False),
    ):
        if number is not None:
            add(number)
    chat = chat_template.for_gguf(backbone.tokens, memory)
    writer.add_chat_template(chat.tokenizer.get_chat_template())


def _splitting(spec: dict[str, Any], backbone: Backbone) -> str:
    steps = {step.get("type"): step for step in spec.get("pretokenizers", [spec])}
    if "ByteLevel" in steps and not steps["ByteLevel"]["add_prefix_space"]:
        if steps.keys() <= {"ByteLevel", "Digits"} and steps["ByteLevel"]["use_regex"]:
            return "smollm" if "Digits" in steps else "gpt-2"
        pattern = steps.get("Split", {}).get("pattern", {}).get("Regex", "")
        for part, name in _SPLITS.items():
            if part in pattern:
                return name
    raise _unknown(backbone)


def _unknown(backbone: Backbone) -> LocasError:
    return LocasError(
        f"The tokenizer of {backbone.name} splits text in a way that Locas can't describe in GGUF. "
        "Export with --format hf, and convert that with llama.cpp's own script."
    )
