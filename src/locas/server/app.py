"""Builds the FastAPI app from the routers and middleware, and runs it with uvicorn."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from anyio import to_thread
from fastapi import FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from locas import __version__
from locas.server import (
    completions,
    embeddings,
    errors,
    files,
    memories,
    page,
    responses,
    statements,
)
from locas.server.access import Access, AccessMiddleware, Caller
from locas.server.mcp.http import McpEndpoint
from locas.server.metrics import Metrics, MetricsMiddleware
from locas.server.response_store import ResponseStore
from locas.server.runtime.runtime import Runtime


def create_app(runtime: Runtime, access: Access, learn: bool, cite: bool = True) -> FastAPI:
    """With `learn`, what users state in chats is remembered. With `cite`, a reply's text ends with
    its citations. A request can override both."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        # Each reply that runs or waits holds a thread.
        to_thread.current_default_thread_limiter().total_tokens += (
            runtime.limits.batch + runtime.limits.queue
        )
        eviction = asyncio.create_task(_evict_idle(runtime))
        async with mcp.running():
            yield
        eviction.cancel()

    # FastAPI's documentation pages load their scripts from a CDN.
    app = FastAPI(
        title="Locas", version=__version__, docs_url=None, redoc_url=None, lifespan=lifespan
    )
    app.state.runtime, app.state.learn, app.state.metrics = runtime, learn, Metrics(runtime)
    app.state.cite, app.state.responses = cite, ResponseStore()
    errors.install_handlers(app)
    app.add_middleware(AccessMiddleware, access=access, body_mb=runtime.limits.body_mb)
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=list(access.origins),
            allow_methods=["*"],
            allow_headers=["*"],
        )
    app.add_middleware(MetricsMiddleware, metrics=app.state.metrics)
    app.include_router(completions.router)
    app.include_router(responses.router)
    app.include_router(embeddings.router)
    mcp = McpEndpoint(app, runtime)
    app.include_router(memories.router)
    app.include_router(statements.router)
    app.include_router(files.router)
    page.install(app)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics", response_class=PlainTextResponse, responses=errors.RESPONSES)
    def metrics(_: Caller) -> Response:
        return Response(generate_latest(app.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def run(app: FastAPI, listener: socket.socket) -> None:
    """Serve until stopped. There is no access log, since search URLs hold users' text."""
    config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=5)

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            """End running replies with an error first, so that shutdown doesn't wait for them."""
            await to_thread.run_sync(app.state.runtime.close)
            await super().shutdown(sockets)

    Server(config).run([listener])


async def _evict_idle(runtime: Runtime) -> None:
    while True:
        await asyncio.sleep(runtime.limits.idle_seconds / 4)
        await to_thread.run_sync(runtime.evict_idle)
