"""What W8A8 costs in perplexity, in closed-book recall and in reading's gain."""

import argparse
import json
import math
import time
from pathlib import Path
from statistics import fmean

import torch

import locas
from locas.backbone.backbone import Backbone, Stream
from locas.backbone.loading import load_pretrained
from locas.backbone.w8a8.decoder import Decoder
from locas.backbone.w8a8.weights import Weights
from locas.evals.data import squad
from locas.evals.metrics import recall_scores
from locas.generate.answers import reply_text
from locas.generate.engine import Engine, Generation
from locas.generate.generation import Sampling
from locas.generate.prompts import messages_of, prompt_for
from locas.learn.initialisers import new_memory
from locas.model.model import Model
from locas.recipe import DEFAULT_MODEL, PRESETS

KERNELS = ("float", "rowwise", "blockwise")
FRONT_MATTER_CHARS, PIECE_TOKENS, ANSWER_TOKENS, BATCH = 20_000, 512, 64, 16


def use(backbone: Backbone, kernel: str) -> None:
    backbone.w8a8 = None
    if kernel != "float":
        backbone.w8a8 = Decoder(backbone.model, Weights(backbone.model, kernel == "blockwise"))


def book_ids(backbone: Backbone, path: Path, tokens: int) -> list[int]:
    text = path.read_text(encoding="utf-8")[FRONT_MATTER_CHARS:][: 8 * tokens]
    return backbone.tokens.encode(text)[:tokens]


@torch.no_grad()
def perplexity(backbone: Backbone, options: argparse.Namespace) -> str:
    """Every layer and the head run on the kernel, on pieces of a book."""
    losses = []
    for ids in torch.tensor(book_ids(backbone, options.book, options.tokens)).split(PIECE_TOKENS):
        stream = Stream(ids[:-1], backbone.new_cache(), None)
        if w8a8 := backbone.w8a8:
            logits = w8a8.logits(*w8a8.run_batch([stream]))
        else:
            logits = backbone.head.logits(backbone.run_batch([stream]))
        losses.append(float(torch.nn.functional.cross_entropy(logits, ids[1:])))
    return f"perplexity {math.exp(fmean(losses)):.3f}"


def recall(backbone: Backbone, options: argparse.Namespace) -> str:
    memory, items, tokens = (
        locas.Memory.load(options.memory),
        squad.load_articles_or_dialogues(options.data),
        backbone.tokens,
    )
    questions = [question for n in options.articles for question in items[n].questions]
    prompts = [prompt_for(tokens, messages_of(question.text)) for question in questions]
    requests = [Generation(each, lambda: memory, Sampling(ANSWER_TOKENS)) for each in prompts]
    engine = Engine(backbone, BATCH)
    engine.submit(requests, len(requests))
    answers = [reply_text(tokens, list(each), each.prompt) for each in requests]
    engine.close()
    if options.answers:
        with options.answers.open("a", encoding="utf-8") as file:
            print(json.dumps(answers), file=file)
    right = sum(recall_scores(*each)[1] for each in zip(answers, questions, strict=True))
    return f"{right:.0f} of {len(questions)} right"


def gain(backbone: Backbone, options: argparse.Namespace) -> str:
    """The layers under the memory run on the kernel, in reading and in scoring."""
    ids = book_ids(backbone, options.book, options.tokens)
    model = Model(backbone, new_memory(backbone, PRESETS["default"]))
    without, read = model.score(ids), model.read(ids)
    return (
        f"perplexity {without.perplexity:.3f} without learning and {read.perplexity:.3f} with it, "
        f"a gain of {math.log(without.perplexity / read.perplexity):.4f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="float32", help="of the model's own weights")
    parser.add_argument("--kernel", action="append", choices=KERNELS, help="Default: all.")
    measures = parser.add_subparsers(required=True)
    for measure, tokens in ((perplexity, 4096), (gain, 16_384)):
        own = measures.add_parser(measure.__name__, help=measure.__doc__)
        own.add_argument("book", type=Path)
        own.add_argument("--tokens", type=int, default=tokens)
        own.set_defaults(measure=measure)
    own = measures.add_parser("recall", help="Greedy answers of a memory that studied articles.")
    own.add_argument("memory", type=Path, help="a memory file, such as study.py writes")
    own.add_argument("data", type=Path, help="SQuAD's JSON")
    own.add_argument("--articles", type=int, nargs="+", required=True)
    own.add_argument("--answers", type=Path, help="a file to append each kernel's answers to")
    own.set_defaults(measure=recall)
    options = parser.parse_args()
    backbone = Backbone(*load_pretrained(options.model, "cpu", options.dtype))
    for kernel in options.kernel or KERNELS:
        use(backbone, kernel)
        began = time.process_time()
        found = options.measure(backbone, options)
        print(f"{kernel}: {found}, in {time.process_time() - began:.0f} core-seconds", flush=True)


if __name__ == "__main__":
    main()
