"""Greedy answers from transformers' own `generate`, with none of Locas's decoding."""

from collections.abc import Sequence

from transformers import PreTrainedModel, PreTrainedTokenizerBase

MAX_TOKENS, BATCH = 64, 32


def chat(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def stock_answers(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    questions: Sequence[str],
    history: Sequence[dict[str, str]] = (),
) -> list[str]:
    return stock_replies(model, tokenizer, [[*history, *chat(each)] for each in questions])


def stock_replies(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    chats: Sequence[list[dict[str, str]]],
) -> list[str]:
    answers = []
    for start in range(0, len(chats), BATCH):
        batch = tokenizer.apply_chat_template(
            list(chats[start : start + BATCH]),
            add_generation_prompt=True,
            padding=True,
            tokenizer_kwargs={"padding_side": "left"},
            return_tensors="pt",
        ).to(model.device)
        made = model.generate(**batch, max_new_tokens=MAX_TOKENS, do_sample=False)
        answers += tokenizer.batch_decode(made[:, batch.input_ids.shape[1] :], True)
    return answers
