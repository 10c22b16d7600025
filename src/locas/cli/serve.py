"""`locas serve`, `locas keys` for its API keys, and `locas mcp`."""

import socket
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

import click

from locas.cli import options
from locas.cli.output import note, result, table
from locas.cli.progress import waiting
from locas.errors import LocasError, require_extra
from locas.recipe import DEFAULT_MODEL
from locas.resident import client
from locas.server.runtime import Limits
from locas.store.keys import Keys
from locas.store.store import Store

_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


def _limit_option(name: str, description: str) -> options.Decorator:
    default = getattr(Limits, name.replace("-", "_"))
    return click.option(
        f"--{name}",
        type=click.IntRange(min=1),
        default=default,
        show_default=True,
        help=description,
    )


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="Any but loopback needs keys.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
@click.option("--learn", is_flag=True, help="Remember what users state in chats.")
@click.option("--no-cite", is_flag=True, help="Don't end a reply's text with its citations.")
@click.option("--no-keys", is_flag=True, help="Need no key, although the last one was revoked.")
@click.option("--allow-host", multiple=True, help="Another name to answer to, such as a proxy's.")
@click.option("--allow-origin", multiple=True, help="A site, as https://NAME, that may call it.")
@_limit_option("batch", "Replies decoded together.")
@_limit_option("queue", "Replies that may wait to join the batch.")
@_limit_option("prompt-tokens", "The longest prompt.")
@_limit_option("reply-tokens", "The longest reply. A larger max_tokens is clamped.")
@_limit_option("body-mb", "The largest request.")
@_limit_option("cache-mb", "RAM for memories.")
@_limit_option("idle-seconds", "When an unused memory leaves RAM.")
@options.loading
def serve(
    host: str,
    port: int,
    learn: bool,
    no_cite: bool,
    no_keys: bool,
    allow_host: tuple[str, ...],
    allow_origin: tuple[str, ...],
    model: str | None,
    device: str | None,
    dtype: str | None,
    **limits: Any,
) -> None:
    """Serve the memories of one backbone: OpenAI's API, MCP and a web page."""
    require_extra(
        "The server",
        "serve",
        "fastapi",
        "uvicorn",
        "llguidance",
        "mcp",
        "prometheus_client",
        "python_multipart",
    )
    store = Store()
    requires_key = bool(Keys(store).all())
    if no_keys and requires_key:
        raise LocasError(
            "--no-keys is for a store with no keys. `locas keys list` shows this one's."
        )
    if Keys(store).were_all_revoked() and not no_keys:
        raise LocasError(
            "The last API key was revoked, so the server would be open to anyone who can reach it. "
            "Make a key with `locas keys add LABEL`, or pass --no-keys."
        )
    with _bind(host, port) as listener:
        address, port = listener.getsockname()[:2]
        local = ip_address(address).is_loopback
        if not requires_key and (allow_host or not local):
            raise LocasError(
                f"Others could reach {allow_host[0] if local else host}, so it needs API keys. "
                "Make one with `locas keys add LABEL`."
            )

        client.retire(store)  # the server takes the place of a resident process, and its RAM
        with waiting("Loading the model"):
            from locas.server.access import Access
            from locas.server.app import create_app, run
            from locas.server.runtime.runtime import Runtime

            runtime = Runtime(
                model or _default_model(store), device, dtype, store, Limits(**limits)
            )
        names = {*_LOOPBACK_NAMES, address, *map(str.lower, (host, *allow_host))}
        access = Access(
            Keys(store), requires_key, names if local or allow_host else None, allow_origin
        )
        app = create_app(runtime, access, learn, not no_cite)
        listener.listen()
        runtime.listen_for_ask()
        shown = f"[{address}]" if ":" in address else address
        note(f"Serving {runtime.model} at http://{shown}:{port}")
        run(app, listener)


@click.command()
@click.argument("name")
@options.loading
def mcp(name: str, model: str | None, device: str | None, dtype: str | None) -> None:
    """Give an MCP client a memory, over stdio.

    The client starts this command. The first `remember` creates the memory if it is new.
    """
    require_extra("MCP", "mcp", "mcp", "llguidance")
    from locas.server.mcp import stdio

    (store := Store()).exists(name)  # refuses an invalid name
    stdio.serve(stdio.LocalHost(store, name, model, device, dtype))


@click.group()
def keys() -> None:
    """Manage the server's API keys. Once there is one, every request needs one."""


@keys.command()
@click.argument("label")
@click.option(
    "--memory",
    "memories",
    multiple=True,
    help="A memory that it may use or create, with * for anything. Default: LABEL and LABEL.*",
)
@options.as_json
def add(label: str, memories: tuple[str, ...], as_json: bool) -> None:
    """Make a key, and print it this once."""
    key, secret = Keys(Store()).add(label, memories)
    note(f"It may use {', '.join(key.memories)}. Only its hash is stored, so copy it now.")
    result(as_json, {"label": label, "memories": key.memories, "key": secret}, secret)


@keys.command("list")
@options.as_json
def list_(as_json: bool) -> None:
    """List the keys' labels and memories."""
    stored = Keys(Store()).all()
    listed = [{"label": key.label, "memories": key.memories} for key in stored]
    rows = [[key.label, ", ".join(key.memories)] for key in stored]
    result(as_json, {"keys": listed}, table(["Label", "Memories"], rows, left=2))


@keys.command()
@click.argument("label")
@options.as_json
def rm(label: str, as_json: bool) -> None:
    """Revoke a key, at once. Its memories stay."""
    Keys(Store()).remove(label)
    if Keys(Store()).were_all_revoked():
        note("That was the last key. `locas serve` needs another, or --no-keys.")
    result(as_json, {"label": label}, f"Revoked {label}.")


def _bind(host: str, port: int) -> socket.socket:
    """Bind without listening, so that a port in use is reported before the model loads."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        # On Windows, SO_REUSEADDR would let a second server bind a port that is in use.
        option = getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR)
        listener.setsockopt(socket.SOL_SOCKET, option, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise LocasError(
            f"Can't listen on {host}, port {port}: {reason}. Try another --host or --port."
        ) from error
    return listener


def _default_model(store: Store) -> str:
    """The backbone of the stored memories if they share one, or else the default model."""
    models = set()
    for name in store.names():
        with suppress(LocasError):
            models.add(store.folder(name).history.current().summary.model)
    return models.pop() if len(models) == 1 else DEFAULT_MODEL
