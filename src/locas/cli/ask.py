"""The commands that answer questions: `locas ask` and `locas chat`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import click

import locas
from locas.cli import options
from locas.cli.output import note, printable, result
from locas.cli.progress import stages, waiting
from locas.errors import LocasError
from locas.resident import client
from locas.resident.messages import Message, Request
from locas.store.store import Store

HISTORY_CHARS = 4000  # a chat's prompt keeps this many characters of the latest turns
_FROM_WEIGHTS = "No source bears on this, so the answer is from the weights alone."
_UNSUPPORTED = "No source supports this answer, so check it."


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
@click.argument("question")
@options.answering
@options.loading
@click.option(
    "--no-resident",
    is_flag=True,
    envvar="LOCAS_NO_RESIDENT",
    show_envvar=True,
    help="Load the model in this process, and leave nothing running.",
)
@click.option(
    "--keep-alive",
    type=click.IntRange(0, 10**9),
    default=600,
    metavar="SECONDS",
    envvar="LOCAS_KEEP_ALIVE",
    show_envvar=True,
    help="How long the model then stays loaded. Default: 600.",
)
@options.as_json
def ask(
    names: tuple[str, ...],
    question: str,
    model: str | None,
    device: str | None,
    dtype: str | None,
    no_resident: bool,
    keep_alive: int,
    as_json: bool,
    **answering: Any,
) -> None:
    """Ask a memory a question. Given several, ask the best match.

    Relevant excerpts are retrieved into the prompt, and those that support the answer are
    cited. A QUESTION of - is read from standard input.

    A running `locas serve` answers if it has the model. Otherwise the model stays loaded for the
    next question, in a process that `locas resident` shows and stops.
    """
    store = Store()
    for name in names:
        if not store.exists(name):
            store.folder(name)  # refuses an unknown name before any slow work
    if question == "-":
        question = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape").strip()
    if not question.strip():
        raise LocasError("The question is empty.")
    request = Request(
        names,
        question,
        model,
        device,
        dtype,
        keep_alive=keep_alive,
        folder=str(Path.cwd()),
        **answering,
    )
    with closing(_Printer(request, as_json)) as printer:
        client.ask(store, request, printer.show, own_process=no_resident)


class _Printer:
    """Prints the events of one answer."""

    def __init__(self, request: Request, as_json: bool) -> None:
        self._request, self._as_json = request, as_json
        self._spinner, self._spinning = ExitStack(), False

    def show(self, event: Message) -> None:
        if "loading" in event and not self._spinning:
            self._spinning = True
            self._spinner.enter_context(waiting("Loading the model"))
        elif "warning" in event:
            note(event["warning"])
        elif "memory" in event:
            self.close()
            if len(self._request.names) > 1:
                note(f"Asking {event['memory']}.")
        elif "text" in event and not self._as_json:
            click.echo(printable(event["text"]), nl=False)
        elif "result" in event:
            self._finish(event["result"], _citation_lines(event["citations"], event["recited"]))

    def close(self) -> None:
        self._spinner.close()

    def _finish(self, document: Message, lines: Sequence[str]) -> None:
        cited = "".join(f"\n{line}" for line in lines)
        result(self._as_json, document, f"\n{cited}" if cited else "")
        expected = self._request.closed_book or self._as_json or document["recited"]
        if document["status"] == "general" and not expected:
            note(_UNSUPPORTED if document["sources"] else _FROM_WEIGHTS)


@click.command()
@click.argument("name")
@click.option("--learn", is_flag=True, help="Remember what you say. It can start a new memory.")
@options.answering
@options.loading
def chat(
    name: str,
    learn: bool,
    model: str | None,
    device: str | None,
    dtype: str | None,
    **answering: Any,
) -> None:
    """Talk to a memory, a line at a time. Ctrl-D or /exit ends it.

    With --learn, what you state is stored before it is answered, and is studied at the end.
    Your questions and the model's own words are never learned.
    """

    if not (Store().exists(name) or learn):
        Store().folder(name)  # refuses an unknown name before any slow work
    with waiting("Loading the model"):
        opened = locas.open(name, create=learn, model=model, device=device, dtype=dtype)
    history: list[dict[str, str]] = []
    for line in _input_lines():
        turn = {"role": "user", "content": line}
        while sum(len(message["content"]) for message in history) > HISTORY_CHARS:
            del history[:2]
        try:
            reply = opened.ask([*history, turn], stream=True, **answering)
        except LocasError as error:
            note(str(error))
            reply = None
        if learn:
            opened.remember([*history, turn])
        if reply is not None:
            history += [turn, {"role": "assistant", "content": _print_reply(reply)}]
    if learn:
        note("Studying what you said. After Ctrl-C it is still kept, and is studied next time.")
        with stages() as progress:
            opened.catch_up(progress)


def _input_lines() -> Iterator[str]:
    if terminal := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  Importing it gives input() line editing.
    while True:
        try:
            line = input("> " if terminal else "").encode(errors="replace").decode().strip()
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise LocasError("The input is not valid text in this terminal's encoding.") from error
        if line in ("/exit", "/quit"):
            return
        if line:
            yield line


def _print_reply(reply: "locas.Answer") -> str:
    """Stream a reply and its citations, and return its text. Ctrl-C stops only the reply."""
    pieces = []
    try:
        for piece in reply:
            pieces.append(piece)
            click.echo(printable(piece), nl=False)
    except KeyboardInterrupt:
        click.echo()
        return "".join(pieces)
    click.echo()
    cited = [each.citation for each in reply.citations]
    for line in _citation_lines(cited, [each.citation for each in reply.recited]):
        note(line)
    if reply.status == "general" and reply.sources:
        note(_UNSUPPORTED)
    return reply.text


def _citation_lines(cited: Sequence[str], recited: Sequence[str]) -> list[str]:
    numbered = [f"[{number}] {each}" for number, each in enumerate(cited, 1)]
    return numbered + [f"Recited from {each}" for each in recited]
