"""How much of a book's perplexity gain a memory keeps at half its width."""

import argparse
from pathlib import Path
from statistics import fmean

import locas


def main(book: Path, name: str, read: int, scored: int) -> None:
    """The gain is on the text that follows what was read, which the refit never sees."""
    model = locas.load(name, dtype="float32")
    ids = model.tokenizer.encode(book.read_text("utf-8"), add_special_tokens=False, verbose=False)
    if len(ids) < read + scored:
        raise SystemExit(f"{book} has {len(ids):,} tokens, and {read + scored:,} are needed.")
    following = model.tokenizer.decode(ids[read : read + scored])

    def loss() -> float:
        return fmean(model.score(following).losses)

    bare = loss()
    model.read(model.tokenizer.decode(ids[:read]))
    whole = bare - loss()
    print(f"{model.memory.width} slots: {whole:.4f} nats a token", flush=True)
    model.compress(model.memory.width // 2)
    half = bare - loss()
    print(f"{model.memory.width} slots: {half:.4f} nats a token, or {half / whole:.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("book", type=Path)
    parser.add_argument("-m", "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--read", type=int, default=16384, help="Tokens to learn from.")
    parser.add_argument("--scored", type=int, default=4096, help="Tokens after those to score.")
    options = parser.parse_args()
    main(options.book, options.model, options.read, options.scored)
